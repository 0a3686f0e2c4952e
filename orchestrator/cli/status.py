"""`metatrail status`: where a sweep stands, read from its folder alone."""

from collections import Counter

from rich.console import Console
from rich.table import Table
from rich.text import Text

from metatrail.orchestrator.report.summary import print_results, summary_rows
from metatrail.orchestrator.storage.schema import Study, Trial
from metatrail.orchestrator.storage.store import Store


def print_status(store: Store, console: Console) -> None:
    sweep, driven = store.sweep(), store.is_locked()
    table, unfinished = Table("experiment", "learner", "search", "final runs", box=None), False
    for experiment in sweep.experiments:
        if experiment.stage:
            stage = tally([store.trial(experiment.stage)], driven)
            table.add_row(Text(experiment.title), "(pre-training)", "", stage)
        for study in experiment.studies:
            search, finals = ([store.trial(t) for t in ids] for ids in (study.search, study.finals))
            unfinished |= not is_finished(study, finals)
            cells = (experiment.title, study.learner, tally(search, driven), tally(finals, driven))
            table.add_row(*map(Text, cells))
    paused = "paused; run the same command again to go on"
    state = "running" if driven else paused if unfinished else "finished"
    console.print(Text(f"{store.place}: {state}"), soft_wrap=True)
    console.print(Text(" ".join(["metatrail run", *sweep.overrides])), soft_wrap=True)
    console.print(table)
    if summary_rows(store) or not unfinished:
        print_results(store, console)


def is_finished(study: Study, finals: list[Trial | None]) -> bool:
    return bool(study.problem or (finals and all(t and t.status == "done" for t in finals)))


def tally(trials: list[Trial | None], driven: bool) -> str:
    counts = Counter(trial.status if trial else "waiting" for trial in trials)
    if not driven:  # a killed driver had no time to say so
        counts["paused"] += counts.pop("running", 0)
    return ", ".join(f"{count} {status}" for status, count in counts.items() if count) or "-"

"""`metatrail check`: all of a run's refusals, the facts of its data, and what it would cost."""

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from metatrail.datasets.cache import free_bytes, mark
from metatrail.datasets.contact_sheet import write_contact_sheet
from metatrail.orchestrator.config.learners import LearnerConfig
from metatrail.orchestrator.config.schema import Config, ExperimentConfig
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.execution.progress import duration
from metatrail.orchestrator.preflight import capacity, checks
from metatrail.orchestrator.preflight.dry_run import checked_surveys
from metatrail.orchestrator.search import searchers
from metatrail.orchestrator.storage.schema import as_file_name
from metatrail.orchestrator.storage.store import Store


def print_check(config: Config, console: Console) -> None:
    def say(line: str) -> None:
        console.print(Text(line), soft_wrap=True)

    store, surveys = Store(config.out), checked_surveys(config)
    for name, survey in surveys.items():
        say(f"{name}:")
        for line in (*survey.account, *survey.facts, *survey.notes):
            say(f"  {line}")
        mark(store.folder)
        write_contact_sheet(survey, sheet := store.folder / f"samples-{as_file_name(name)}.png")
        say(f"  Sample tasks: {sheet}")

    costs = capacity.measured(config, surveys)
    workers = capacity.workers_for(config, surveys, costs)
    table = Table("experiment", "learner", "trials", "one final run", "in all", box=None)
    seconds, disk = 0.0, 0
    pairs = [(each, learner) for each in checks.with_stages(config) for learner in each.learners]
    for (experiment, learner), cost in zip(pairs, costs, strict=True):
        is_stage = experiment not in config.experiments
        trials = 0 if is_stage else trial_count(experiment, learner)
        total = whole_runs(trials, experiment) * cost.search_seconds
        total += cost.search_seconds if is_stage else experiment.seeds * cost.final_seconds
        seconds, disk = seconds + total, disk + (experiment.seeds + 2) * cost.state_bytes
        name = "(pre-training)" if is_stage else learner.spec.name
        cells = (name, str(trials or "-"), duration(cost.final_seconds), duration(total))
        table.add_row(Text(experiment.name), *map(Text, cells))

    missing = capacity.missing_bytes(config, surveys.values())
    memory = capacity.fixed_bytes(surveys.values()) + workers * costs[-1].peak_bytes
    console.print("", table)
    decoding = capacity.decoding_seconds(config, surveys.values()) / capacity.wanted_workers(config)
    first = f", of which {duration(decoding)} to decode the images" if decoding >= 1 else ""
    say(
        f"Time: about {duration(decoding + seconds / workers)} on {workers} cores of this CPU"
        f"{first}. That is from a few steps on noise; the growth of osml and dpm comes on top."
    )
    fewer = workers < capacity.wanted_workers(config)
    limit = f", which holds only {workers} trials at a time" if fewer else ""
    say(f"Memory: about {decimal(memory)} of {decimal(capacity.machine_bytes())}{limit}.")
    say(
        f"Disk: about {decimal(disk)} in {store.folder}; {decimal(missing)} more in {config.cache}."
    )
    if disk > (free := free_bytes(store.folder)):
        raise Refusal(
            f"{store.folder} has {decimal(free)} free. Make room, or choose another out=."
        )
    say("No problems found.")


def trial_count(experiment: ExperimentConfig, learner: LearnerConfig) -> int:
    search = experiment.search
    as_it_goes = search.method in ("climb", "optuna") and learner.space
    count = search.trials if as_it_goes else len(searchers.up_front(learner, search))
    return count if count and count > 1 else 0


def whole_runs(trials: int, experiment: ExperimentConfig) -> float:
    """What a halved search costs, in runs of full length."""
    ends = [*sorted(experiment.search.rungs), 1.0]
    return sum(
        max(trials * experiment.search.keep**rung, min(trials, 1)) * (end - start)
        for rung, (start, end) in enumerate(zip([0.0, *ends], ends, strict=False))
    )

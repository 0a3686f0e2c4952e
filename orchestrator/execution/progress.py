"""Progress while a sweep runs: a live table on a terminal, plain lines in a pipe."""

import time
from datetime import timedelta
from types import TracebackType

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from metatrail.orchestrator.search.plan import Plan, StudyPlan, cause_of
from metatrail.orchestrator.search.trial_queue import QueuedTrial
from metatrail.orchestrator.storage.schema import TrialSpec

REDRAW_SECONDS, LINE_SECONDS = 0.5, 30.0
PATIENCE_SECONDS = 10.0  # a worker that is starting up is not worth a word
MOST_WARNINGS = 20  # one that quotes a number may be new at every step


def score_text(spec: TrialSpec, score: float) -> str:
    return f"MSE {-score:.3g}" if spec.data.regression else f"{score:.1f}%"


def name_of(entry: QueuedTrial) -> str:
    spec = entry.spec
    what = f"seed {spec.seed}" if spec.phase == "final" else f"{spec.phase} {spec.id[:6]}"
    return f"{entry.data} {spec.learner.name} {what}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def steps_of(plan: StudyPlan) -> tuple[float, float]:
    """Steps done, and the steps expected in all, given that halving will stop some trials."""
    steps, entries, halving = plan.spec.steps, plan.queue.entries, plan.halving
    done = sum(entries[each].step for each in (*plan.study.search, *plan.study.finals))
    if plan.finished:
        return done, done
    left: float = plan.experiment.seeds * steps - sum(entry.step for entry in plan.finals)
    if not plan.study.finals:
        wanted = len(plan.candidates) if plan.exhausted else plan.experiment.search.trials or 0
        unjudged: float = max(wanted - len(plan.study.search), 0)
        for rung, (start, end) in enumerate(zip([0, *halving.rungs], halving.rungs, strict=False)):
            waiting = halving.entrants[rung][len(halving.scores[rung]) :]
            left += sum(max(end - entries[each].step, 0) for each in waiting)
            left += unjudged * (end - start)
            unjudged = (unjudged + len(waiting)) * halving.keep
    return done, done + left


def best_of(plan: StudyPlan) -> str:
    """The best validation score at the highest rung that any trial has reached."""
    scores = next((scores for scores in reversed(plan.halving.scores) if scores), None)
    return score_text(plan.spec, max(scores)) if scores and max(scores) > -float("inf") else ""


class ProgressDisplay:
    def __init__(self, plan: Plan, console: Console) -> None:
        self.plan, self.console = plan, console
        # A live table would draw over a debugger's prompt.
        self.is_live = console.is_terminal and plan.queue.settings.workers != 0
        self.live = Live(console=console, auto_refresh=False, transient=True)
        self.shown_at = time.monotonic()
        self.most_at_once, self.was_waiting = 1, False
        self.warnings: set[str] = set()

    def __enter__(self) -> "ProgressDisplay":
        self.plan.queue.on_ended, self.plan.queue.on_warning = self.ended, self.warn
        if self.is_live:
            self.live.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.live.stop()

    def ended(self, entry: QueuedTrial) -> None:
        assert entry.trial is not None
        if self.is_live and not entry.given_up:
            return
        spec, curve = entry.spec, entry.progress.curve
        split = "test" if (spec.phase, spec.kind) == ("final", "online") else "validation"
        outcome = cause_of(entry) or (
            f"{entry.trial.status} at {entry.progress.step}/{spec.steps}, "
            f"{split} {score_text(spec, curve[-1].score)}"
        )
        self.say(f"{name_of(entry)}: {outcome}")

    def warn(self, entry: QueuedTrial, warning: str) -> None:
        if warning in self.warnings or len(self.warnings) == MOST_WARNINGS:
            return
        self.warnings.add(warning)
        self.say(f"Warning from {name_of(entry)}: {warning}", "yellow")
        if len(self.warnings) == MOST_WARNINGS:
            self.say("Further warnings are only kept with each trial's output.", "yellow")

    def say(self, line: str, style: str = "") -> None:
        self.console.print(Text(line, style), soft_wrap=True)

    def tick(self, active: int, wait_left: float) -> None:
        self.most_at_once = max(self.most_at_once, active)
        waiting = self.plan.queue.settings.wait_seconds - wait_left > PATIENCE_SECONDS
        news, self.was_waiting = waiting and not self.was_waiting, waiting
        pause = REDRAW_SECONDS if self.is_live else LINE_SECONDS
        if time.monotonic() - self.shown_at < pause and not news:
            return
        self.shown_at = time.monotonic()
        deadline = f"Waiting for a worker; giving up in {duration(wait_left)} (wait_seconds)"
        caption = deadline if waiting else self.outlook(active)
        if self.is_live:
            self.live.update(self.table(caption), refresh=True)
        else:
            self.say(caption)

    def outlook(self, active: int) -> str:
        """Time left, from each learner's own speed so far, or else the others'."""
        paces: dict[int, float] = {}
        entries = self.plan.queue.entries
        for n, plan in enumerate(self.plan.studies):
            seen = [entries[each].progress for each in (*plan.study.search, *plan.study.finals)]
            if steps := sum(progress.step for progress in seen):
                paces[n] = sum(progress.wall_seconds for progress in seen) / steps * plan.spec.steps
        if not paces:
            return f"{active} running; time left not known yet"
        seconds = 0.0
        for n, plan in enumerate(self.plan.studies):
            done, total = steps_of(plan)
            seconds += (
                (total - done) / plan.spec.steps * paces.get(n, sum(paces.values()) / len(paces))
            )
        if not seconds:  # only the few-shot runs' last stage is left, and it has no steps to count
            return f"{active} running; scoring the test classes"
        return f"{active} running; about {duration(seconds / self.most_at_once)} left"

    def table(self, caption: str) -> Table:
        columns = ("experiment", "learner", "", "trials", "seeds", "best (validation)")
        table = Table(*columns, box=None, caption=caption, caption_justify="left")
        studies, room = self.plan.studies, max(self.console.height - 3, 1)
        if len(studies) > room:  # a large grid shows the cells that are at work
            studies = [plan for plan in studies if not plan.finished][:room]
        for plan in studies:
            done, total = steps_of(plan)
            trials = [self.plan.queue.entries[each].trial for each in plan.study.search]
            ended = sum(bool(t and t.status not in {"running", "paused"}) for t in trials)
            finals = sum(entry.progress.outcome == "done" for entry in plan.finals)
            table.add_row(
                Text(plan.experiment.name),
                Text(plan.study.learner),
                ProgressBar(total or 1, done, width=16),
                f"{ended}/{len(trials)}" if trials else "-",
                f"{finals}/{plan.experiment.seeds}",
                "no result" if plan.study.problem else best_of(plan),
            )
        return table

"""The driver's account of the trials: how far each may run, which run now, and what they sent."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass

from metatrail.orchestrator.config.schema import Running
from metatrail.orchestrator.errors import SweepError
from metatrail.orchestrator.storage.code_hash import trial_code
from metatrail.orchestrator.storage.schema import Progress, Status, Trial, TrialSpec
from metatrail.orchestrator.storage.store import Store, now_ms
from metatrail.orchestrator.trial.messages import Job, Update


@dataclass
class QueuedTrial:
    """A trial that this sweep wants. Several cells of a grid may share one."""

    spec: TrialSpec
    data: str  # the name of its survey
    source: str | None
    code: str
    rungs: tuple[int, ...]
    priority: int
    trial: Trial | None
    until: int = 0  # the step that it may run to
    step: int = 0  # where its worker is, which may be past the last checkpoint
    score: float | None = None
    given_up: bool = False

    @property
    def progress(self) -> Progress:
        return self.trial.progress if self.trial else Progress()

    @property
    def has_work(self) -> bool:
        if self.given_up or self.progress.outcome:
            return False
        return self.progress.step < self.until or self.until == self.spec.steps


class TrialQueue:
    def __init__(self, store: Store, running: Running, redone: Container[str] = ()) -> None:
        """Stored trials that are to be `redone` count as not started."""
        self.store, self.settings, self._redone = store, running, redone
        self.entries: dict[str, QueuedTrial] = {}
        self.running: set[str] = set()  # with a worker, or reserved for one
        self.on_starting: Callable[[], None] = lambda: None
        self.on_saved: Callable[[str], None] = lambda trial_id: None
        self.on_ended: Callable[[QueuedTrial], None] = lambda entry: None
        self.on_warning: Callable[[QueuedTrial, str], None] = lambda entry, warning: None
        self._heap: list[tuple[int, int, str]] = []
        self._order = itertools.count()
        self._failures: Counter[str] = Counter()

    def enrol(
        self, spec: TrialSpec, data: str, source: str | None, rungs: tuple[int, ...], priority: int
    ) -> QueuedTrial:
        if spec.id not in self.entries:
            code = trial_code(spec.learner.target, source)
            trial = None if spec.id in self._redone else self.store.trial(spec.id)
            entry = QueuedTrial(spec, data, source, code, rungs, priority, trial)
            entry.step, self.entries[spec.id] = entry.progress.step, entry
        entry = self.entries[spec.id]
        entry.rungs = tuple(sorted({*entry.rungs, *rungs}))
        return entry

    def need_weights(self, trial_id: str) -> None:
        """Run a finished trial again if its last checkpoint is damaged."""
        trial = self.entries[trial_id].trial
        if trial and trial.progress.outcome == "done" and self.store.checkpoint(trial) is None:
            trial.progress.outcome = None

    def allow(self, trial_id: str, until: int) -> None:
        entry = self.entries[trial_id]
        entry.until = max(entry.until, until)
        if entry.has_work:
            heapq.heappush(self._heap, (entry.priority, next(self._order), trial_id))

    def stop(self, trial_id: str) -> None:
        """A trial has lost at a rung, so its checkpoints go, unless another cell still wants it."""
        entry = self.entries[trial_id]
        if entry.has_work:
            return
        if entry.trial and entry.trial.status in {"running", "paused"} and not entry.given_up:
            entry.trial.checkpoints = []
            self._save(entry, "stopped")

    def score_at(self, trial_id: str, step: int) -> float | None:
        entry = self.entries[trial_id]
        score = entry.progress.score_at(step)
        return -math.inf if score is None and (entry.given_up or entry.progress.outcome) else score

    @property
    def has_waiting(self) -> bool:
        while self._heap:
            trial_id = self._heap[0][-1]
            if self.entries[trial_id].has_work and trial_id not in self.running:
                return True
            heapq.heappop(self._heap)
        return False

    def reserve(self) -> QueuedTrial | None:
        """The next trial to find a worker for. That can take minutes, so nothing is stored yet."""
        if not self.has_waiting:
            return None
        trial_id = heapq.heappop(self._heap)[-1]
        self.running.add(trial_id)
        return self.entries[trial_id]

    def start(self, trial_id: str) -> Job:
        self.on_starting()
        entry = self.entries[trial_id]
        spec, now = entry.spec, now_ms()
        entry.trial = entry.trial or Trial(
            id=spec.id, spec=spec, created_ms=now, updated_ms=now, code=entry.code
        )
        self._save(entry, "running")
        stage = self.entries[spec.pretrained].trial if spec.pretrained else None
        return Job(
            spec,
            checkpoint=self.store.checkpoint(entry.trial),
            pretrained=self.store.checkpoint(stage) if stage else None,
            source=entry.source,
            code=entry.code,
            rungs=entry.rungs,
            checkpoint_seconds=self.settings.checkpoint_seconds,
            data=entry.data,
        )

    def keep_output(self, trial_id: str, update: Update) -> None:
        failure = update.error.partition("\n\n")[2]
        if update.output or failure:
            self.store.add_output(trial_id, update.output + failure)
        for warning in update.warnings:
            self.on_warning(self.entries[trial_id], warning)

    def record(self, trial_id: str, update: Update) -> None:
        entry = self.entries[trial_id]
        entry.step, entry.score, trial = update.step, update.score, entry.trial
        if update.progress is None or trial is None:
            return
        if update.progress.step >= trial.progress.step or update.progress.outcome:
            if update.progress.step > trial.progress.step:
                del self._failures[trial_id]
            # After a damaged checkpoint some steps run twice. MLflow knows a point by its time.
            first_times = {point.step: point.time_ms for point in trial.progress.curve}
            for point in update.progress.curve:
                point.time_ms = first_times.get(point.step, point.time_ms)
            trial.progress = update.progress
        trial.node, trial.device = update.node, update.device
        if trial.progress.outcome:
            trial.checkpoints, trial.error = [], ""
        self._save(entry, trial.progress.outcome or "running", update.checkpoint)

    def release(self, trial_id: str, error: str = "") -> None:
        """A worker has let go of the trial: at its end, at a rung, or through a failure."""
        entry = self.entries[trial_id]
        self.running.discard(trial_id)
        if entry.trial and error and entry.has_work:
            self._failures[trial_id] += 1
            entry.given_up = self._failures[trial_id] > self.settings.retries
            entry.trial.error, entry.step = error, entry.progress.step
        if entry.trial and entry.trial.status == "running":
            self._save(entry, "failed" if entry.given_up else "paused")
        self.allow(trial_id, entry.until)

    def pause_all(self) -> None:
        """The driver is leaving, perhaps in the middle of an update: only what is stored counts."""
        for trial in filter(None, map(self.store.trial, self.running)):
            if trial.status == "running":
                trial.status = "paused"
                with suppress(SweepError):  # as after a kill, the next run mends the status
                    self.store.save_trial(trial)
                self.on_saved(trial.id)

    def _save(self, entry: QueuedTrial, status: Status, checkpoint: bytes | None = None) -> None:
        assert entry.trial is not None
        entry.trial.status = status
        self.store.save_trial(entry.trial, checkpoint)
        self.on_saved(entry.trial.id)
        if status not in {"running", "paused"}:
            self.on_ended(entry)

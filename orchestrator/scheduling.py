"""Ray Tune runs the plan: its searcher hands out jobs, and its scheduler stores what comes back.

A Tune trial is one stretch of one of our trials. Tune's own checkpoints, retries and restore are
not used: they need a shared disk, and lose the work since Tune's last snapshot.
"""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from metatrail.datasets.catalog import Data
from metatrail.orchestrator.jobs import Job, Update
from metatrail.orchestrator.plan import Plan

TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints even at verbose=0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # with it, an interrupted run looks like a finished one
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S_AUTOSCALER": "1000000000",
}

Content = TypeVar("Content")


class Parcel(Generic[Content]):
    """Carries bytes through Tune, which copies, prints and keeps every config and result."""

    def __init__(self, content: Content) -> None:
        self._content = [content]

    def take(self) -> Content:
        return self._content.pop()

    def discard(self) -> None:
        self._content.clear()

    def __deepcopy__(self, memo: object) -> "Parcel[Content]":
        return self

    def __repr__(self) -> str:
        return "parcel"


class Stretch(tune.Trainable):
    def setup(self, config: dict[str, Any], **data: Data) -> None:
        self.data = data
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        from metatrail.orchestrator.worker import work

        job: Job = new_config["job"].take()
        self.updates = work(job, self.data[job.spec.experiment], bool(ray.get_gpu_ids()))
        return True

    def step(self) -> dict[str, Any]:
        return {"update": Parcel(next(self.updates))}


class Dispatcher(Searcher):
    def __init__(self, plan: Plan, workers: int | None) -> None:
        super().__init__()
        self.plan, self.workers = plan, workers
        self.assigned: dict[str, str] = {}  # our trial, by Tune's
        self.heard_at: dict[str, float] = {}

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:  # type: ignore[override]
        if self.plan.finished:
            return Searcher.FINISHED
        full = self.workers is not None and len(self.assigned) >= self.workers
        if full or (job := self.plan.ledger.start_next()) is None:
            return None
        self.assigned[trial_id] = job.spec.id
        return {"job": Parcel(job)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.heard_at.pop(trial_id, None)

    def get_state(self) -> dict[str, Any]:
        return {}  # the store is the state

    def save(self, checkpoint_path: str) -> None:
        pass


class Recorder(FIFOScheduler):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher
        self.fault: Exception | None = None

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        update: Update = result["update"].take()
        dispatcher = self.dispatcher
        dispatcher.heard_at[trial.trial_id] = time.monotonic()
        try:
            if dispatcher.plan.record(dispatcher.assigned[trial.trial_id], update):
                return self.CONTINUE
        except Exception as error:  # Tune would hide its type; the watcher raises it
            self.fault = error
        del dispatcher.assigned[trial.trial_id]
        return self.STOP


class Watcher(tune.Callback):
    """Notices dead and stalled workers, and keeps the display alive."""

    def __init__(self, recorder: Recorder, tick: Callable[[int], None]) -> None:
        self.recorder, self.dispatcher, self.tick = recorder, recorder.dispatcher, tick
        self.live: dict[str, TuneTrial] = {}
        self.stalled: set[str] = set()

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        trial.config["job"].discard()
        self.live[trial.trial_id] = trial
        self.dispatcher.heard_at[trial.trial_id] = time.monotonic()

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.live.pop(trial.trial_id, None)

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.live.pop(trial.trial_id, None)
        if (ours := self.dispatcher.assigned.pop(trial.trial_id, None)) is None:
            return
        limit = self.dispatcher.plan.ledger.settings.stall_seconds
        cause = (
            f"It stalled: no sign of life for {limit:g} s (stall_seconds)"
            if trial.trial_id in self.stalled
            else "Its worker died: it was killed, ran out of memory or lost its node"
        )
        self.dispatcher.plan.release(ours, f"{cause}\n\n{trial.get_error() or ''}")

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self.recorder.fault:
            raise self.recorder.fault
        overdue = time.monotonic() - self.dispatcher.plan.ledger.settings.stall_seconds
        for tune_id, trial in self.live.items():
            if self.dispatcher.heard_at.get(tune_id, overdue) < overdue:
                self.stalled.add(tune_id)
                self.dispatcher.heard_at.pop(tune_id)
                ray.kill(trial.temporary_state.ray_actor)
        self.tick(len(self.live))


def run_plan(
    plan: Plan, data: dict[str, Data], gpus_per_trial: float, tick: Callable[[int], None]
) -> None:
    """Run until the plan is finished. `tick` is often told how many trials are running."""
    os.environ.update(TUNE_SETTINGS)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    dispatcher = Dispatcher(plan, plan.ledger.settings.workers)
    recorder = Recorder(dispatcher)
    trainable = tune.with_parameters(Stretch, **data)
    with tempfile.TemporaryDirectory() as scratch:
        tune.run(
            tune.with_resources(trainable, {"cpu": 1, "gpu": gpus_per_trial}),
            name="metatrail",
            search_alg=dispatcher,
            scheduler=recorder,
            callbacks=[Watcher(recorder, tick)],
            num_samples=-1,
            reuse_actors=True,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            storage_path=scratch,
            raise_on_failed_trial=False,
            verbose=0,
        )

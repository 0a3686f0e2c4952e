"""Ray Tune runs the plan: its searcher hands out trials, and its scheduler stores what comes back.

A Tune trial runs one of ours up to a rung, a fault or its end. Tune's own checkpoints, retries and
restore are not used: they need a shared disk, and lose the work since Tune's last snapshot.
"""

import logging
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from metatrail.datasets.catalog import Data
from metatrail.datasets.sharding import transfer
from metatrail.orchestrator.errors import Refusal, SweepError
from metatrail.orchestrator.execution import cluster
from metatrail.orchestrator.execution.actor import TrialActor
from metatrail.orchestrator.execution.placement import Machines
from metatrail.orchestrator.execution.ray_patches import for_tune, patched
from metatrail.orchestrator.search.plan import Plan

SPARE_SECONDS = 60.0  # how long idle workers are kept for the next rung, before their nodes may go
ALL = 1_000_000
TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints even at verbose=0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # with it, an interrupted run looks like a finished one
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": str(cluster.MOST_PENDING),
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S_AUTOSCALER": "1000000000",
}

Tick = Callable[[int, float], None]
"""Often told how many trials run and, while none does, the seconds left to wait for a worker."""


class Finished(BaseException):
    """Ends Tune's loop at once. It would wait for each worker, and write and read a snapshot."""


class PlanSearcher(Searcher):
    def __init__(self, plan: Plan, workers: int | None) -> None:
        super().__init__()
        self.plan, self.workers = plan, workers or ALL
        self.assigned: dict[str, str] = {}  # our trial, by Tune's
        self.heard_at: dict[str, float] = {}  # of those that have a worker
        self.fault: Exception | None = None

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:  # type: ignore[override]
        if self.plan.finished:
            return Searcher.FINISHED
        if len(self.assigned) >= self.workers or (entry := self.plan.queue.reserve()) is None:
            return None
        self.assigned[trial_id] = entry.spec.id
        return {"trial": entry.spec.id, "options": entry.spec.learner.options}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def forget(self, trial_id: str) -> None:
        self.assigned.pop(trial_id, None)
        self.heard_at.pop(trial_id, None)

    @contextmanager
    def keeping_faults(self) -> Iterator[None]:
        """Tune would wrap our errors or blame the trial, so the watcher raises them later."""
        try:
            yield
        except Exception as error:
            self.fault = self.fault or error

    def save(self, checkpoint_path: str) -> None:
        pass  # the store is the state


class StoringScheduler(FIFOScheduler):
    def __init__(self, searcher: PlanSearcher) -> None:
        super().__init__()
        self.searcher = searcher
        self.controller: Any = None
        self.spare: Any = None  # the resources for which Tune has been told to keep idle workers
        self.needed_at = 0.0

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Pending trials start in order anyway. The default reads all past trials at each step."""
        self.controller = tune_controller

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        searcher, update = self.searcher, result["update"].take()
        searcher.heard_at[trial.trial_id] = time.monotonic()
        with searcher.keeping_faults():
            if searcher.plan.record(searcher.assigned[trial.trial_id], update):
                return self.CONTINUE
        searcher.forget(trial.trial_id)
        self.keep_idle_workers(trial.placement_group_factory)
        return self.STOP

    def keep_idle_workers(self, resources: Any) -> None:
        """Tune keeps one. The others would load PyTorch and the data again after every wait."""
        self.needed_at = time.monotonic()
        if self.spare is None:
            self.spare = resources
            self.controller._actor_cache.increase_max(resources, ALL)

    def dismiss_idle_workers(self) -> None:
        if self.spare and time.monotonic() - self.needed_at > SPARE_SECONDS:
            self.controller._actor_cache.decrease_max(self.spare, ALL)
            self.spare = None


class Watcher(tune.Callback):
    """Hands each worker its job, and notices workers that die, stall or never come."""

    def __init__(self, scheduler: StoringScheduler, machines: Machines, tick: Tick) -> None:
        self.scheduler, self.searcher = scheduler, scheduler.searcher
        self.plan, self.settings = self.searcher.plan, self.searcher.plan.queue.settings
        self.machines, self.tick = machines, tick
        self.threads: dict[str, int] = {}  # as each running trial was last told
        self.actors: dict[str, Any] = {}
        self.stalled: set[str] = set()
        self.false_starts: Counter[str] = Counter()
        self.most_at_once, self.busy_at = 0, time.monotonic()

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        searcher = self.searcher
        actor: Any = trial.temporary_state.ray_actor
        self.actors[trial.trial_id], searcher.heard_at[trial.trial_id] = actor, time.monotonic()
        self.most_at_once = max(self.most_at_once, len(self.actors))
        ours = searcher.assigned[trial.trial_id]
        del self.false_starts[ours]
        with searcher.keeping_faults():
            actor.begin.remote(self.plan.queue.start(ours))

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.actors.pop(trial.trial_id, None)

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        started = self.actors.pop(trial.trial_id, None) is not None
        if (ours := self.searcher.assigned.get(trial.trial_id)) is None:
            return
        self.searcher.forget(trial.trial_id)
        detail = str(trial.get_error() or "").strip()
        cause = (
            f"It stalled: no sign of life for {self.settings.stall_seconds:g} s (stall_seconds)"
            if trial.trial_id in self.stalled
            else "Its worker died: it was killed, ran out of memory or lost its node"
        )
        with self.searcher.keeping_faults():
            self.plan.release(ours, f"{cause}\n\n{detail}" if started else "")
            self.false_starts[ours] += not started
            # Each idle worker of a lost node is found dead only when a trial is sent to it.
            if self.false_starts[ours] > self.settings.retries + self.most_at_once:
                raise SweepError(f"Workers fail as they start. The last one said:\n{detail}")

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self.searcher.fault:
            raise self.searcher.fault
        if self.plan.finished:
            self.scheduler.controller._actor_manager.cleanup()  # kills the idle workers
            raise Finished
        now = time.monotonic()
        for tune_id, heard_at in self.searcher.heard_at.items():
            if now - heard_at > self.settings.stall_seconds and tune_id not in self.stalled:
                self.stalled.add(tune_id)
                ray.kill(self.actors[tune_id])
        self.scheduler.dismiss_idle_workers()
        self.share_out_cores()
        self.busy_at = now if self.actors else self.busy_at
        left = self.busy_at + self.settings.wait_seconds - now
        if left < 0:
            cause = cluster.no_worker_came(self.machines.needs, self.settings.wait_seconds)
            raise (SweepError if self.most_at_once else Refusal)(cause)
        self.tick(len(self.actors), left)

    def share_out_cores(self) -> None:
        """Trials that have a worker, or are about to get one, take the cores that are idle."""
        count = self.machines.threads(max(len(self.searcher.assigned), 1))
        for tune_id, actor in self.actors.items():
            if self.threads.get(tune_id) != count:
                actor.use_threads.remote(count)
        self.threads = dict.fromkeys(self.actors, count)


def run_plan(plan: Plan, data: dict[str, Data], machines: Machines, tick: Tick) -> None:
    """Run until the plan is finished."""
    os.environ.update(TUNE_SETTINGS)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    needs = tune.PlacementGroupFactory(
        [{"CPU": machines.cpus, "GPU": machines.share}],
        bundle_label_selector=[cluster.labels_for(machines.share)],
    )
    scheduler = StoringScheduler(PlanSearcher(plan, machines.workers))
    trainable = tune.with_parameters(TrialActor, data=data, driver_node=transfer.this_node())
    with patched(for_tune()), tempfile.TemporaryDirectory() as scratch, suppress(Finished):
        tune.run(
            tune.with_resources(trainable, needs),
            name="metatrail",
            search_alg=scheduler.searcher,
            scheduler=scheduler,
            callbacks=[Watcher(scheduler, machines, tick)],
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,  # by default, its options
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            storage_path=scratch,
            raise_on_failed_trial=False,
            verbose=0,
        )

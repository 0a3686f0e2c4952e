"""Whole sweeps in this process, with `workers=0`."""

from rich.console import Console

from metatrail.orchestrator import sweep
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.report.drawing import plotting
from metatrail.orchestrator.search.plan import Plan
from metatrail.orchestrator.search.trial_queue import TrialQueue

REGRESSION = ["experiment=regression", "budget=smoke", "learners=[maml]", "checkpoint_seconds=0"]


def run_here(monkeypatch, *overrides, stop_after=None):
    """The ids of the trials that were started. `stop_after` so many updates, it is interrupted."""
    started, updates, start, record = [], [], TrialQueue.start, Plan.record

    def stop_if_due():
        if len(updates) == stop_after:
            raise KeyboardInterrupt

    def noting_start(queue, trial_id):
        stop_if_due()
        started.append(trial_id)
        return start(queue, trial_id)

    def record_or_stop(plan, trial_id, update):
        stop_if_due()
        updates.append(trial_id)
        return record(plan, trial_id, update)

    with monkeypatch.context() as patch:
        patch.setattr(TrialQueue, "start", noting_start)
        patch.setattr(plotting, "pictures", lambda chart: {"pdf": b"", "png": b""})  # for speed
        patch.setattr(Plan, "record", record_or_stop)
        assert sweep.run_sweep(loading.load([*overrides, "workers=0"]), Console(width=200))
    return started

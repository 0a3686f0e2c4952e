"""Whole sweeps in this process: everything but Ray is real."""

from contextlib import nullcontext

from rich.console import Console
from toy_problems import drive

from metatrail.datasets import catalog
from metatrail.orchestrator import sweep
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.trial.worker import work

REGRESSION = ["experiment=regression", "budget=smoke", "learners=[maml]", "checkpoint_seconds=0"]


def run_here(monkeypatch, *overrides, stop_after=None):
    """The ids of the trials that were started. `stop_after` so many updates, it is interrupted."""
    started = []

    def train(loaded, plan, surveys, *_):
        data = {name: catalog.load(survey, loaded.cache) for name, survey in surveys.items()}

        def loop(job, data):
            return work(job, data[job.spec.experiment], use_gpu=False)

        started.extend(drive(plan, data, stop_after=stop_after, loop=loop))
        if not plan.finished:
            raise KeyboardInterrupt

    monkeypatch.setattr(sweep, "train", train)
    monkeypatch.setattr(sweep, "machines", nullcontext)
    monkeypatch.setattr(sweep, "shard", lambda *_: None)
    assert sweep.run_sweep(loading.load(overrides), Console(width=200))
    return started

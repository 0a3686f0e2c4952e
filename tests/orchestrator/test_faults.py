"""Trials that die, stall, raise or find no worker, under the real Tune; and a disk that fills."""

import errno
import os
import time
from types import SimpleNamespace

import pytest
import ray
from commands import mlflow_runs, summary
from toy_problems import drive, outcome, toy_data, toy_plan, toy_spec
from without_ray import REGRESSION, run_here

from metatrail.orchestrator.errors import Refusal, SweepError
from metatrail.orchestrator.execution import tune
from metatrail.orchestrator.execution.placement import Machines
from metatrail.orchestrator.trial.messages import Job
from metatrail.orchestrator.trial.worker import work

LEARNER = """
import os, pathlib, time
from dataclasses import dataclass
from metatrail.algorithms.episodic.maml import MAML

@dataclass(frozen=True)
class Unlucky(MAML):
    alpha: float = 0.03
    beta: float = 0.003
    inner_steps: int = 1
    space = {{"beta": {{"low": 1e-4, "high": 1e-2}}}}

    def learn(self, state, episodes, key):
        with open({log!r}, "a") as log:
            print(key.path[1], os.getpid(), "AWS_SECRET_ACCESS_KEY" in os.environ, file=log)
        if key.path[1] == 2 and pathlib.Path({trap!r}).exists():
            {fault}
        return super().learn(state, episodes, key)
"""
ONE_RUN = ("search.trials=1", "seeds=1", "checkpoint_seconds=0")


def unlucky(folder, name, fault="pass"):
    """A learner that meets the fault in its third step, for as long as its trap exists."""
    trap, log = folder / f"{name}.trap", folder / f"{name}.log"
    trap.touch()
    fault = fault.replace("DISARM", f"os.remove({str(trap)!r})")
    file = folder / f"{name}.py"
    file.write_text(LEARNER.format(log=str(log), trap=str(trap), fault=fault))
    return str(file)


def logged(folder, name):
    """The steps that began, their processes, and whether these held the driver's AWS secret."""
    return zip(*map(str.split, (folder / f"{name}.log").read_text().splitlines()), strict=True)


def run_in_tune(plan, data, share=0.0, workers=1, tick=lambda active, left: None, cores=0):
    on = Machines(share, workers, embedded=True, cores=cores)
    tune.run_plan(plan, {plan.studies[0].experiment.name: data}, on, tick)


@pytest.mark.ray
def test_a_trial_that_runs_alone_is_lent_the_idle_cores(embedded_ray, tmp_path):
    seen = tmp_path / "threads"
    look = "from metatrail.algorithms.engine.replay.threads import threads"
    fault = f"{look}; pathlib.Path({str(seen)!r}).write_text(str(threads.count))"
    plan, data = toy_plan(tmp_path / "out", [unlucky(tmp_path, "alone", fault)], *ONE_RUN)
    run_in_tune(plan, data, workers=2, cores=4)
    assert seen.read_text() == "4"


def test_cores_are_shared_out_unless_the_user_has_set_a_trials_cpus():
    lending, fixed = Machines(0, 8, True, cores=8), Machines(0, 4, True, cpus=2)
    assert [lending.threads(running) for running in (1, 3, 5, 8)] == [8, 2, 1, 1]
    assert [fixed.threads(running) for running in (1, 4)] == [2, 2]


@pytest.mark.ray
def test_killed_stalled_and_raising_trials(embedded_ray, tmp_path, monkeypatch):
    learners = [
        unlucky(tmp_path, "killed", "DISARM; os.kill(os.getpid(), 9)"),
        unlucky(tmp_path, "raising", "raise ValueError('no luck')"),
        unlucky(tmp_path, "stalled", "DISARM; time.sleep(600)"),
    ]
    plan, data = toy_plan(tmp_path / "out", learners, *ONE_RUN)
    causes, skipped = [], 0.0
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped)
    monkeypatch.setattr(tune, "time", clock)

    def tick(active, left):
        nonlocal skipped
        if not (tmp_path / "stalled.trap").exists():
            skipped = plan.queue.settings.stall_seconds + 1
        errors = (each.trial.error for each in plan.queue.entries.values() if each.trial)
        causes.extend(error.partition(":")[0] for error in errors if error)

    run_in_tune(plan, data, tick=tick)
    assert set(causes) == {"Its worker died", "ValueError", "It stalled"}
    for name in ("killed", "stalled"):
        assert next(logged(tmp_path, name)) == ("0", "1", "2", "2", "3")  # one step was lost
    assert next(logged(tmp_path, "raising")) == ("0", "1", "2", "2", "2")
    killed, raising, stalled = plan.studies
    assert raising.study.problem.endswith("failed: ValueError: no luck")
    assert "raising.py" in plan.queue.store.trial(raising.study.finals[0]).error

    unbroken, _ = toy_plan(tmp_path / "unbroken", learners[::2], *ONE_RUN)
    drive(unbroken, data)
    for study, expected in zip((killed, stalled), unbroken.studies, strict=True):
        assert study.finals[0].trial.status == "done"
        assert outcome(study.finals[0].progress) == outcome(expected.finals[0].progress)


@pytest.mark.ray
def test_workers_last_through_rungs_and_get_no_credentials(embedded_ray, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "for-the-driver-alone")
    plan, data = toy_plan(tmp_path / "out", [unlucky(tmp_path, "sound")], "seeds=4")
    run_in_tune(plan, data, workers=2)
    _, processes, secrets = logged(tmp_path, "sound")
    assert plan.studies[0].finished
    assert len(set(processes)) <= 2
    assert set(secrets) == {"False"}


@pytest.mark.ray
def test_every_trial_asks_for_a_gpu_until_the_deadline(embedded_ray, tmp_path):
    plan, data = toy_plan(tmp_path, ["nt"], "wait_seconds=1", "search=sobol")
    asked = []

    def tick(active, left):
        groups = ray.util.placement_group_table().values()
        asked.append([group["bundles"][0] for group in groups if group["state"] == "PENDING"])

    with pytest.raises(Refusal, match=r"No worker with 0\.5 of a GPU came within 1 s"):
        run_in_tune(plan, data, share=0.5, workers=None, tick=tick)
    assert max(asked, key=len) == [{"CPU": 1, "GPU": 0.5}] * 8  # what an autoscaler goes by
    assert plan.queue.store.trial_ids() == []
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_a_worker_with_other_code_does_not_run():
    (update,) = work(Job(toy_spec("nt"), code="elsewhere"), toy_data("online"), use_gpu=False)
    assert update.progress is None
    assert "and the driver elsewhere" in update.error


def test_a_sweep_goes_on_after_the_disk_was_full(tmp_path, monkeypatch):
    run_here(monkeypatch, *REGRESSION, f"out={tmp_path / 'unbroken'}")
    out = tmp_path / "out"

    def fsync(file):
        if len(list(out.glob("trials/*/*.safetensors"))) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full, pytest.raises(SweepError, match="No space left"):
        full.setattr(os, "fsync", fsync)
        run_here(monkeypatch, *REGRESSION, f"out={out}")
    run_here(monkeypatch, *REGRESSION, f"out={out}")
    assert summary(out) == summary(tmp_path / "unbroken")
    assert mlflow_runs(out) == mlflow_runs(tmp_path / "unbroken")

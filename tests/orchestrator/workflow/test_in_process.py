"""`workers=0`: the same trials in the command's own process."""

import subprocess
import sys
from pathlib import Path

import pytest
from commands import environment, finished, mlflow_runs, stored_trials, summary

STOPPER = """
import sys
from dataclasses import dataclass
from metatrail.algorithms.episodic.maml import MAML

@dataclass(frozen=True)
class Stopper(MAML):
    alpha: float = 0.01
    beta: float = 0.01
    inner_steps: int = 1

    def learn(self, state, episodes, key):
        libraries = [name for name in ("ray", "mlflow") if name in sys.modules]
        breakpoint()
        return super().learn(state, episodes, key)
"""


@pytest.mark.ray
def test_a_grid_has_the_same_results_as_on_workers(tmp_path):
    given = ["run", "-m", "experiment=rainbow_digits", "budget=smoke", "learners=[ftml]"]
    for workers in (0, 2):
        places = [f"{key}={tmp_path}/{key}{workers}" for key in ("out", "cache")]
        ended = finished(*given, "network.width=4,8", f"workers={workers}", *places)
        assert ended.code == 0, ended.stderr
    assert summary(tmp_path / "out0") == summary(tmp_path / "out2")
    assert mlflow_runs(tmp_path / "out0") == mlflow_runs(tmp_path / "out2")


def test_a_debugger_stops_in_the_learner_and_leaving_it_pauses_the_sweep(tmp_path):
    (tmp_path / "stopper.py").write_text(STOPPER)
    given = ["experiment=regression", "budget=smoke", "learners=[stopper.py]", "workers=0"]
    ended = subprocess.run(
        [Path(sys.executable).with_name("metatrail"), "run", *given],
        input="p 'loaded', libraries, self.inner_steps\nquit\ny\n",
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=environment(),
    )
    assert "('loaded', [], 1)" in ended.stdout, ended.stderr
    assert [trial["status"] for trial in stored_trials(tmp_path / "runs/regression")] == ["paused"]

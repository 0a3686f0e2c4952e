"""What a trial prints or warns of reaches its user."""

import io
import warnings

import pytest
from commands import mlflow_runs
from rich.console import Console
from toy_problems import drive, toy_plan

from metatrail.orchestrator.execution.progress import MOST_WARNINGS, ProgressDisplay
from metatrail.orchestrator.storage.store import OUTPUT_END, OUTPUT_START, Store
from metatrail.orchestrator.tracking.tracker import Tracker
from metatrail.orchestrator.trial.worker import work

TALKER = """
import logging, sys, warnings
from dataclasses import dataclass
import numpy as np
from metatrail.algorithms.episodic.protonet import ProtoNet

@dataclass(frozen=True)
class Talker(ProtoNet):
    def learn(self, state, episodes, key):
        {lines}
        return super().learn(state, episodes, key)
"""


@pytest.fixture
def run(tmp_path):
    def run(*lines, settings=()):
        (tmp_path / "talker.py").write_text(TALKER.format(lines="; ".join(lines)))
        given = ["search.trials=1", "seeds=2", "retries=0", *settings]
        plan, data = toy_plan(tmp_path / "out", [str(tmp_path / "talker.py")], *given)
        with ProgressDisplay(plan, console := Console(file=io.StringIO())):
            drive(plan, data, workers=2, loop=lambda job, data: work(job, data, use_gpu=False))
        store, (study,) = plan.queue.store, plan.sweep.studies
        return [
            store.output_file(each).read_text() for each in study.finals
        ], console.file.getvalue()

    return run


def test_each_trial_keeps_its_own_output_in_the_folder_and_in_mlflow(run, tmp_path):
    outputs, _ = run(
        "print('said', key.path[:2])",
        "print('complained', file=sys.stderr)",
        settings=["checkpoint_seconds=0"],
    )
    for seed, output in enumerate(outputs, 1):
        assert output == "".join(f"said {seed, step}\ncomplained\n" for step in range(4))
    with Tracker(Store(tmp_path / "out"), None):
        pass
    assert sum("output.txt" in files for *_, files in mlflow_runs(tmp_path / "out").values()) == 2


def test_all_warnings_are_kept_and_our_own_are_shown_once(run):
    with warnings.catch_warnings(action="ignore"):  # as under `ray submit`
        outputs, shown = run("warnings.warn('too slow', stacklevel=3)", "np.mean([])")
    for output in outputs:
        assert output.count("UserWarning: too slow") == output.count("Mean of empty slice") == 1
    assert shown.count("too slow") == 1
    assert "empty slice" not in shown


def test_a_warning_that_is_new_at_each_step_does_not_fill_the_terminal(run):
    outputs, shown = run("warnings.warn(str(key))", settings=["training.steps=16"])
    assert [output.count("UserWarning") for output in outputs] == [16, 16]
    assert shown.count("Warning from") == MOST_WARNINGS


def test_a_failure_keeps_what_was_printed_before_it_and_the_traceback(run):
    outputs, _ = run("print('last words')", "1 / 0")
    assert outputs[0].startswith("last words\nTraceback")
    assert "1 / 0" in outputs[0]


def test_a_long_output_keeps_its_start_and_its_end(tmp_path):
    store = Store(tmp_path)
    for n in range(30):
        store.add_output("ab", f"part {n} {'é' * 50_000}\n")
    kept = store.output_file("ab").read_text()
    assert len(kept.encode()) < OUTPUT_START + OUTPUT_END + 10
    assert (kept[:6], kept.count("[...]"), "part 29" in kept) == ("part 0", 1, True)

"""A sweep that an earlier version stored. Every later one must open it, so never make it anew."""

import shutil
from pathlib import Path

import pytest
from commands import mlflow_runs, summary
from PIL import Image
from toy_problems import last_update, outcome, stream_data, toy_spec
from typer.testing import CliRunner

from metatrail.orchestrator.cli import main
from metatrail.orchestrator.models.model import load
from metatrail.orchestrator.storage.checkpoint import pack, unpack
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking.ui import bring_in_step
from metatrail.orchestrator.trial.loop import run_trial
from metatrail.orchestrator.trial.messages import Job

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "out")


def test_status(out):
    shown = CliRunner().invoke(main.app, ["status", str(out)], catch_exceptions=False).stdout
    assert shown.startswith(f"{out}: finished")
    assert "osml" in shown and "hml" in shown


def test_report_gives_the_stored_summary_again(out):
    (out / "summary.csv").unlink()
    CliRunner().invoke(main.app, ["report", str(out)], catch_exceptions=False)
    assert summary(out) == summary(FIXTURE)
    assert "<svg" in (out / "report.html").read_text("utf-8")


def test_the_runs_that_ui_serves(out):
    bring_in_step(Store(out), None)
    runs = mlflow_runs(out)
    assert len(runs) == len(Store(out).trial_ids()) + 2 == 8
    assert {status for status, *_ in runs.values()} == {"FINISHED"}
    assert any("block_graph.svg" in files for *_, files in runs.values())


def test_trial_ids_still_follow_from_their_specs():
    store = Store(FIXTURE)
    assert [store.trial(each).spec.id for each in store.trial_ids()] == store.trial_ids()


@pytest.mark.parametrize("learner", ["osml", "hml"])
def test_its_models_load(learner):
    assert load(FIXTURE / "models" / learner).card.spec.learner.name == learner


@pytest.mark.parametrize("learner", ["osml_plus", "hml_plus"])
def test_stored_models_of_our_own_learners_still_label_images(learner, tmp_path):
    images, paths = stream_data(noise=0.03).inputs, [tmp_path / f"{n}.png" for n in range(6)]
    for path, row in zip(paths, [0, 1, 20, 21, 2, 22], strict=True):
        Image.fromarray(images[row]).save(path)
    model = load(FIXTURE.with_name("format1_plus") / learner)
    support = {"a": paths[:2], "b": paths[2:4]}
    model = model.learn(support) if learner == "osml_plus" else model
    assert [each.label for each in model.adapt(support).predict(paths[4:])] == ["a", "b"]


def test_a_format_1_checkpoint_of_osml_plus_resumes():
    spec = toy_spec("osml_plus")
    halfway = next(u for u in run_trial(Job(spec, rungs=(3,)), stream_data()) if u.checkpoint)
    content = unpack(halfway.checkpoint, "cpu")
    buffer = content["state"].pop("buffer")
    for old, new in {"places": "place", "signatures": "signature", "classes": "classes"}.items():
        content["state"][old] = [kept[new] for kept in buffer]
    resumed = last_update(spec, checkpoint=pack(content))
    assert outcome(resumed.progress) == outcome(last_update(spec).progress)

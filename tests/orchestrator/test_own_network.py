"""`network.body`, with the modules that the manual shows, run from the manual's own text."""

import re
from pathlib import Path

import pytest
import torch
from toy_problems import (
    FEW_SHOT,
    ONLINE,
    SMALL,
    drive,
    last_update,
    outcome,
    toy_data,
    toy_plan,
    toy_spec,
    toy_survey,
)

from metatrail.algorithms.core import Batch
from metatrail.algorithms.online import hsml
from metatrail.orchestrator import api
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models.export import exported
from metatrail.orchestrator.storage.checkpoint import pack
from metatrail.orchestrator.trial.body_checks import check_module
from metatrail.orchestrator.trial.loop import restore, run_trial
from metatrail.orchestrator.trial.messages import Job

MANUAL = Path(__file__).parents[2] / "docs" / "own-network.md"
SEPARABLE, LAST_STAGE = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Writes a body's file, and gives the setting that names it."""
    for kind, settings in SMALL.items():
        monkeypatch.setitem(SMALL, kind, [x for x in settings if not x.startswith("network.")])

    def write(text):
        (tmp_path / "body.py").write_text(text)
        return f"network.body={tmp_path / 'body.py'}"

    return write


@pytest.mark.parametrize("body", ["resnet12", "module"])
@pytest.mark.parametrize("name", [*ONLINE, *FEW_SHOT])
def test_every_learner_runs_on_every_body_and_resumes_exactly(name, body, request):
    if body == "module":
        settings = [request.getfixturevalue("own")(SEPARABLE.replace("32", "8"))]
    else:
        settings = ["network.body=resnet12"]
    settings += ["data.tasks=3"] if name in ONLINE else ["data.test_ways=[4]"]
    spec = toy_spec(name, *settings, phase="final", seed=1)
    if spec.network.blocks and body == "module":
        network = spec.network.model_copy(update={"blocks": [2, 1, 3]})
        spec = spec.model_copy(update={"network": network})
    updates = list(run_trial(Job(spec, checkpoint_seconds=0), toy_data(spec.kind)))
    unbroken, resumed = updates[-1], last_update(spec, checkpoint=updates[1].checkpoint)
    assert unbroken.progress.outcome == "done"
    assert outcome(resumed.progress) == outcome(unbroken.progress)
    assert len({pack(restore(x.checkpoint, "cpu")[0]) for x in (resumed, unbroken)}) == 1
    if name in ONLINE:
        assert unbroken.score > 60  # chance is 33


def test_hsml_gates_whole_filters_of_a_large_network(monkeypatch):
    monkeypatch.setattr(hsml, "MOST_GATES", 1000)
    update = last_update(toy_spec("hsml", "network.body=resnet12", phase="final"))
    weights = restore(update.checkpoint, "cpu")[0]["shared"]["weights"]
    assert len(weights["hsml.gate.bias"]) == 4 * (8 + 20)
    assert update.score > 60


def export(folder, *settings):
    plan, data = toy_plan(folder / "out", ["protonet"], "search.trials=1", "seeds=1", *settings)
    drive(plan, data)
    (study,) = plan.studies
    check_module(study.spec)
    exported(study, study.finals[0], toy_survey(study.experiment, data), data).save(folder / "m")
    return study, torch.from_numpy(data.inputs[None, :32:8]) / 255


def test_a_module_learns_and_its_model_needs_trust_but_not_the_file(own, tmp_path):
    settings = ["training.steps=64", "data.test_ways=[5]", "training.validation_episodes=30"]
    study, images = export(tmp_path, own(SEPARABLE), *settings, "learner.all.beta=0.01")
    assert str(tmp_path) not in study.spec.model_dump_json()
    curve = study.finals[0].progress.curve
    assert curve[-1].score > max(curve[0].score, 98)
    (tmp_path / "body.py").unlink()
    with pytest.raises(Refusal, match="--trust-code"):
        api.load(tmp_path / "m")
    predict = api.load(tmp_path / "m", trust_code=True).fit(Batch(images, torch.eye(4)[None]))
    assert predict(images).argmax(-1).tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("running_statistics", ["true", "false"])
def test_an_ensemble_resumes_exactly_and_is_exported_whole(running_statistics, tmp_path):
    settings = ["network.members=3", f"network.running_statistics={running_statistics}"]
    study, images = export(tmp_path, *settings)
    spec, model = study.finals[0].spec, api.load(tmp_path / "m")
    updates = list(run_trial(Job(spec, checkpoint_seconds=0), toy_data(spec.kind)))
    resumed = restore(last_update(spec, checkpoint=updates[1].checkpoint).checkpoint, "cpu")[0]
    torch.testing.assert_close(model.state, resumed, rtol=0, atol=0)
    assert model.embedder()(images).shape == (1, 4, 3 * model.network.feature_size)
    predict = model.fit(Batch(images, torch.eye(4)[None]))
    assert predict(images).argmax(-1).tolist() == [[0, 1, 2, 3]]


def test_only_the_last_blocks_of_a_pretrained_model_are_trained_and_stored(own, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2], "layer_type": "basic"}
    pretrained = transformers.ResNetModel(transformers.ResNetConfig(**sizes))
    pretrained.save_pretrained(tmp_path / "tiny")
    text = LAST_STAGE.replace("microsoft/resnet-18", str(tmp_path / "tiny"))
    export(tmp_path, own(text), "learner.all.beta=0.001")
    model = api.load(tmp_path / "m", trust_code=True)
    before = pretrained.encoder.stages[-1].parameters()
    moved = [
        (x - y).abs().max() for x, y in zip(before, model.state["weights"].values(), strict=True)
    ]
    assert model.network.depth == 2 and 0 < max(moved) < 0.01

    card = model.card.model_copy(update={"frozen": "0" * 16})
    (tmp_path / "m" / "model.json").write_text(card.model_dump_json())
    with pytest.raises(Refusal, match="frozen weights"):
        api.load(tmp_path / "m", trust_code=True)


def test_an_edit_of_the_file_makes_other_trials(own):
    assert len({toy_spec("maml", own(SEPARABLE.replace("0.1", x))).id for x in ("0.1", "0.2")}) == 2


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("def build(", "def make(", r"defines no build\(channels, size\)"),
        ("import nn", "import nnn", "ImportError"),
        ("Conv2d(channels,", "Conv2d(1,", "on images of 3x8x8: RuntimeError"),
    ],
)
def test_mistakes_in_the_file_are_named(own, old, new, says):
    with pytest.raises(Refusal, match=says):
        check_module(toy_spec("maml", own(SEPARABLE.replace(old, new))))


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ("network.body=resnet", "Did you mean resnet12?"),
        ("network=resnet12", "network.body"),
        ("network.body=absent.py", "Cannot read network.body=absent.py"),
        ("network.body=a.py network.width=8", "Leave out network.width"),
        ("network.body=resnet12 network.depth=5", "has 4 stages"),
        ("network.body=resnet12 backbone=x", "a backbone gives features"),
        ("network.source=pass", "Unknown key"),
    ],
)
def test_settings_that_do_not_suit_a_body_are_refused(settings, says):
    with pytest.raises(Refusal, match=re.escape(says)):
        loading.load(["experiment=omniglot", *settings.split()])


@pytest.mark.parametrize(
    ("setting", "width"), [("recipe=plain", 64), ("recipe=modern", 64), ("budget=smoke", 8)]
)
@pytest.mark.parametrize("experiment", ["cub", "rainbow_mnist"])
def test_resnet12_has_its_standard_size_unless_told(experiment, setting, width):
    config = loading.load([f"experiment={experiment}", "network.body=resnet12", setting])
    assert (config.experiments[0].network.width, config.experiments[0].network.depth) == (width, 4)


@pytest.mark.parametrize(
    ("settings", "width"),
    [
        (["recipe=plain"], 64),
        (["budget=smoke"], 8),
        (["recipe=modern"], 24),
        (["recipe=modern", "budget=paper"], 64),
    ],
)
def test_on_cifar_fs_the_modern_recipe_narrows_resnet12_for_a_cpu(settings, width):
    config = loading.load(["experiment=cifar_fs", "network.body=resnet12", *settings])
    assert (config.experiments[0].network.width, config.experiments[0].network.depth) == (width, 4)

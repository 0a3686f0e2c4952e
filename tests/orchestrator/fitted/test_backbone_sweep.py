"""What a backbone brings to a sweep: `auto`, `frozen`, and all test classes at once."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_backbones import save_model
from toy_problems import last_update, stream_data, toy_spec

from metatrail.orchestrator import api
from metatrail.orchestrator.config.loading import load
from metatrail.orchestrator.models.fitted import backbone_choice
from metatrail.orchestrator.search.plan import changed


@pytest.mark.parametrize("experiment", ["folder_few_shot", "folder_stream"])
def test_frozen_joins_a_default_sweep_on_a_backbone(experiment):
    def has_frozen(*settings):
        (found,) = load([f"experiment={experiment}", *settings]).experiments
        return "frozen" in [each.spec.name for each in found.learners]

    other = "maml" if experiment == "folder_few_shot" else "nt"
    assert has_frozen("backbone=any") and not has_frozen()
    assert not has_frozen("backbone=any", f"learners=[{other}]")


def test_frozen_learns_a_stream():
    spec = changed(toy_spec("nt", phase="final"), learner=toy_spec("frozen").learner)
    assert last_update(spec, stream_data()).score > 90  # chance is 33


def test_auto_chooses_without_test_images_and_the_result_leads_to_a_classifier(
    tiny, tmp_path, monkeypatch, capsys
):
    random = np.random.default_rng(0)
    for label, tint in enumerate(random.integers(40, 215, (30, 3))):
        (tmp_path / f"photos/{label}").mkdir(parents=True)
        for n in range(4):
            pixels = np.uint8(tint + random.integers(-40, 40, (40, 40, 3)))
            Image.fromarray(pixels).save(tmp_path / f"photos/{label}/{n}.png")
    save_model(blind := tmp_path / "blind")
    weights = load_file(blind / "model.safetensors")
    first = next(name for name in weights if name.endswith("embedder.convolution.weight"))
    save_file(weights | {first: torch.zeros_like(weights[first])}, blind / "model.safetensors")
    monkeypatch.setattr(backbone_choice, "CANDIDATES", (str(blind), str(tiny)))
    read, labels = backbone_choice.read, set()

    def noting(encoder, pictures, verb):
        labels.update(each.path.split("/")[-2] for each in pictures)
        return read(encoder, pictures, verb)

    monkeypatch.setattr(backbone_choice, "read", noting)
    table = api.run(
        *("experiment=folder_few_shot", "backbone=auto", "learners=[frozen]", "budget=smoke"),
        *("workers=0", "seeds=1", "search.trials=1", f"images={tmp_path / 'photos'}"),
        out=tmp_path / "out",
    )
    said, model = capsys.readouterr().out, api.load(tmp_path / "out/models/frozen")
    assert model.card.preprocessing["backbone"]["name"] == str(tiny) and "ms an image" in said
    assert len(labels) == 24 and set(table.setting) == {"5w1s", "6w1s"}
    assert "16.7% among 6" in " ".join(said.split())
    assert f"metatrail fit {tmp_path / 'out/models/frozen'} --support" in said
    assert api.fit(model, tmp_path / "photos").seen.features.shape == (120, 16)

"""Fitting, saving and extending a classifier, and labelling with it."""

import csv
import hashlib
import io
import shutil

import numpy as np
import pytest
import torch
from exported_models import export, write_classes
from PIL import Image
from tiny_backbones import save_model
from toy_problems import SMALL

from metatrail.datasets.sharding import backbone
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Picture
from metatrail.orchestrator import api
from metatrail.orchestrator.cli.main import main
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models.fitted import encoder
from metatrail.orchestrator.models.fitted.backbone_graph import backbone_graph
from metatrail.orchestrator.models.fitted.token_merging import OnMergedTokens, with_merged_tokens

MODULE = """
from torch import nn

def build(channels, size):
    first = nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.Conv2d(8, 8, 3, padding=1), nn.GELU())
"""


def by_label(folder, labels=slice(None), files=slice(None)):
    return {x.name: sorted(x.iterdir())[files] for x in sorted(folder.iterdir())[labels]}


def printed(capsys, *arguments, code=0):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    assert stop.value.code == code
    return capsys.readouterr()


def test_predict_prints_the_likeliest_labels_as_text(saved, photos, capsys):
    out = printed(capsys, "predict", saved, photos / "test/=1+1", "--top", "9").out
    header, *rows = csv.reader(io.StringIO(out))
    assert header == ["path", "label", "probability", "known", "familiarity"]
    assert [row[1] for row in rows[::4]] == ["'=1+1"] * 6
    chances = np.array([float(row[2]) for row in rows]).reshape(6, 4)
    assert (np.diff(chances) <= 0).all() and np.allclose(chances.sum(1), 1, atol=1e-3)


def test_an_image_of_no_class_is_not_known(classifier, photos, tmp_path):
    Image.new("RGB", (60, 80), "white").save(tmp_path / "blank.png")
    assert not any(x.known for x in classifier.predict([tmp_path, photos / "test/other"]))
    assert np.mean([x.known for x in classifier.predict(photos / "test")[:24]]) > 0.6


def test_one_unreadable_file_costs_no_other_its_answer(saved, photos, tmp_path, capsys):
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8 nothing")
    out, error = printed(capsys, "predict", saved, tmp_path, photos / "test/007", code=2)
    assert len(out.splitlines()) == 7 and "cut.jpg" in error


def test_adding_and_dropping_gives_the_fit_to_all_without_old_photos(
    classifier, tiny, photos, tmp_path, capsys
):
    old = shutil.copytree(photos / "train", tmp_path / "old")
    first = by_label(old, slice(3), slice(4)) | {"gone": sorted(photos.glob("test/other/*"))}
    api.fit(shutil.copytree(tiny, tmp_path / "tiny"), first).save(out := tmp_path / "shelf")
    shutil.rmtree(old), shutil.rmtree(tmp_path / "tiny")
    for label, files in by_label(photos / "train", slice(3), slice(3, None)).items():
        (tmp_path / "more" / label).mkdir(parents=True)
        for file in files:  # of which one is there already
            shutil.copy(file, tmp_path / "more" / label)
    shutil.copytree(photos / "train/Ünï", tmp_path / "one/Ünï")
    printed(capsys, "fit", out, "--support", tmp_path / "more", "--drop", "gone", "--out", out)
    printed(capsys, "fit", out, "--support", tmp_path / "one", "--out", out)
    extended = api.load_classifier(out)
    assert extended.predict(photos / "test", top=4) == classifier.predict(photos / "test", top=4)


def test_bad_changes_are_refused(classifier, photos):
    with pytest.raises(Refusal, match=r"no class 008\. Did you mean 007"):
        api.fit(classifier, drop=["008"])
    with pytest.raises(DataError, match="2 or more classes"):
        api.fit(classifier, drop=classifier.labels[1:])
    with pytest.raises(DataError, match="same image is in two classes"):
        api.fit(classifier, {"new": [photos / "train/007/0.png"]})
    with pytest.raises(Refusal, match="between 0 and 1"):
        api.fit(classifier, false_alarms=5)


def test_one_image_a_class_is_said_to_be_uncalibrated(tiny, photos):
    fitted = api.fit(tiny, by_label(photos / "train", files=slice(1)))
    assert "not calibrated" in str(fitted)
    assert {each.label for each in fitted.predict(photos / "test/007")} == {"007"}


def test_a_classifier_keeps_no_path_and_writes_over_nothing_else(
    classifier, saved, photos, tmp_path
):
    assert not any(str(photos).encode() in x.read_bytes() for x in saved.rglob("*.*"))
    (tmp_path / "requirements.txt").write_text("mine")
    with pytest.raises(Refusal, match="something other than a classifier"):
        classifier.save(tmp_path)
    classifier.save(tmp_path / "copy")
    (tmp_path / "copy/head.onnx").write_bytes(b"half")
    with pytest.raises(Refusal, match=r"head\.onnx is damaged"):
        api.load_classifier(tmp_path / "copy")
    (tmp_path / "copy/classifier.json").write_text('{"format": 99}')
    with pytest.raises(Refusal, match="format 99"):
        api.load_classifier(tmp_path / "copy")


@pytest.mark.parametrize("name", ["maml", "osml"])
def test_a_model_that_takes_steps_keeps_its_labels_and_needs_the_old_photos(name, tmp_path):
    model = api.load(export(tmp_path, name)[0])
    support, queries = write_classes(tmp_path / "support", dict.fromkeys("abc", 1))
    fitted = api.fit(model, support)
    chances = {(x.path, x.label): x.probability for x in fitted.predict(queries, top=3)}
    found = torch.tensor([[chances[str(path), label] for label in "abc"] for path in queries])
    torch.testing.assert_close(found, model.adapt(support).logits(queries).softmax(1))
    assert fitted.seen.features.size == 0
    with pytest.raises(Refusal, match="without its old images"):
        api.fit(fitted, support)


@pytest.mark.parametrize("body", ["conv", "resnet12", "module"])
def test_a_model_that_takes_no_steps_is_extended_without_the_old_photos(
    body, tmp_path, monkeypatch
):
    if body == "module":
        (body := tmp_path / "body.py").write_text(MODULE)
        sizes = "network.width", "network.depth"
        monkeypatch.setitem(
            SMALL, "few_shot", [x for x in SMALL["few_shot"] if not x.startswith(sizes)]
        )
    folder, _ = export(tmp_path, "protonet", f"network.body={body}")
    support, queries = write_classes(tmp_path / "support", dict.fromkeys("abc", 3))
    part = api.fit(folder, by_label(support, slice(2)), trust_code=True)
    extended = api.fit(part, by_label(support, slice(2, 3)))
    assert [each.label for each in extended.predict(queries)] == ["a", "b", "c"]
    files = sorted(support.glob("*/*"), key=lambda x: (x.parent, sha(x)))
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(x)) for x in files]))
    expected = api.load(folder, trust_code=True).embedder()(pixels[None] / 255)[0]
    np.testing.assert_allclose(extended.seen.features, expected, atol=1e-4)


def sha(path):
    return hashlib.sha256(path.read_bytes() + b"()").hexdigest()


def test_eight_bits_and_the_gpus_path_give_nearly_the_same_features(photos, tmp_path, monkeypatch):
    save_model(tmp_path / "tiny", "siglip")
    model = backbone.describe(str(tmp_path / "tiny"), tmp_path)
    graphs = {"backbone": backbone_graph(model, tmp_path)}
    assert b"MatMulInteger" in graphs["backbone"].content
    sources = [*(Picture(str(path)) for path in photos.glob("test/*/0.png")), b"no image"]
    *in_bytes, _ = encoder.Encoder({"backbone": model}, graphs).each(sources)
    monkeypatch.setattr(encoder, "has_gpu", lambda: True)
    monkeypatch.setattr(encoder, "GPU", "cpu")
    *in_floats, error = encoder.Encoder({"backbone": model}, graphs).each(sources)
    assert isinstance(error, OSError)
    for ours, exact in zip(in_bytes, in_floats, strict=True):
        assert 1e-4 < abs(ours.outputs[0] - exact.outputs[0]).max() < 0.1


def test_merging_tokens_that_are_equal_changes_nothing(tmp_path):
    network, _ = save_model(tmp_path, "siglip")
    network = getattr(network, "vision_model", network)
    last, tokens = network.encoder.layers[1], torch.randn(2, 12, 64)
    tokens[:, 0:8:2] = tokens[:, [1, 1, 7, 11]]
    with_merged_tokens(network)
    merged = network.encoder.layers[1]
    assert isinstance(merged, OnMergedTokens)
    with torch.no_grad():
        torch.testing.assert_close(merged(tokens), last(tokens, None))

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from sample_data import by_ray, load_without_ray, noise, survey_folder, write, write_classes
from tiny_backbones import save_model

from metatrail.datasets.catalog import load
from metatrail.datasets.sharding import backbone, transfer
from metatrail.datasets.sharding.batches import in_this_process
from metatrail.datasets.sharding.decoding import decode, read_inputs
from metatrail.datasets.specs import DataError

transformers = pytest.importorskip("transformers")
COUNTS = {"a": 4, "b": 4}


def own_features(model, frames):
    with torch.no_grad():
        output = model(pixel_values=frames)
    pooled = getattr(output, "pooler_output", None)
    return torch.nn.functional.normalize(output[0][:, 0] if pooled is None else pooled.flatten(1))


@pytest.mark.parametrize("family", ["resnet", "vit", "mobilevit", "mae"])
def test_features_equal_the_models_own_on_the_original_image(family, tmp_path, root, cache):
    model, processor = save_model(tmp_path / "tiny", family)
    write_classes(root, COUNTS, lambda name: noise(name, (60, 45)))
    surveyed = survey_folder(root, "online", cache, size=None, backbone=str(tmp_path / "tiny"))
    assert surveyed.input_shape == (16,) and "pretrained tiny" in surveyed.notes[0]
    paths = [job.picture.path for job in surveyed.shards.jobs]
    frames = processor([Image.open(path) for path in paths], return_tensors="pt").pixel_values
    features = load_without_ray(surveyed, cache).inputs
    assert features.dtype == np.float32
    np.testing.assert_allclose(features, 4 * own_features(model, frames), atol=2e-3)
    exported = json.loads(json.dumps(surveyed.preprocessing))
    np.testing.assert_allclose(read_inputs(paths[:1], exported), features[:1], atol=1e-5)


def test_a_model_of_format_1_keeps_its_two_views(tmp_path, cache):
    model, processor = save_model(tmp_path / "tiny", "vit")
    described = backbone.describe(str(tmp_path / "tiny"), cache)
    stored = {key: value for key, value in described.items() if key not in ("views", "bgr")}
    path = write(tmp_path / "photo.png", noise("photo", (60, 45)))
    frames = processor(Image.open(path), return_tensors="pt").pixel_values
    middles = torch.nn.Upsample(32, mode="bilinear")(frames[..., 4:28, 4:28]).flip(-1)
    both = own_features(model, frames) + own_features(model, middles)
    expected = 4 * torch.nn.functional.normalize(both)
    np.testing.assert_allclose(read_inputs([path], {"backbone": stored}), expected, atol=2e-3)


def test_the_network_and_its_inputs_go_to_the_device(tmp_path, cache):
    save_model(tmp_path / "tiny")
    embed = backbone.embedder(backbone.describe(str(tmp_path / "tiny"), cache), "meta")
    found = embed(torch.zeros(3, 32, 32, 3, dtype=torch.uint8, device="meta"))
    assert (found.device.type, found.shape) == ("meta", (3, 16))


def test_timm_and_a_preprocessor_that_does_more_are_refused(tmp_path, cache):
    save_model(tmp_path / "tiny", "vit")
    square = {"height": 32, "width": 32}
    transformers.DonutImageProcessorPil(size=square).save_pretrained(tmp_path / "tiny")  # it pads
    with pytest.raises(DataError, match="does more than resize"):
        backbone.describe(str(tmp_path / "tiny"), cache)
    write(tmp_path / "timm/config.json", json.dumps({"pretrained_cfg": {}}))
    with pytest.raises(DataError, match="timm model"):
        backbone.describe(str(tmp_path / "timm"), cache)


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_size_sets_the_backbones_input(family, tmp_path, root, cache):
    save_model(tmp_path / "tiny", family)
    write_classes(root, COUNTS)
    small, large = (
        survey_folder(root, "online", cache, size=size, backbone=str(tmp_path / "tiny"))
        for size in (16, 48)
    )
    assert "at 16 pixels" in small.notes[0]
    assert small.fingerprint != large.fingerprint
    assert not np.allclose(*(load_without_ray(each, cache).inputs for each in (small, large)))


def test_the_fingerprint_follows_the_weights_and_not_their_folder(tmp_path, root, cache):
    write_classes(root, COUNTS)
    save_model(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    a, b = (survey_folder(root, "online", cache, backbone=str(tmp_path / name)) for name in "ab")
    assert a.fingerprint == b.fingerprint
    save_model(tmp_path / "a", seed=1)
    changed = survey_folder(root, "online", cache, backbone=str(tmp_path / "a"))
    assert changed.fingerprint != a.fingerprint
    with pytest.raises(DataError, match="has changed"):
        read_inputs([root / "a/0.png"], a.preprocessing)


def test_pickled_weights_and_custom_code_are_refused(tmp_path, cache):
    folder = tmp_path / "tiny"
    save_model(folder)
    write(folder / "custom.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    write(folder / "config.json", json.dumps({"model_type": "custom", "auto_map": classes}))
    with pytest.raises(DataError, match="without custom code"):
        backbone.describe(str(folder), cache)
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(DataError, match="safetensors"):
        backbone.describe(str(folder), cache)


@pytest.mark.ray
def test_ray_computes_the_same_features(embedded_ray, tmp_path, root, cache):
    save_model(tmp_path / "tiny")
    write_classes(root, COUNTS)
    surveyed = survey_folder(root, "online", cache, backbone=str(tmp_path / "tiny"))
    surveyed.shards.fill(cache, by_ray())
    assert np.array_equal(*(load(surveyed, each).inputs for each in (cache, tmp_path / "other")))


@pytest.mark.ray
def test_another_node_gets_the_drivers_weights(embedded_ray, tmp_path, root, cache, monkeypatch):
    save_model(tiny := tmp_path / "tiny")
    shards = survey_folder(write_classes(root, COUNTS), "online", cache, backbone=str(tiny)).shards
    expected, driver = decode(shards.jobs, shards.preprocessing).rows, transfer.this_node()
    monkeypatch.setattr(transfer, "this_node", lambda: "another")
    there = transfer.backbone_here(shards.preprocessing, driver)
    shutil.rmtree(tiny)
    assert there != shards.preprocessing
    assert np.array_equal(decode(shards.jobs, there).rows, expected)


def test_shards_are_computed_on_the_device_that_is_asked_for(tmp_path, root, cache):
    save_model(tmp_path / "tiny")
    surveyed = survey_folder(
        write_classes(root, COUNTS), "online", cache, backbone=str(tmp_path / "tiny")
    )
    with pytest.raises(NotImplementedError, match="meta tensor"):  # which has nothing to read back
        surveyed.shards.fill(cache, partial(in_this_process, device="meta"))

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sample_data import load_without_ray, noise, survey_folder, write, write_classes

from metatrail.datasets.catalog import load
from metatrail.datasets.sharding import backbone
from metatrail.datasets.sharding.decoding import read_inputs
from metatrail.datasets.specs import DataError

transformers = pytest.importorskip("transformers")
COUNTS = {"a": 4, "b": 4}


def save_model(folder, family="resnet", seed=0):
    """A tiny random classifier, and its own preprocessor."""
    torch.manual_seed(seed)
    if family == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.ViTConfig(image_size=32, patch_size=8, intermediate_size=16, **sizes)
        processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.base_model, processor


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_features_equal_the_models_own_on_the_original_image(family, tmp_path, root, cache):
    model, processor = save_model(tmp_path / "tiny", family)
    write_classes(root, COUNTS, lambda name: noise(name, (60, 45)))
    surveyed = survey_folder(root, "online", cache, size=None, backbone=str(tmp_path / "tiny"))
    assert surveyed.input_shape == (16,) and "pretrained tiny" in surveyed.notes[0]
    paths = [job.picture.path for job in surveyed.shard.jobs]
    frames = processor([Image.open(path) for path in paths], return_tensors="pt").pixel_values
    middles = torch.nn.Upsample(32, mode="bilinear")(frames[..., 4:28, 4:28]).flip(-1)
    with torch.no_grad():
        output = model(pixel_values=torch.cat([frames, middles]))
    vectors = output.pooler_output.flatten(1) if family == "resnet" else output[0][:, 0]
    both = torch.nn.functional.normalize(vectors).unflatten(0, (2, -1)).mean(0)
    expected = 4 * torch.nn.functional.normalize(both).numpy()
    features = load_without_ray(surveyed, cache).inputs
    assert features.dtype == np.float32
    np.testing.assert_allclose(features, expected, atol=2e-3)
    exported = json.loads(json.dumps(surveyed.preprocessing))
    np.testing.assert_allclose(read_inputs(paths[:1], exported), features[:1], atol=1e-5)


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
    expected = load_without_ray(surveyed, tmp_path / "other").inputs
    np.testing.assert_allclose(load(surveyed, cache).inputs, expected, atol=1e-5)

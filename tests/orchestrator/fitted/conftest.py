import numpy as np
import pytest
from PIL import Image
from tiny_backbones import save_model

from metatrail.orchestrator import api

LABELS = ["007", "<b>pear", "=1+1", "Ünï"]


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """`train` and `test` have 4 classes, each a tint under blotches. `test` has a fifth."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    tints = [(200, 60, 60), (60, 200, 60), (60, 60, 200), (200, 200, 60), (128, 128, 128)]
    for part, count in ("train", 4), ("test", 5):
        for label, tint in zip([*LABELS, "other"][:count], tints, strict=False):
            (root / part / label).mkdir(parents=True)
            for n in range(6):
                blotches = np.uint8(tint + random.integers(-40, 40, (9, 12, 3)))
                image = Image.fromarray(blotches).resize((40 + 7 * n, 50), Image.Resampling.BICUBIC)
                image.save(root / part / label / f"{n}.png")
    return root


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.fixture(scope="session")
def saved(tiny, photos, tmp_path_factory):
    api.fit(tiny, photos / "train").save(folder := tmp_path_factory.mktemp("classifier"))
    return folder


@pytest.fixture
def classifier(saved):
    return api.load_classifier(saved)

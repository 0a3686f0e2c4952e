from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.omniglot_runs import KEY, accuracy
from metatrail.orchestrator import api

MODEL = Path(__file__).parents[1] / "fixtures/format1_plus/hml_plus"


def test_a_run_is_scored_by_its_key(tmp_path):
    (run := tmp_path / "run01").mkdir()
    for n, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 4, 4), dtype="u1")):
        image = Image.fromarray(pixels).resize((32, 32))
        image.save(run / f"class{n}.png")
        image.save(run / f"item{3 - n}.png")

    def score(classes):
        lines = [f"run01/item{item}.png run01/class{n}.png" for item, n in enumerate(classes)]
        (run / KEY).write_text("\n".join(lines))
        return accuracy(api.load(MODEL), run / KEY)

    assert score([3, 2, 1, 0]) == 100
    assert score([3, 2, 0, 1]) == 50

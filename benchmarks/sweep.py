"""A whole process that searches 16 pairs of MAML's rates and then tests the best on a fresh seed.

Both sides run every trial to its end, on the same files and cores. We also write checkpoints, a
model and a report. Our warm-up is the first decoding of the images, which later sweeps skip.
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import METATRAIL, run
from benchmarks.timing import Row, Timing

SIDE, IMAGES = 28, 20
CLASSES = {"train": 30, "validation": 10, "test": 10}
NETWORK = {"width": 32, "depth": 3}
TRAINING = {"steps": 32, "meta_batch": 4, "validation_episodes": 4, "test_episodes": 40}
RATES = {"alpha": [0.003, 0.01, 0.03, 0.1], "beta": [0.0003, 0.001, 0.003, 0.01]}
QUERIES, TRIALS, LEARNED = 5, 16, 40.0  # chance is 20%


def sweep(device: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_images(root / "images")
        cold, warm = (ours(root, name, device) for name in ("cold", "warm"))
        peers = {"Ray Tune, reuse_actors": Timing(peer(root))} if device == "cpu" else {}
    return [Row("sweep", Timing(warm, max(cold - warm, 0)), peers)]


def write_images(root: Path) -> None:
    random = np.random.default_rng(0)
    for kind, (split, count) in enumerate(CLASSES.items()):
        for label in range(count):
            pattern = random.random((SIDE // 4, SIDE // 4, 3)).repeat(4, 0).repeat(4, 1)
            (folder := root / split / f"pattern{kind}-{label}").mkdir(parents=True)
            for n in range(IMAGES):
                noisy = (pattern + random.normal(0, 0.3, pattern.shape)).clip(0, 1)
                Image.fromarray((noisy * 255).astype(np.uint8)).save(folder / f"{n}.png")


def ours(root: Path, name: str, device: str) -> float:
    settings = {
        "experiment": "folder_few_shot",
        "learners": ["maml"],
        "images": str(root / "images"),
        "cache": str(root / "cache"),
        "gpus_per_trial": 0 if device == "cpu" else None,
        "seeds": 1,
        "data": {"size": SIDE, "ways": 5, "queries": QUERIES, "test_ways": [5]},
        "network": NETWORK,
        "training": TRAINING | {"schedule": "constant", "variant_episodes": 0},
        "learner.maml": {"head": "trained", "test_grid": []},
        "learner.maml.space": {rate: {"values": values} for rate, values in RATES.items()},
        "search.rungs": [],
    }
    file, out = root / "settings.yaml", root / name
    file.write_text(json.dumps(settings))
    cost = run(METATRAIL, "run", f"config={file}", "search=grid", f"out={out}")
    trials = [json.loads(path.read_bytes()) for path in out.glob("trials/*/trial.json")]
    assert [trial["status"] for trial in trials] == ["done"] * (TRIALS + 1)
    (row,) = csv.DictReader((out / "summary.csv").read_text().splitlines())
    assert float(row["mean"]) > LEARNED
    return cost.seconds


def peer(root: Path) -> float:
    (out := root / "peer").mkdir()
    settings = {**NETWORK, **TRAINING, **RATES, "queries": QUERIES}
    settings |= {"images": str(root / "images"), "out": str(out)}
    # With this file in HOME and these variables, stock Ray and MLflow keep to this machine.
    (out / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as short:
        cost = run(
            sys.executable,
            Path(__file__).with_name("sweep_peer.py"),
            json.dumps(settings),
            cwd=out,
            HOME=str(out),
            PYTHONPATH=str(Path(__file__).parents[1]),
            RAY_TMPDIR=short,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            MLFLOW_DISABLE_TELEMETRY="true",
            MLFLOW_MODEL_CATALOG_URI="",
        )
    result = json.loads((out / "result.json").read_text())
    assert result["trials"] == TRIALS and result["accuracy"] > LEARNED, result
    return cost.seconds

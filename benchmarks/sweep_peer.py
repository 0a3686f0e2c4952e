"""A search as Ray Tune's users write it: a function, a plain-loop MAML, and MLflow's callback.

python benchmarks/sweep_peer.py SETTINGS_JSON, with the repository on PYTHONPATH
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from torch import Tensor

from benchmarks import plain
from benchmarks.episodic_peers import Data, by_loop, maml

Classes = NDArray[np.uint8]  # [class, image, height, width, channel]
WAYS, POINTS = 5, 8


def read(folder: Path) -> Classes:
    classes = [sorted(each.iterdir()) for each in sorted(folder.iterdir())]
    return np.array([[np.asarray(Image.open(path)) for path in paths] for paths in classes])


def episodes(classes: Classes, count: int, queries: int, random: np.random.Generator) -> Data:
    def one() -> NDArray[np.uint8]:
        chosen = random.choice(len(classes), WAYS, replace=False)
        return np.stack([random.permutation(classes[n])[: 1 + queries] for n in chosen])

    images = plain.planes(torch.from_numpy(np.stack([one() for _ in range(count)])) / 255)
    labels = torch.arange(WAYS).expand(count, -1)
    query = images[:, :, 1:].flatten(1, 2)
    return images[:, :, 0], labels, query, labels.repeat_interleave(queries, 1)


def new_weights(width: int, depth: int, side: int) -> plain.Parameters:
    weights: plain.Parameters = {}
    for layer in range(depth):
        weights[f"{layer}.weight"] = torch.nn.Conv2d(width if layer else 3, width, 3).weight
        weights |= {f"{layer}.scale": torch.ones(width), f"{layer}.shift": torch.zeros(width)}
    head = torch.nn.Linear(width * (side >> depth) ** 2, WAYS)
    return plain.parameters(weights | {"head.weight": head.weight, "head.bias": head.bias})


def accuracy(weights: plain.Parameters, rate: float, depth: int, data: Data) -> float:
    right: list[Tensor] = []
    for support, labels, maps, answers in zip(*data, strict=True):
        slopes = torch.autograd.grad(plain.loss(weights, support, labels), list(weights.values()))
        with torch.no_grad():
            fast = {n: x - rate * g for (n, x), g in zip(weights.items(), slopes, strict=True)}
            for layer in range(depth):
                maps = plain.block(fast, layer, maps)
            right.append(plain.head(fast, maps).argmax(-1) == answers)
    return 100 * torch.cat(right).float().mean().item()


def train(
    rates: dict[str, float], splits: dict[str, Classes], settings: dict[str, Any], final: bool
) -> Iterator[float]:
    """The validation curve and, for a final run, the test accuracy."""
    torch.set_num_threads(1)
    torch.manual_seed(final)
    random, rate = np.random.default_rng(int(final)), rates["alpha"] * WAYS
    weights = new_weights(settings["width"], settings["depth"], splits["train"].shape[2])
    adam = torch.optim.Adam(weights.values(), rates["beta"])
    method = maml(rate, 1, True, plain.conv)

    def score(split: str) -> float:
        count, fixed = settings[f"{split}_episodes"], np.random.default_rng(0)
        drawn = episodes(splits[split], count, settings["queries"], fixed)
        return accuracy(weights, rate, settings["depth"], drawn)

    for step in range(1, settings["steps"] + 1):
        adam.zero_grad()
        batch = episodes(splits["train"], settings["meta_batch"], settings["queries"], random)
        by_loop(method, weights, batch)
        adam.step()
        if step % (settings["steps"] // POINTS) == 0:
            yield score("validation")
    if final:
        yield score("test")


def main(settings: dict[str, Any]) -> None:
    images, out = Path(settings["images"]), Path(settings["out"])
    splits = {split: read(images / split) for split in ("train", "validation", "test")}

    def trial(config: dict[str, float], splits: dict[str, Classes]) -> None:
        for score in train(config, splits, settings, final=False):
            tune.report({"accuracy": score})

    results = tune.Tuner(
        tune.with_parameters(trial, splits=splits),
        param_space={rate: tune.grid_search(settings[rate]) for rate in ("alpha", "beta")},
        tune_config=tune.TuneConfig(metric="accuracy", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=str(out),
            callbacks=[MLflowLoggerCallback(f"sqlite:///{out}/mlflow.db", experiment_name="peer")],
        ),
    ).fit()
    *_, tested = train(results.get_best_result().config, splits, settings, final=True)
    done = {"trials": results.num_terminated, "accuracy": tested}
    (out / "result.json").write_text(json.dumps(done))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

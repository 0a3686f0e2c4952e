"""Scores of a predictor on held-out examples. The labels stay here: a learner never gets them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from metatrail.algorithms.core import Batch, Episodes, Key, Predictor, State, Task, seeded
from metatrail.algorithms.engine.replay.turns import turns
from metatrail.algorithms.gpu import with_room
from metatrail.datasets.sampling.episodes import Sampler
from metatrail.datasets.specs import Shape, Split

CPU_VALUES, GPU_VALUES = 250_000, 4_000_000  # input values in one call of a learner

DIVERGED_ABOVE = 1e12  # batch norm can keep a wrecked network finite, so size counts too

Measurements = dict[str, list[float]]
"""By metric, one value for each episode."""


def attempted[Result](work: Callable[[], Result], key: Key) -> Result:
    """A learner's work, with randomness that follows the key, and again if memory runs out."""
    return with_room(seeded(key)(work))


def count_at_once(device: torch.device, values_each: int) -> int:
    return max((CPU_VALUES if device.type == "cpu" else GPU_VALUES) // values_each, 1)


def has_diverged(tensors: Sequence[Tensor]) -> bool:
    sizes = [tensor.abs().max().float() for tensor in tensors if tensor.numel()]
    return bool(sizes) and not torch.stack(sizes).max() < DIVERGED_ABOVE  # NaN compares false


def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Percent for each task. An output that is not finite counts as wrong."""
    right = (outputs.argmax(-1) == targets.argmax(-1)) & outputs.isfinite().all(-1)
    return right.double().mean(-1) * 100


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).double().square().mean((1, 2))


def task_marks(predict: Predictor, held_out: Task, whole: bool = False) -> Tensor:
    """1 or 0 for each image, or NaN if the outputs have diverged. `whole` keeps one batch."""
    at_once = count_at_once(held_out.pool.device, held_out.pool[0].numel())
    parts = np.array_split(np.arange(len(held_out)), 1 if whole else -(-len(held_out) // at_once))
    outputs, targets = [], []
    for part in parts:
        batch = held_out.take(part)
        outputs.append(predict(batch.inputs))
        targets.append(batch.targets)
    joined = torch.cat(outputs, 1)
    right = joined.argmax(-1) == torch.cat(targets, 1).argmax(-1)
    return right[0].double() * (math.nan if has_diverged([joined]) else 1)


def least_squares(support: Batch, inputs: Tensor) -> Tensor:
    """The minimum-norm linear fit: the best that can be expected on the linear regression tasks."""
    known, unknown = (functional.pad(x, (0, 1), value=1.0) for x in (support.inputs, inputs))
    fit: Tensor = torch.linalg.pinv(known) @ support.targets
    return unknown @ fit


def measure(
    learner: Any, state: State, episodes: Episodes, key: Key, regression: bool, thorough: bool
) -> dict[str, Tensor]:
    support, query, _ = episodes
    predict = learner.adapt(state, support, key)
    if not regression:
        return {"accuracy": accuracy(predict(query.inputs), query.targets)}
    found = {"mse": squared_error(predict(query.inputs), query.targets)}
    if thorough:
        found["support_mse"] = squared_error(predict(support.inputs), support.targets)
        found["least_squares_mse"] = squared_error(
            least_squares(support, query.inputs), query.targets
        )
    if thorough and hasattr(learner, "test_steps"):  # HML's e_k / e_0, in percent
        before = replace(learner, test_steps=0).adapt(state, support, key)
        for name, error, batch in [("query", "mse", query), ("support", "support_mse", support)]:
            start = squared_error(before(batch.inputs), batch.targets)
            found[f"{name}_error_ratio"] = 100 * found[error] / start
    return found


def score_episodes(
    learner: Any,
    state: State,
    sampler: Sampler,
    split: Split,
    shape: Shape,
    count: int,
    key: Key,
    regression: bool,
) -> Measurements:
    """The first `count` episodes under `key`, which are the same for every learner."""
    key = key / split / str(shape)
    first = sampler.held_out(split, key, shape, range(1))
    values = first.support.inputs.numel() + first.query.inputs.numel()
    at_once = count_at_once(first.query.inputs.device, values)
    found: Measurements = defaultdict(list)
    for start in range(0, count, at_once):
        episodes = sampler.held_out(split, key, shape, range(start, min(start + at_once, count)))
        work = partial(measure, learner, state, episodes, key / start, regression, split == "test")
        with turns.turn():
            measured = attempted(work, key / start)
        for metric, per_episode in measured.items():
            found[metric] += per_episode.tolist()
    return found


def score_of(found: Measurements) -> float:
    """One number, of which more is better."""
    return float(np.mean(found["accuracy"]) if "accuracy" in found else -np.mean(found["mse"]))

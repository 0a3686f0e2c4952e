"""Picking, joining and stacking weights by name."""

from collections.abc import Sequence

import torch

from metatrail.algorithms.core import Weights


def select(weights: Weights, *prefixes: str) -> Weights:
    return {name: value for name, value in weights.items() if name.startswith(prefixes)}


def under(weights: Weights, prefix: str) -> Weights:
    """Those with the prefix, by the rest of their names."""
    return {name.removeprefix(prefix): value for name, value in select(weights, prefix).items()}


def without(weights: Weights, *prefixes: str) -> Weights:
    return {name: value for name, value in weights.items() if not name.startswith(prefixes)}


def side_by_side(blocks: Sequence[Weights]) -> Weights:
    """Parallel blocks of one layer as one wide block, whose outputs the network then mixes."""
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def separate(wide: Weights, count: int) -> list[Weights]:
    """The inverse of `side_by_side`."""
    return [{name: value.chunk(count)[n] for name, value in wide.items()} for n in range(count)]


def per_task(weights: Weights, tasks: int) -> Weights:
    """The same weights for every task, as views."""
    return {name: value.expand(tasks, *value.shape) for name, value in weights.items()}


def stack(weights: Sequence[Weights]) -> Weights:
    """Each task's own weights along a new task axis."""
    return {name: torch.stack([own[name] for own in weights]) for name in weights[0]}

"""Cutting work along the task axis, into pieces that fit the cache or the card."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from metatrail.algorithms.core import Weights

CPU_POSITIONS = 2**16  # pixels, or vectors, in one piece
GPU_POSITIONS = 2**22
KERNELS_PER_POSITION = 64  # the weights that a piece's tasks may have, for each position
FEWEST_POSITIONS = 2**14  # fewer would not save a card that has run out of memory


@dataclass
class Room:
    """The positions in one piece on a GPU: fewer, once it has run out of memory."""

    positions: int = GPU_POSITIONS

    def shrink(self) -> bool:
        """False if it is as small as it gets."""
        before, self.positions = self.positions, max(self.positions // 2, FEWEST_POSITIONS)
        return self.positions < before

    def parts(self, images: Tensor) -> int:
        """Into how many to cut each task. That changes its result, so it is a last resort."""
        if self.positions == GPU_POSITIONS or images.dim() < 5:
            return 1
        return min(math.ceil(images.shape[1:-1].numel() / self.positions), images.shape[1])


room = Room()


def piece_size(count: int, *inputs: Tensor, weights: Weights | None = None) -> int:
    """How many of `count` equal parts of some network inputs to take at once.

    This depends on shapes alone, so the rounding of a sum over pieces does too. The `weights` have
    a task axis. Each task transforms its own kernels, so millions of those call for smaller
    pieces. A piece goes once through a matrix that its tasks share, which calls for larger ones.
    """
    values = (weights or {}).values()
    kernels = sum(x.shape[1:].numel() for x in values if x.dim() == 5)
    shared = sum(x.shape[1:].numel() for x in values if x.dim() < 5 and x.stride(0) == 0)
    positions = sum(part.shape[:-1].numel() for part in inputs)
    limit = CPU_POSITIONS if all(part.is_cpu for part in inputs) else room.positions
    fitting = count * max(limit, shared // 32) // max(1, positions)
    fitting = max(1, min(fitting, limit * KERNELS_PER_POSITION // max(1, kernels)))
    return math.ceil(count / math.ceil(count / fitting))  # as even as their number allows


def pieces[Tree](tree: Tree, tasks: int, size: int) -> list[Tree]:
    """The tree for each run of `size` tasks. Tensors without axes, such as rates, stay whole."""
    if size >= tasks:
        return [tree]

    def cut(start: int) -> Any:
        return tree_map_only(Tensor, lambda x: x[start : start + size] if x.dim() else x, tree)

    return [cut(start) for start in range(0, tasks, size)]


def joined[Tree](trees: list[Tree]) -> Tree:
    """The inverse of `pieces`."""
    whole: Tree = trees[0] if len(trees) == 1 else tree_map(lambda *x: torch.cat(x), *trees)
    return whole

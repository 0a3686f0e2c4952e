"""A small matrix, applied along both axes of every tile: by compiled kernels, or by products.

Maps `[tasks, height, width, n, channels]` become `[tasks * points * points, tiles * n, channels]`.
"""

from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metatrail.algorithms.engine.compiled import tiles
from metatrail.algorithms.engine.compiled.calls import Shape
from metatrail.algorithms.engine.compiled.tiles import Tiling
from metatrail.algorithms.engine.multilinear import Linear


def compiled(tiling: Tiling, shape: Shape) -> Linear:
    tasks, height, width, n, channels = shape
    points, (down, across) = len(tiling.matrix), map(tiling.tiles_along, (height, width))
    rows, tiled = (*shape[:3], n * channels), (tasks, points, points, down, across, n * channels)
    there, back = tiles.calls(tiling, rows, tiled)
    return Linear(
        lambda maps: there(maps.reshape(rows))[0].view(tasks * points**2, -1, channels),
        lambda values: _owning(back(values.reshape(tiled))[0], shape),
    )


def dense(tiling: Tiling, shape: Shape, dtype: torch.dtype, device: torch.device) -> Linear:
    """One axis at a time, by a matrix that is mostly zeros. On a GPU that costs little."""
    tasks, height, width, _, channels = shape
    points, down = len(tiling.matrix), tiling.tiles_along(height)
    if down == tiling.tiles_along(width) == 1:
        return _one_tile(tiling, shape, dtype, device)
    tall = _matrix(tiling, (height,), dtype, device).expand(tasks, -1, -1)
    wide = _matrix(tiling, (width,), dtype, device).expand(tasks * points * down, -1, -1)

    def to_tiles(maps: Tensor) -> Tensor:
        half = tall.bmm(maps.reshape(tasks, height, -1))
        by_line = wide.bmm(half.view(len(wide), width, -1)).view(tasks * points, down, points, -1)
        return by_line.transpose(1, 2).reshape(tasks * points**2, -1, channels)

    def to_maps(values: Tensor) -> Tensor:
        by_line = values.reshape(tasks * points, points, down, -1).transpose(1, 2)
        half = wide.mT.bmm(by_line.reshape(*wide.shape[:2], -1))
        return _owning(tall.mT.bmm(half.view(tasks, points * down, -1)), shape)

    return Linear(to_tiles, to_maps)


def _one_tile(tiling: Tiling, shape: Shape, dtype: torch.dtype, device: torch.device) -> Linear:
    """Both axes in one product."""
    tasks, height, width, n, channels = shape
    both = _matrix(tiling, (height, width), dtype, device).expand(tasks, -1, -1)
    return Linear(
        lambda maps: both.bmm(maps.reshape(tasks, height * width, -1)).view(-1, n, channels),
        lambda values: _owning(both.mT.bmm(values.reshape(*both.shape[:2], -1)), shape),
    )


@cache  # for good, since a CUDA graph reads these tensors without keeping them alive
def _matrix(tiling: Tiling, sides: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    whole = reduce(np.kron, (_at_every_tile(tiling, side) for side in sides))
    return torch.tensor(whole, dtype=dtype, device=device)


def _at_every_tile(tiling: Tiling, side: int) -> NDArray[Any]:
    """`[points * tiles, side]`."""
    matrix, stride, padding = tiling
    span, count = len(matrix[0]), tiling.tiles_along(side)
    whole = np.zeros((len(matrix), count, count * stride + span))
    for place in range(count):
        whole[:, place, place * stride : place * stride + span] = matrix
    return whole[..., padding : padding + side].reshape(-1, side)


def _owning(values: Tensor, shape: Shape) -> Tensor:
    """Not a view to autograd, so that it may be changed in place."""
    maps: Tensor = torch.ops.aten._unsafe_view(values, shape)
    return maps

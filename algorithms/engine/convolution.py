"""3x3 convolutions with padding and 1x1 ones, each task by its own kernels.

Maps are `[tasks, height, width, n, channels]`. One position of all of a task's images is then one
long row, so that mixing positions and pooling are vector operations whatever the map's size.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metatrail.algorithms.engine.compiled.calls import Shape, can_compile
from metatrail.algorithms.engine.compiled.tiles import Tiling
from metatrail.algorithms.engine.multilinear import Bilinear, Linear, product
from metatrail.algorithms.engine.tile_transforms import compiled, dense

POINTS = (0, 1, -1, 0.5, -0.5, 2)  # in pairs for sparse transforms, near 1 for small errors
TILES = (2, 3, 4, 5)  # sides; a tile of 5 has a relative error of 2e-6 in float32


class Convolution(NamedTuple):
    """A bilinear core between linear changes of form, for one shape of maps."""

    encode_maps: Linear
    encode_weight: Linear  # from `[tasks, out, in, 3, 3]`
    core: Bilinear
    decode: Linear

    def __call__(self, maps: Tensor, weight: Tensor) -> Tensor:
        return self.decode(self.core(self.encode_maps(maps), self.encode_weight(weight)))


def convolution_for(maps: Tensor, weight: Tensor) -> Convolution:
    if weight.shape[-1] == 1:
        return pointwise(maps.shape)
    if torch.compiler.is_exporting():
        return exported  # type: ignore[return-value]  # an exported graph only calls it
    return winograd(maps.shape, weight.shape[1], maps.dtype, maps.device, can_compile(maps))


def exported(maps: Tensor, weight: Tensor) -> Tensor:
    """Of one task, as the operator that ONNX has."""
    planes = torch.conv2d(maps[0].permute(2, 3, 0, 1), weight[0], padding=1)
    return planes.permute(2, 3, 0, 1).contiguous()[None]


def by_offset(weight: Tensor) -> Tensor:
    """Kernels as `[tasks, 3, 3, out, in]`, the order in which their transform reads them."""
    return weight.movedim((-2, -1), (-4, -3))


def as_weight(offsets: Tensor) -> Tensor:
    return offsets.movedim((-4, -3), (-2, -1))


def laid_out(weight: Tensor) -> Tensor:
    """Kernels in memory that `by_offset` need not copy; any other weight as it is."""
    return weight if weight.dim() < 4 else as_weight(by_offset(weight).contiguous())


def pointwise(shape: Shape) -> Convolution:
    rows = Linear(lambda x: x.flatten(1, 3), lambda x: x.unflatten(1, shape[1:4]))
    matrix = Linear(lambda w: w.flatten(2), lambda w: w[..., None, None])
    return Convolution(rows, matrix, product, Linear(*rows[::-1]))


@lru_cache(maxsize=256)
def winograd(
    shape: Shape, filters: int, dtype: torch.dtype, device: torch.device, is_compiled: bool
) -> Convolution:
    """Lavin and Gray (2016), arXiv:1509.09308: up to 4.6 times fewer multiplications.

    Along one axis, a tile's outputs are `A' (G w * B x)`, where A and G evaluate polynomials at a
    few points and B' interpolates. Over channels, `*` becomes one matrix product for each point.
    """
    tasks, height, width, n, channels = shape

    def cost(tile: int) -> int:  # transforming a kernel costs about as much as using it 10 times
        return (tile + 2) ** 2 * (n * math.ceil(height / tile) * math.ceil(width / tile) + 10)

    tile = min(TILES, key=cost)

    def evaluation(terms: int) -> NDArray[Any]:  # the last point is infinity
        finite = np.vander(POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    def transform(matrix: NDArray[Any], stride: int, padding: int, of: Shape) -> Linear:
        tiling = Tiling(tuple(map(tuple, matrix.tolist())), stride, padding)
        return compiled(tiling, of) if is_compiled else dense(tiling, of, dtype, device)

    encode = transform(np.linalg.inv(evaluation(tile + 2)).T, tile, 1, shape)
    spread = transform(evaluation(3), 3, 0, (tasks, 3, 3, filters, channels))
    decode = transform(evaluation(tile), tile, 0, (*shape[:-1], filters))
    of_weight = Linear(
        lambda weight: spread.forward(by_offset(weight)),
        lambda kernels: as_weight(spread.transpose(kernels)),
    )
    return Convolution(encode, of_weight, product, Linear(*decode[::-1]))

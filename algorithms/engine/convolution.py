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
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight

from metatrail.algorithms.engine.multilinear import Bilinear, Linear, product

Array = NDArray[np.floating[Any]]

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
    if maps.is_cpu:
        return winograd(maps.shape, weight.shape[1], maps.dtype)
    return grouped(maps.shape, weight.shape[1])


def by_offset(weight: Tensor) -> Tensor:
    """Kernels as `[tasks, 3, 3, in, out]`, the order in which matrix products read them."""
    return weight.permute(0, 3, 4, 2, 1)


def laid_out(weight: Tensor) -> Tensor:
    """Kernels in memory that `by_offset` need not copy; any other weight as it is."""
    if weight.dim() < 4 or not weight.is_cpu:
        return weight
    return weight.movedim((-4, -3), (-1, -2)).contiguous().movedim((-1, -2), (-4, -3))


def pointwise(shape: tuple[int, ...]) -> Convolution:
    rows = Linear(lambda x: x.flatten(1, 3), lambda x: x.unflatten(1, shape[1:4]))
    matrix = Linear(lambda w: w.flatten(2).mT.contiguous(), lambda w: w.mT[..., None, None])
    return Convolution(rows, matrix, product, Linear(*rows[::-1]))


def grouped(shape: tuple[int, ...], filters: int) -> Convolution:
    """The device's own convolution, with tasks as groups."""
    tasks, height, width, n, channels = shape
    images, kernels = (n, tasks * channels, height, width), (tasks * filters, channels, 3, 3)

    def to_images(maps: Tensor) -> Tensor:
        return maps.permute(3, 0, 4, 1, 2).flatten(1, 2).contiguous()

    def to_maps(images: Tensor) -> Tensor:
        return torch.unflatten(images, 1, (tasks, -1)).permute(1, 3, 4, 0, 2).contiguous()

    return Convolution(
        Linear(to_images, to_maps),
        Linear(lambda w: w.flatten(0, 1).contiguous(), lambda w: w.unflatten(0, (tasks, -1))),
        Bilinear(
            lambda w, y: conv2d_input(images, w, y, padding=1, groups=tasks),
            lambda x, y: conv2d_weight(x, kernels, y, padding=1, groups=tasks),
            lambda x, w: functional.conv2d(x, w, padding=1, groups=tasks),
        ),
        Linear(to_maps, to_images),
    )


@lru_cache(maxsize=256)
def winograd(shape: tuple[int, ...], filters: int, dtype: torch.dtype) -> Convolution:
    """Lavin and Gray (2016), arXiv:1509.09308: up to 4.6 times fewer multiplications.

    Along one axis, a tile's outputs are `A' (G w * B x)`, where A and G evaluate polynomials at a
    few points and B' interpolates. Over channels, `*` becomes one matrix product for each point.
    """
    tasks, height, width, n, channels = shape

    def cost(tile: int) -> int:  # transforming a kernel costs about as much as using it 10 times
        return (tile + 2) ** 2 * (n * math.ceil(height / tile) * math.ceil(width / tile) + 10)

    tile = min(TILES, key=cost)

    def evaluation(terms: int) -> Array:  # the last point is infinity
        finite = np.vander(POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    spread = torch.tensor(np.kron(evaluation(3), evaluation(3)), dtype=dtype).expand(tasks, -1, -1)
    gather = spread.mT

    def to_points(weight: Tensor) -> Tensor:
        return spread.bmm(by_offset(weight).reshape(tasks, 9, -1)).view(-1, channels, filters)

    def to_weight(kernels: Tensor) -> Tensor:
        offsets = gather.bmm(kernels.reshape(tasks, -1, channels * filters))
        return offsets.view(tasks, 3, 3, channels, filters).permute(0, 4, 3, 1, 2)

    interpolation = np.linalg.inv(evaluation(tile + 2)).T
    encode = _tile_transform(interpolation, 1, shape, dtype)
    decode = _tile_transform(evaluation(tile), 0, (*shape[:-1], filters), dtype)
    return Convolution(encode, Linear(to_points, to_weight), product, Linear(*decode[::-1]))


class _Sparse(NamedTuple):
    """A matrix in compressed rows."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    def times(self, rows: Tensor) -> Tensor:
        # An embedding bag is PyTorch's fastest product of a sparse and a dense matrix.
        return torch._embedding_bag_forward_only(
            rows, self.columns, self.starts, False, 0, False, self.values, True
        )[0]


def _tile_transform(
    of_tile: Array, padding: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Linear:
    """Maps to `[tasks * points * points, tiles * n, channels]`, one axis at a time."""
    tasks, height, width, n, channels = shape
    down, across = (_tiled(of_tile, side, padding) for side in (height, width))
    points, rows, columns = len(of_tile), down.shape[1], across.shape[1]
    start = _numbered(tasks, height, width)
    half = _numbered(tasks, points, rows, width)
    end = _numbered(tasks, points, points, rows, columns)
    first, first_back = _along(down, start.swapaxes(1, 2), half.transpose(0, 3, 1, 2), dtype)
    second, second_back = _along(across, half, end.swapaxes(2, 3), dtype)
    row, tiles = n * channels, (tasks * points**2, -1, channels)

    def to_maps(values: Tensor) -> Tensor:
        rows = first_back.times(second_back.times(values.reshape(-1, row)))
        maps: Tensor = torch.ops.aten._unsafe_view(rows, shape)  # a view may not change in place
        return maps

    return Linear(
        lambda maps: second.times(first.times(maps.reshape(-1, row))).view(tiles), to_maps
    )


def _tiled(of_tile: Array, side: int, padding: int) -> Array:
    """One tile's transform at every tile of an axis, `[points, tiles, side]`."""
    points, span = of_tile.shape
    tile = points - 2
    tiles = math.ceil(side / tile)
    whole = np.zeros((points, tiles, tiles * tile + 2))
    for place in range(tiles):
        whole[:, place, place * tile : place * tile + span] = of_tile
    return whole[..., padding : padding + side]


def _numbered(*shape: int) -> NDArray[np.intp]:
    return np.arange(math.prod(shape)).reshape(shape)


def _along(
    matrix: Array, sources: NDArray[np.intp], targets: NDArray[np.intp], dtype: torch.dtype
) -> tuple[_Sparse, _Sparse]:
    """`matrix` from rows `sources[..., side]` to `targets[..., points, tiles]`; its transpose."""
    point, tile, place = np.nonzero(abs(matrix) > 1e-9)
    into, out_of = targets[..., point, tile], sources[..., place]
    values = np.broadcast_to(matrix[point, tile, place], into.shape).ravel()

    def compressed(rows: NDArray[np.intp], columns: NDArray[np.intp], count: int) -> _Sparse:
        order = rows.argsort(kind="stable")
        starts = rows[order].searchsorted(np.arange(count + 1))
        indices = (torch.tensor(part, dtype=torch.int32) for part in (columns[order], starts))
        return _Sparse(next(indices), next(indices), torch.tensor(values[order], dtype=dtype))

    into, out_of = into.ravel(), out_of.ravel()
    return compressed(into, out_of, targets.size), compressed(out_of, into, sources.size)

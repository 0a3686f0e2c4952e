"""3x3 convolutions with padding, each task by its own kernels.

Maps are `[tasks, height, width, n, channels]`. One position of all of a task's images is then one
long row, so that mixing positions and pooling are vector operations whatever the map's size.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from metatrail.algorithms.multilinear import Form, bilinear_map, linear_map, product

Array = NDArray[np.float64]

POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # in pairs for sparse transforms, near 1 for small errors


def convolve(maps: Tensor, weight: Tensor) -> Tensor:
    """`weight` is `[tasks, out, in, 3, 3]`."""
    return (winograd if maps.is_cpu else grouped)(maps, weight)


def by_offset(weight: Tensor) -> Tensor:
    """Kernels as `[tasks, 3, 3, in, out]`, the order in which matrix products read them."""
    return weight.permute(0, 3, 4, 2, 1)


def laid_out(weight: Tensor) -> Tensor:
    """A new view of any weight; of kernels, in memory that `by_offset` need not copy."""
    if weight.dim() == 5 and weight.is_cpu:
        return by_offset(weight).contiguous().permute(0, 4, 3, 1, 2)
    return weight.view_as(weight)


def grouped(maps: Tensor, weight: Tensor) -> Tensor:
    """The device's own convolution, with tasks as groups."""
    tasks = len(maps)
    images = maps.permute(3, 0, 4, 1, 2).flatten(1, 2).contiguous()
    kernels = weight.flatten(0, 1).contiguous()
    image_shape, kernel_shape, gradient = images.shape, kernels.shape, torch.nn.grad
    form: Form = (
        lambda w, y: gradient.conv2d_input(image_shape, w, y, padding=1, groups=tasks),
        lambda x, y: gradient.conv2d_weight(x, kernel_shape, y, padding=1, groups=tasks),
        lambda x, w: functional.conv2d(x, w, padding=1, groups=tasks),
    )
    outputs = bilinear_map(images, kernels, form)
    return outputs.unflatten(1, (tasks, -1)).permute(1, 3, 4, 0, 2).contiguous()


def winograd(maps: Tensor, weight: Tensor) -> Tensor:
    """Lavin and Gray (2016), arXiv:1509.09308: up to four times fewer multiplications.

    Tiles of the maps and the kernels go to the values of polynomials at a few points, where the
    convolution is one matrix product for each point. Gradients reuse the transformed tiles.
    """
    tasks, height, width, n, channels = maps.shape
    filters = weight.shape[1]
    tile = _best_tile(height, width, n)
    inputs, kernel_transform, outputs = _plan(tasks, height, width, n, tile, maps.dtype)
    kernels = product(kernel_transform, by_offset(weight).reshape(tasks, 9, -1))
    tiles = linear_map(maps, inputs.to_points, inputs.to_positions)
    results = product(tiles, kernels.view(-1, channels, filters))
    return linear_map(results, outputs.to_positions, outputs.to_points)


class _Sparse(NamedTuple):
    """A matrix in compressed rows."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    def times(self, rows: Tensor) -> Tensor:
        # An embedding bag is PyTorch's fastest product of a sparse and a dense matrix.
        return torch.embedding_bag(
            rows, self.columns, self.starts, False, 0, False, self.values, True
        )[0]


class _Transform(NamedTuple):
    """Maps to `[tasks * points, tiles * n, channels]`, one axis at a time, and the transpose."""

    there: tuple[_Sparse, ...]
    back: tuple[_Sparse, ...]
    positions: tuple[int, ...]  # the shapes without their channels
    points: tuple[int, ...]

    def to_points(self, maps: Tensor) -> Tensor:
        return self._through(self.there, maps, self.points)

    def to_positions(self, tiles: Tensor) -> Tensor:
        return self._through(self.back, tiles, self.positions)

    def _through(
        self, steps: tuple[_Sparse, ...], values: Tensor, shape: tuple[int, ...]
    ) -> Tensor:
        rows = values.detach().reshape(-1, self.positions[-1] * values.shape[-1])
        return steps[1].times(steps[0].times(rows)).view(*shape, -1)


@lru_cache(maxsize=256)
def _best_tile(height: int, width: int, n: int) -> int:
    """Larger tiles share more, but overhang more and need more transformed kernels."""

    def cost(tile: int) -> int:  # transforming a kernel costs about as much as using it 10 times
        return (tile + 2) ** 2 * (n * math.ceil(height / tile) * math.ceil(width / tile) + 10)

    return min((2, 3, 4), key=cost)


@lru_cache(maxsize=128)
def _plan(
    tasks: int, height: int, width: int, n: int, tile: int, dtype: torch.dtype
) -> tuple[_Transform, Tensor, _Transform]:
    """Toom-Cook along one axis is `y = A' (G w * B' x)`: A and G evaluate, B interpolates."""

    def evaluation(terms: int) -> Array:  # the last point is infinity
        finite = np.vander(POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    def transform(of_tile: Array, padding: int) -> _Transform:
        down, across = (_tiled(of_tile, tile, side, padding) for side in (height, width))
        points, rows, columns = tile + 2, down.shape[1], across.shape[1]
        start = _numbered(tasks, height, width)
        half = _numbered(tasks, points, rows, width)
        end = _numbered(tasks, points, points, rows, columns)
        first = _along(down, start.swapaxes(1, 2), half.transpose(0, 3, 1, 2), dtype)
        second = _along(across, half, end.swapaxes(2, 3), dtype)
        shapes = (tasks, height, width, n), (tasks * points**2, rows * columns * n)
        return _Transform((first[0], second[0]), (second[1], first[1]), *shapes)

    interpolation = np.linalg.inv(evaluation(tile + 2)).T
    kernels = torch.tensor(np.kron(evaluation(3), evaluation(3)), dtype=dtype)
    return (
        transform(interpolation, 1),
        kernels.expand(tasks, -1, -1),
        transform(evaluation(tile), 0),
    )


def _tiled(of_tile: Array, tile: int, side: int, padding: int) -> Array:
    """One tile's transform at every tile of an axis, `[points, tiles, side]`."""
    points, span = of_tile.shape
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

"""3x3 convolutions with padding and 1x1 ones, each task by its own kernels.

Maps are `[tasks, height, width, n, channels]`. One position of all of a task's images is then one
long row, so that mixing positions and pooling are vector operations whatever the map's size.
"""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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
    if torch.compiler.is_exporting():
        return exported  # type: ignore[return-value]  # an exported graph only calls it
    return winograd(maps.shape, weight.shape[1], maps.dtype, maps.device)


def exported(maps: Tensor, weight: Tensor) -> Tensor:
    """Of one task, as the operator that ONNX has."""
    planes = torch.conv2d(maps[0].permute(2, 3, 0, 1), weight[0], padding=1)
    return planes.permute(2, 3, 0, 1).contiguous()[None]


def by_offset(weight: Tensor) -> Tensor:
    """Kernels as `[tasks, 3, 3, in, out]`, the order in which matrix products read them."""
    return weight.permute(0, 3, 4, 2, 1)


def laid_out(weight: Tensor) -> Tensor:
    """Kernels in memory that `by_offset` need not copy; any other weight as it is."""
    if weight.dim() < 4:
        return weight
    return weight.movedim((-4, -3), (-1, -2)).contiguous().movedim((-1, -2), (-4, -3))


def pointwise(shape: tuple[int, ...]) -> Convolution:
    rows = Linear(lambda x: x.flatten(1, 3), lambda x: x.unflatten(1, shape[1:4]))
    matrix = Linear(lambda w: w.flatten(2).mT.contiguous(), lambda w: w.mT[..., None, None])
    return Convolution(rows, matrix, product, Linear(*rows[::-1]))


@lru_cache(maxsize=256)
def winograd(
    shape: tuple[int, ...], filters: int, dtype: torch.dtype, device: torch.device
) -> Convolution:
    """Lavin and Gray (2016), arXiv:1509.09308: up to 4.6 times fewer multiplications.

    Along one axis, a tile's outputs are `A' (G w * B x)`, where A and G evaluate polynomials at a
    few points and B' interpolates. Over channels, `*` becomes one matrix product for each point.
    """
    tasks, height, width, n, channels = shape

    def cost(tile: int) -> int:  # transforming a kernel costs about as much as using it 10 times
        return (tile + 2) ** 2 * (n * math.ceil(height / tile) * math.ceil(width / tile) + 10)

    tile = min(TILES, key=cost)
    spread, encode, decode = _transforms(tile, tasks, height, width, dtype, device)
    gather = spread.mT

    def to_points(weight: Tensor) -> Tensor:
        return spread.bmm(by_offset(weight).reshape(tasks, 9, -1)).view(-1, channels, filters)

    def to_weight(kernels: Tensor) -> Tensor:
        offsets = gather.bmm(kernels.reshape(tasks, -1, channels * filters))
        return offsets.view(tasks, 3, 3, channels, filters).permute(0, 4, 3, 1, 2)

    of_maps, of_outputs = encode.on(shape), decode.on((*shape[:-1], filters))
    return Convolution(of_maps, Linear(to_points, to_weight), product, Linear(*of_outputs[::-1]))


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


class _Dense(NamedTuple):
    """The same product, along one axis, by the whole matrix."""

    matrix: Tensor  # [runs, outputs, inputs], the same for each run of rows
    swap_before: tuple[int, ...] = ()  # a shape whose axes 1 and 2 change places
    swap_after: tuple[int, ...] = ()

    def times(self, rows: Tensor) -> Tensor:
        def swapped(values: Tensor, shape: tuple[int, ...]) -> Tensor:
            return values.view(shape).transpose(1, 2).contiguous() if shape else values

        runs, _, inputs = self.matrix.shape
        found = self.matrix.bmm(swapped(rows, self.swap_before).view(runs, inputs, -1))
        return swapped(found, self.swap_after)


class _TileTransform(NamedTuple):
    """Maps to `[tasks * points * points, tiles * n, channels]`, one axis at a time."""

    points: int
    down: tuple[_Sparse, _Sparse] | tuple[_Dense, _Dense]  # and its transpose
    across: tuple[_Sparse, _Sparse] | tuple[_Dense, _Dense]

    def on(self, shape: tuple[int, ...]) -> Linear:
        tasks, _, _, n, channels = shape
        (first, first_back), (second, second_back) = self.down, self.across
        row, tiles = n * channels, (tasks * self.points**2, -1, channels)

        def to_tiles(maps: Tensor) -> Tensor:
            return second.times(first.times(maps.reshape(-1, row).contiguous())).view(tiles)

        def to_maps(values: Tensor) -> Tensor:
            rows = first_back.times(second_back.times(values.reshape(-1, row).contiguous()))
            maps: Tensor = torch.ops.aten._unsafe_view(rows, shape)  # views cannot change in place
            return maps

        return Linear(to_tiles, to_maps)


@cache  # for good, since a CUDA graph reads these tensors without keeping them alive
def _transforms(
    tile: int, tasks: int, height: int, width: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, _TileTransform, _TileTransform]:
    """G, B and A."""

    def evaluation(terms: int) -> Array:  # the last point is infinity
        finite = np.vander(POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    spread = torch.tensor(np.kron(evaluation(3), evaluation(3)), dtype=dtype, device=device)

    def at_every_tile(of_tile: Array, padding: int) -> _TileTransform:
        down, across = (_tiled(of_tile, side, padding) for side in (height, width))
        points, rows, columns = len(of_tile), down.shape[1], across.shape[1]
        if prefers_dense(device):
            by_row, by_point = (
                (tasks * points, rows, points, -1),
                (tasks * points, points, rows, -1),
            )
            tall, wide = (spread.new_tensor(x).flatten(0, 1) for x in (down, across))
            tall, wide = tall.expand(tasks, -1, -1), wide.expand(tasks * points * rows, -1, -1)
            there, back = _Dense(wide, swap_after=by_row), _Dense(wide.mT, swap_before=by_point)
            return _TileTransform(points, (_Dense(tall), _Dense(tall.mT)), (there, back))
        start = _numbered(tasks, height, width)
        half = _numbered(tasks, points, rows, width)
        end = _numbered(tasks, points, points, rows, columns)
        first = _along(down, start.swapaxes(1, 2), half.transpose(0, 3, 1, 2), spread)
        return _TileTransform(points, first, _along(across, half, end.swapaxes(2, 3), spread))

    encode = at_every_tile(np.linalg.inv(evaluation(tile + 2)).T, 1)
    return spread.expand(tasks, -1, -1), encode, at_every_tile(evaluation(tile), 0)


def prefers_dense(device: torch.device) -> bool:
    """A GPU multiplies by zeros faster than its embedding bags skip them."""
    return device.type != "cpu"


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
    matrix: Array, sources: NDArray[np.intp], targets: NDArray[np.intp], like: Tensor
) -> tuple[_Sparse, _Sparse]:
    """`matrix` from rows `sources[..., side]` to `targets[..., points, tiles]`; its transpose."""
    point, tile, place = np.nonzero(abs(matrix) > 1e-9)
    into, out_of = targets[..., point, tile], sources[..., place]
    values = np.broadcast_to(matrix[point, tile, place], into.shape).ravel()

    def compressed(rows: NDArray[np.intp], columns: NDArray[np.intp], count: int) -> _Sparse:
        order = rows.argsort(kind="stable")
        starts = rows[order].searchsorted(np.arange(count + 1))
        indices = (like.new_tensor(part, dtype=torch.int32) for part in (columns[order], starts))
        return _Sparse(next(indices), next(indices), like.new_tensor(values[order]))

    into, out_of = into.ravel(), out_of.ravel()
    return compressed(into, out_of, targets.size), compressed(out_of, into, sources.size)

"""Winograd's tile transforms along both axes at once, with the halfway values in the cache.

Maps are `[tasks, height, width, row]` and tiles `[tasks, points, points, down, across, row]`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from metatrail.algorithms.engine.compiled.calls import Call, Shape, lanes_for

if TYPE_CHECKING:
    from metatrail.algorithms.engine.compiled.code import Array, Code, Row, Value

Matrix = tuple[tuple[float, ...], ...]

STRETCH = 512  # of a row, at a time: long enough to prefetch, and short enough for the cache
PITCH = STRETCH + 16  # so that rows of scratch do not compete for the same cache sets


class Tiling(NamedTuple):
    """Along one axis."""

    matrix: Matrix  # [points, span]
    stride: int
    padding: int

    @property
    def overlap(self) -> int:
        return len(self.matrix[0]) - self.stride

    def tiles_along(self, side: int) -> int:
        return math.ceil(side / self.stride)


def calls(tiling: Tiling, maps: Shape, tiles: Shape) -> tuple[Call, Call]:
    """From maps to tiles, and the transpose of that."""
    tasks, *_, row = maps
    options = tasks * math.ceil(row / STRETCH), lanes_for(row), (tiling,)
    return Call(_to_tiles, (tiles,), *options), Call(_to_maps, (maps,), *options)


def _to_tiles(code: Code, piece: Value, maps: Array, tiles: Array, tiling: Tiling) -> None:
    zeros = _zeros(code)
    for tile in _tiles(code, piece, maps, tiles, tiling):
        _both_axes(code, tile, tiling.matrix, partial(tile.pixel, zeros), tile.point)


def _to_maps(code: Code, piece: Value, tiles: Array, maps: Array, tiling: Tiling) -> None:
    zeros, discarded = _zeros(code), code.scratch(STRETCH)
    transposed = tuple(zip(*tiling.matrix, strict=True))
    for tile in _tiles(code, piece, maps, tiles, tiling):
        added = partial(tile.so_far, zeros) if tiling.overlap else None
        _both_axes(code, tile, transposed, tile.point, partial(tile.pixel, discarded), added)


class _Tile(NamedTuple):
    """One tile of a task, over one stretch of the rows."""

    maps: Array
    tiles: Array
    tiling: Tiling
    task: Value
    start: Value
    length: Value
    down: Value
    across: Value

    def point(self, i: Value | int, j: Value | int) -> Row:
        return self.tiles[self.task, i, j, self.down, self.across, self.start]

    def pixel(self, outside: Row, i: Value | int, j: Value | int) -> Row:
        _, stride, padding = self.tiling
        y, x = self.down * stride - padding + i, self.across * stride - padding + j
        _, height, width, _ = self.maps.shape
        is_inside = (y > -1) & (y < height) & (x > -1) & (x < width)
        return self.maps[self.task, y, x, self.start].only_if(is_inside, outside)

    def so_far(self, zeros: Row, i: Value, j: int) -> Row:
        """What the tiles before this one have written to a pixel."""
        is_written = (i < self.tiling.overlap) & (self.down > 0)
        if j < self.tiling.overlap:
            is_written |= self.across > 0
        return self.pixel(zeros, i, j).only_if(is_written, zeros)


def _tiles(code: Code, piece: Value, maps: Array, tiles: Array, tiling: Tiling) -> Iterator[_Tile]:
    tasks, _, _, rows, columns, row = tiles.shape
    stretch, task = divmod(piece, tasks)
    start = stretch * STRETCH
    length = (row - start).at_most(STRETCH)
    for down in code.range(rows):
        for across in code.range(columns):
            yield _Tile(maps, tiles, tiling, task, start, length, down, across)


def _both_axes(
    code: Code,
    tile: _Tile,
    matrix: Matrix,
    source: Callable[[int, Value], Row],
    target: Callable[[Value, int], Row],
    added: Callable[[Value, int], Row] | None = None,
) -> None:
    """`target = matrix @ source @ matrix.T + added`, where each entry is a row."""
    outs, ins = len(matrix), len(matrix[0])
    halfway = code.scratch(outs * ins * PITCH)

    def mix(sources: list[Row], targets: list[Row], starts: list[Row]) -> None:
        for at in code.range(tile.length, code.lanes):
            vectors = [row[at] for row in sources]
            for n, weights in enumerate(matrix):
                total = _weighted(vectors, weights)
                targets[n][at] = total + starts[n][at] if starts else total

    for j in code.range(ins):
        between = [halfway.after((j + i * ins) * PITCH) for i in range(outs)]
        mix([source(i, j) for i in range(ins)], between, [])
    for i in code.range(outs):
        between = [halfway.after((i * ins + j) * PITCH) for j in range(ins)]
        starts = [added(i, j) for j in range(outs)] if added else []
        mix(between, [target(i, j) for j in range(outs)], starts)


def _weighted(vectors: Sequence[Value], weights: Sequence[float]) -> Value:
    pairs = zip(vectors, weights, strict=True)
    first, *others = (vector * weight for vector, weight in pairs if abs(weight) > 1e-9)
    return sum(others, first)


def _zeros(code: Code) -> Row:
    row = code.scratch(STRETCH)
    for at in code.range(STRETCH, code.lanes):
        row[at] = 0
    return row

"""The 2x2 max-pool of maps `[tasks, height, width, row]`.

A winner's place is its corner of the window, from 0 to 3, in the maps' own type.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from metatrail.algorithms.engine.compiled.calls import Call, Shape, lanes_for

if TYPE_CHECKING:
    from metatrail.algorithms.engine.compiled.code import Array, Code, Row, Value

CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))


def contest(maps: Tensor) -> list[Tensor]:
    """The pooled maps, and the winners' places."""
    tasks, height, width, row = maps.shape
    pooled = tasks, height // 2, width // 2, row
    return Call(_contest, (pooled, pooled), tasks * pooled[1], lanes_for(row))(maps)


def pick(maps: Tensor, places: Tensor) -> Tensor:
    tasks, height, _, row = places.shape
    return Call(_pick, (places.shape,), tasks * height, lanes_for(row))(maps, places)[0]


def spread(pooled: Tensor, places: Tensor, shape: Shape) -> Tensor:
    tasks, height, _, row = shape
    return Call(_spread, (shape,), tasks * height, lanes_for(row))(pooled, places)[0]


def best_of(corners: Sequence[Value]) -> tuple[Value, Value | float]:
    """The first of the largest values, or any NaN, and its place."""
    best = corners[0]
    winner: Value | float = 0
    for place, value in enumerate(corners[1:], 1):
        wins = (value > best) | value.is_nan()
        best, winner = wins.choose(value, best), wins.choose(place, winner)
    return best, winner


def picked(corners: Sequence[Value], places: Value) -> Value:
    found = corners[0]
    for place, value in enumerate(corners[1:], 1):
        found = places.equals(place).choose(value, found)
    return found


def _contest(code: Code, piece: Value, maps: Array, pooled: Array, places: Array) -> None:
    for window, corners in _windows(code, piece, maps, pooled):
        for at in code.range(maps.shape[-1], code.lanes):
            pooled[window][at], places[window][at] = best_of([row[at] for row in corners])


def _pick(code: Code, piece: Value, maps: Array, places: Array, pooled: Array) -> None:
    for window, corners in _windows(code, piece, maps, pooled):
        for at in code.range(maps.shape[-1], code.lanes):
            pooled[window][at] = picked([row[at] for row in corners], places[window][at])


def _spread(code: Code, piece: Value, pooled: Array, places: Array, maps: Array) -> None:
    _, height, width, row = maps.shape
    task, y = divmod(piece, height)
    for x in code.range(width):
        (i, down), (j, across) = divmod(y, 2), divmod(x, 2)
        # An odd side leaves its last line out of every window.
        covered = ((i < pooled.shape[1]) & (j < pooled.shape[2])).choose(row, 0)
        place = code.vector_of(down * 2 + across)
        for at in code.range(covered, code.lanes):
            has_won = places[task, i, j][at].equals(place)
            maps[task, y, x][at] = has_won.choose(pooled[task, i, j][at], 0)
        for at in code.range(row - covered, code.lanes):
            maps[task, y, x][at] = 0


def _windows(
    code: Code, piece: Value, maps: Array, pooled: Array
) -> Iterator[tuple[tuple[Value, ...], list[Row]]]:
    """Along one line of the pooled maps: each window's indices, and its corners."""
    task, i = divmod(piece, pooled.shape[1])
    for j in code.range(pooled.shape[2]):
        yield (task, i, j), [maps[task, i * 2 + down, j * 2 + across] for down, across in CORNERS]

"""Batch norm's sums of products, without a map for the products."""

from __future__ import annotations

import operator
from functools import reduce
from typing import TYPE_CHECKING

from torch import Tensor

from metatrail.algorithms.engine.compiled.calls import Call, lanes_for

if TYPE_CHECKING:
    from metatrail.algorithms.engine.compiled.code import Array, Code, Value


def along_lines(*factors: Tensor) -> Tensor:
    """The product of maps `[tasks, height, width, n, channels]`, summed to a width of 1."""
    ((tasks, height, _, n, channels),) = {maps.shape for maps in factors}
    sums = tasks, height, 1, n, channels
    return Call(_along_lines, (sums,), tasks * height, lanes_for(n * channels))(*factors)[0]


def _along_lines(code: Code, piece: Value, *arrays: Array) -> None:
    *factors, sums = arrays
    _, height, width, n, channels = factors[0].shape
    task, y = divmod(piece, height)
    for at in code.range(n * channels, code.lanes):
        sums[task, y][at] = 0
    for x in code.range(width):
        for at in code.range(n * channels, code.lanes):
            sums[task, y][at] += reduce(operator.mul, [maps[task, y, x][at] for maps in factors])

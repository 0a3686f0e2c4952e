"""A convolution of images and its 2x2 max-pool in one, so that the largest map is never stored.

Images are padded, `[tasks, n, height + 2, width + 2, channels]`. Kernels are `[tasks, 9 * channels
+ 1, filters]`, by row, column and channel, and end in a bias. Pooled maps and their winners'
places are `[tasks, height / 2, width / 2, n, filters]`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from typing import TYPE_CHECKING

from torch import Tensor

from metatrail.algorithms.engine.compiled.calls import Call, lanes_for
from metatrail.algorithms.engine.compiled.pools import CORNERS, best_of, picked

if TYPE_CHECKING:
    from metatrail.algorithms.engine.compiled.code import Array, Code, Row, Value


def contest(images: Tensor, kernels: Tensor) -> list[Tensor]:
    """The pooled maps, and the winners' places."""
    return _pooling(_contest, images, kernels, outputs=2)(images, kernels)


def pick(images: Tensor, places: Tensor, kernels: Tensor) -> Tensor:
    """With the winners known, the pooled maps are linear in the kernels."""
    return _pooling(_pick, images, kernels, outputs=1)(images, kernels, places)[0]


def gather(images: Tensor, places: Tensor, pooled: Tensor) -> Tensor:
    """The transpose of `pick`."""
    (tasks, height, *_, filters), channels = places.shape, images.shape[-1]
    by_line = tasks, height, 9 * channels + 1, filters
    call = Call(_gather, (by_line,), tasks * height, lanes_for(filters), (channels,))
    return call(images, places, pooled)[0].sum(1)


def line_products(planes: Tensor) -> Tensor:
    """See `Patches.moments`. The planes are `[tasks, lines, channels, width + 2, n]`."""
    tasks, lines, channels, width, n = planes.shape
    lanes = lanes_for((width - 2) * n)
    by_lane = tasks, lines, 3, channels, 3, 3, channels, lanes
    sums = Call(_line_products, (by_lane,), tasks * lines, lanes)(planes)[0].sum(-1)
    return sums.view(tasks, lines, 3 * channels, -1)


def _pooling(kernel: Callable[..., None], images: Tensor, kernels: Tensor, outputs: int) -> Call:
    (tasks, n, height, width, channels), filters = images.shape, kernels.shape[-1]
    if kernels.shape[:2] != (tasks, 9 * channels + 1):
        raise ValueError(
            f"the first block has weights for {len(kernels)} task(s) and "
            f"{kernels.shape[1] // 9} channel(s), but its images have {tasks} and {channels}"
        )
    pooled = tasks, height // 2 - 1, width // 2 - 1, n, filters
    lanes = lanes_for(filters, registers=2)  # eight sums at once keep the multipliers busy
    return Call(kernel, (pooled,) * outputs, tasks * pooled[1], lanes, (channels,))


def _contest(
    code: Code,
    piece: Value,
    images: Array,
    kernels: Array,
    pooled: Array,
    places: Array,
    channels: int,
) -> None:
    for window, corners in _windows(code, piece, images, kernels, pooled, channels):
        pooled[window][0], places[window][0] = best_of(corners)


def _pick(
    code: Code,
    piece: Value,
    images: Array,
    kernels: Array,
    places: Array,
    pooled: Array,
    channels: int,
) -> None:
    for window, corners in _windows(code, piece, images, kernels, pooled, channels):
        pooled[window][0] = picked(corners, places[window][0])


def _windows(
    code: Code, piece: Value, images: Array, kernels: Array, pooled: Array, channels: int
) -> Iterator[tuple[tuple[Value, ...], list[Value]]]:
    """Along one line of the pooled maps: each vector's indices, and the convolution's corners."""
    _, height, width, n, filters = pooled.shape
    task, i = divmod(piece, height)
    for j in code.range(width):
        for image in code.range(n):
            for at in code.range(filters, code.lanes):
                sums = [code.variable(kernels[task, 9 * channels][at]) for _ in CORNERS]
                for row in code.range(3):
                    pixels = [images[task, image, i * 2 + row + down, j * 2] for down in (0, 1)]
                    for channel in range(channels):
                        for column in range(3):
                            weight = kernels[task, (row * 3 + column) * channels + channel][at]
                            for total, (down, across) in zip(sums, CORNERS, strict=True):
                                pixel = (column + across) * channels + channel
                                total[0] += weight * pixels[down].repeated(pixel)
                yield (task, i, j, image, at), [total[0] for total in sums]


def _gather(
    code: Code,
    piece: Value,
    images: Array,
    places: Array,
    pooled: Array,
    kernels: Array,
    channels: int,
) -> None:
    """One line of the pooled maps gives its own sum, `kernels[task, i]`."""
    _, height, width, n, filters = pooled.shape
    task, i = divmod(piece, height)
    for at in code.range(kernels.shape[2] * filters, code.lanes):
        kernels[task, i][at] = 0
    for j in code.range(width):
        for at in code.range(filters, code.lanes):
            for image in code.range(n):
                kernels[task, i, 9 * channels][at] += pooled[task, i, j, image][at]
            rows = 3 if channels == 1 else 1  # of the kernel at a time: about nine sums
            for row in code.range(3, rows):
                first = row * 3 * channels
                targets = [kernels[task, i, first + k] for k in range(rows * 3 * channels)]
                sums = [code.variable(target[at]) for target in targets]
                for image in code.range(n):
                    grad, winner = pooled[task, i, j, image][at], places[task, i, j, image][at]
                    for down, lower in product(range(2), range(rows)):
                        shares = [winner.equals(2 * down + x).choose(grad, 0) for x in range(2)]
                        pixels = images[task, image, i * 2 + down + row + lower, j * 2]
                        _add_line(sums[lower * 3 * channels :], shares, pixels, channels)
                for target, total in zip(targets, sums, strict=True):
                    target[at] = total[0]


def _add_line(sums: list[Row], shares: list[Value], pixels: Row, channels: int) -> None:
    """The patches of two corners side by side overlap, so each of four pixels is read once."""
    for pixel in range(4 * channels):
        value = pixels.repeated(pixel)
        for across, share in enumerate(shares):
            if 0 <= (k := pixel - across * channels) < 3 * channels:
                sums[k][0] += share * value


def _line_products(code: Code, piece: Value, planes: Array, products: Array) -> None:
    _, lines, channels, width, n = planes.shape
    task, line = divmod(piece, lines)
    shifts = list(product(range(3), repeat=2))
    for lower in code.range(3):
        other_line = (line + lower).at_most(lines - 1)
        for channel in code.range(channels):
            for other in code.range(channels):
                sums = [code.variable(0) for _ in shifts]
                for at in code.range((width - 2) * n, code.lanes):
                    for (x, y), total in zip(shifts, sums, strict=True):
                        own = planes[task, line, channel, x][at]
                        total[0] += own * planes[task, other_line, other, y][at]
                for (x, y), total in zip(shifts, sums, strict=True):
                    products[task, line, x, channel, lower, y, other][0] = total[0]

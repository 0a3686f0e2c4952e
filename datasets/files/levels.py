"""Images of more than 8 bits: which of their values are black and white.

Cameras put 10 or 12 bits into 16, and floats have any unit, so a collection has a range of its own.
One range serves all its images, since brightness may be what tells the classes apart.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets.specs import Choice, DataError, Levels, some
from metatrail.datasets.types import Picture, Span

Ranges = Mapping[str, list[float]]
"""Black and white for each type of sample. An empty list gives each image its own."""

FULL = {"integer": [0.0, 65535.0], "float": [0.0, 1.0]}
OVERSHOOT = 0.05  # of the full range; resampling leaves floats a little outside it
OUTLIERS = 0.001  # of the pixels at each end, such as a sensor's hot ones
SAMPLED = 2**18  # pixels
FLAT = 4  # levels of 255
MOST_FLAT = 0.25  # of the images; beyond that, one range does not suit them all


def span_of(samples: NDArray[Any]) -> Span:
    kind = "float" if samples.dtype.kind == "f" else "integer"
    values = samples[np.isfinite(samples)]
    if not values.size:
        return Span(kind, 0.0, 0.0)
    low, high = np.quantile(values[:: values.size // SAMPLED + 1], [OUTLIERS, 1 - OUTLIERS])
    if low == high:  # a few spots on an even ground
        low, high = values.min(), values.max()
    return Span(kind, float(low), float(high))


def eight_bits(samples: NDArray[Any], black_and_white: Sequence[float]) -> NDArray[np.uint8]:
    black, white = black_and_white
    scaled = (samples.astype(np.float32) - black) * (255 / (white - black))
    return np.asarray(np.nan_to_num(scaled).round().clip(0, 255), np.uint8)


def range_of(spans: Sequence[Span]) -> list[float]:
    """The type's full range if the images fill a quarter of it, and else the one that they have."""
    full = FULL[spans[0].kind]
    varied = [span for span in spans if span.low < span.high] or spans
    low, high = min(span.low for span in varied), max(span.high for span in varied)
    within = -OVERSHOOT * full[1] <= low and high <= (1 + OVERSHOOT) * full[1]
    return full if low == high or (within and high - low >= full[1] / 4) else [low, high]


def ranges_for(pictures: Sequence[Picture], asked: Levels, known: Ranges) -> Ranges:
    """For a collection. A model's `known` ranges stay, unless they would flatten these images."""
    ranges = dict(known)
    for kind in FULL:
        deep = {each: each.span for each in pictures if each.span and each.span.kind == kind}
        if not deep:
            continue
        if asked:
            ranges[kind] = [] if asked == "each" else list(map(float, asked))
        elif kind not in known or (known[kind] and _flattened(deep, known[kind])):
            ranges[kind] = range_of(list(deep.values()))
            if flat := _flattened(deep, ranges[kind]):
                raise _no_one_range(flat, list(deep.values()), ranges[kind])
    return ranges


def in_words(ranges: Ranges) -> str:
    scales = (
        f"from {r[0]:g} to {r[1]:g}" if r else "each by its own range" for r in ranges.values()
    )
    return f"Images of over 8 bits are scaled {' or '.join(scales)}."


def _flattened(deep: Mapping[Picture, Span], black_and_white: Sequence[float]) -> list[Picture]:
    """The images that would lose their content, if there are many."""
    black, white = black_and_white
    flat = [
        picture
        for picture, (_, low, high) in deep.items()
        if low < high and (min(high, white) - max(low, black)) * 255 < FLAT * (white - black)
    ]
    return flat if len(flat) > MOST_FLAT * len(deep) else []


def _no_one_range(flat: list[Picture], spans: list[Span], whole: Sequence[float]) -> DataError:
    lows, highs = np.array([(span.low, span.high) for span in spans if span.low < span.high]).T
    usual = np.quantile(lows, 0.25, method="lower"), np.quantile(highs, 0.75, method="lower")
    choices = {
        "each": "each image by its own range, which hides differences in brightness",
        _typed(usual): "the range of most images; values beyond it are cut off",
        _typed(whole): "the whole range, if those images are meant to be blank",
    }
    return DataError(
        f"The images' values run from {whole[0]:g} to {whole[1]:g}. On that scale {len(flat):,} of "
        f"{len(spans):,} are blank: {some(flat)}.",
        [Choice({"data.levels": value}, meaning) for value, meaning in choices.items()],
    )


def _typed(black_and_white: Sequence[float]) -> str:
    return f"[{black_and_white[0]:.9g},{black_and_white[1]:.9g}]"

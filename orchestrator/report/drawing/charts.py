"""Small SVG charts. Importing a plotting library would take longer than the whole report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from metatrail.orchestrator.report.drawing.templating import render

MARGINS = {"left": 52, "right": 14, "top": 10, "bottom": 40}
PADDING = 0.05  # of an axis, beyond the data at either end
TICKS = 5
LARGEST = 1e100  # beyond it, as for infinity, a point is left out


class Mark(NamedTuple):
    x: float
    y: float
    spread: float = 0.0  # above and below


class Series(NamedTuple):
    label: str
    colour: str
    marks: list[Mark]
    style: Literal["line", "dots", "line dots", "rings", "crosses"] = "line"
    """Crosses lie on the x axis, for trials that have no score."""


@dataclass(frozen=True)
class Axis:
    label: str
    log: bool = False
    whole: bool = False  # ticks at whole numbers only
    names: dict[float, str] | None = None  # ticks of the caller's choice
    include: Sequence[float] = ()

    def shows(self, value: float) -> bool:
        return abs(value) < LARGEST and (value > 0 or not self.log)


class Scale:
    """From values to pixels."""

    def __init__(self, axis: Axis, values: list[float], start: float, end: float) -> None:
        self.axis, self.start, self.end = axis, start, end
        spots = [self._spot(v) for v in [*values, *axis.include] if axis.shows(v)] or [0.0]
        low, high = min(spots), max(spots)
        flat = math.isclose(low, high, abs_tol=1e-12)
        margin = max(1.0, abs(low) * PADDING) if flat else (high - low) * PADDING
        self.low, self.high = low - margin, high + margin

    def __call__(self, value: float) -> float:
        share = (self._spot(value) - self.low) / (self.high - self.low)
        return self.start + min(max(share, 0), 1) * (self.end - self.start)

    def _spot(self, value: float) -> float:
        return math.log10(max(value, 1 / LARGEST)) if self.axis.log else value

    @property
    def ticks(self) -> list[tuple[float, str]]:
        if self.axis.names is not None:
            return [(self(value), name) for value, name in self.axis.names.items()]
        low, high = self.low, self.high
        if not self.axis.log:
            values = round_numbers(low, high, self.axis.whole)
        elif high - low < 0.8:
            values = round_numbers(10**low, 10**high, self.axis.whole)
        else:
            stride = math.ceil((high - low) / TICKS)
            factors = (1,) if high - low > 2.2 else (1, 3) if high - low > 1.4 else (1, 2, 5)
            powers = range(math.floor(low), math.ceil(high) + 1, stride)
            values = [factor * 10.0**power for power in powers for factor in factors]
            values = [value for value in values if low <= math.log10(value) <= high]
        return [(self(value), _tick_label(value)) for value in values]


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: list[Series]
    note: str = ""
    size: tuple[int, int] = (460, 270)
    legend: bool = True

    def svg(self) -> str:
        width, height = self.size
        series = [
            one._replace(marks=[m for m in one.marks if self.x.shows(m.x) and self.y.shows(m.y)])
            for one in self.series
        ]
        scored = [mark for one in series if one.style != "crosses" for mark in one.marks]
        xs = [mark.x for one in series for mark in one.marks]
        ys = [mark.y + side * mark.spread for mark in scored for side in (-1, 0, 1)]
        x = Scale(self.x, xs, MARGINS["left"], width - MARGINS["right"])
        y = Scale(self.y, ys, height - MARGINS["bottom"], MARGINS["top"])
        return render("chart.svg", chart=self, series=series, x=x, y=y)


def round_numbers(low: float, high: float, whole: bool = False) -> list[float]:
    """A few multiples of 1, 2 or 5 times a power of ten, between the bounds."""
    rough = (high - low) / (TICKS + 1)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    step = max(step, 1.0) if whole else step
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tick_label(value: float) -> str:
    for size, suffix in [(1e6, "M"), (1e3, "k")]:
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:z.4g}"

"""What a chart shows. plotting.py draws it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

LARGEST = 1e100  # beyond it, as for infinity, a point is left out


class Mark(NamedTuple):
    x: float
    y: float
    spread: float = 0.0  # above and below: a band around a line, or a bar through a dot


class Series(NamedTuple):
    label: str
    colour: str
    marks: list[Mark]
    style: Literal["line", "dots", "line dots", "rings", "crosses"] = "line"
    """Crosses lie on the x axis, for trials that have no score."""
    shape: int = 0  # picks its dashes and its dots, which tell series apart in print


@dataclass(frozen=True)
class Axis:
    label: str
    log: bool = False
    whole: bool = False  # ticks at whole numbers only
    names: dict[float, str] | None = None  # ticks of the caller's choice
    include: Sequence[float] = ()

    def shows(self, value: float) -> bool:
        return abs(value) < LARGEST and (value > 0 or not self.log)


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    title: str  # with the note, it stands beside the picture, as a paper's caption would
    x: Axis
    y: Axis
    series: list[Series]
    note: str = ""
    small: bool = False  # three fit across a page, and otherwise two
    legend: bool = True

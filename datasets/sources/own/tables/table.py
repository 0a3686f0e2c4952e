"""A table of any format, as columns of text, so that 007 and NA stay labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from metatrail.datasets.files.archives import Name
from metatrail.datasets.types import Picture

SEVERAL = "\x1f"  # between the values of a cell that has several
# The documented names of the two columns that a table needs, best first.
PATHS = ("path", "filepath", "filepaths", "imagepath", "filename", "file", "image")
LABELS = ("label", "labels", "class")

Columns = dict[str, list[str]]


@dataclass(frozen=True, eq=False)
class Table:
    name: Name  # of its file
    source: Picture
    columns: Columns  # without a header they are called 1, 2, ...
    numbers: Sequence[int]  # of the rows, as a spreadsheet counts
    sheet: str = ""  # in a workbook that has several
    embedded: list[str] = field(default_factory=list)  # the columns that hold image files

    def __str__(self) -> str:
        return "/".join(self.name) + (f"#{self.sheet}" if self.sheet else "")

    @property
    def title(self) -> str:
        """Which may name a split."""
        return self.sheet or self.name[-1].rpartition(".")[0]


def plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def called(header: Sequence[str], names: Sequence[str]) -> str | None:
    """The column with the best of these names, in any letter case."""
    by_plain = {plain(column): column for column in reversed(header)}
    return next((by_plain[name] for name in names if name in by_plain), None)


def is_documented(header: Sequence[str]) -> bool:
    return bool(called(header, PATHS) and called(header, LABELS))

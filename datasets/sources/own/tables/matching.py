"""The images of each row of the tables that list any."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from glob import escape
from pathlib import Path

from metatrail.datasets.files.archives import Name, is_image
from metatrail.datasets.sources.own.tables.finder import Finder
from metatrail.datasets.sources.own.tables.formats import SAYS_LABELS
from metatrail.datasets.sources.own.tables.table import (
    PATHS,
    Table,
    called,
    is_documented,
)
from metatrail.datasets.sources.own.unlabelled import MASK_FOLDER
from metatrail.datasets.specs import SKIP, Choice, DataError, Reading, some

SAMPLED = 50  # rows
ID = re.compile(r"id$|ima?ge?|file|name|path", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Matched:
    table: Table
    column: str  # that names the images
    images: list[Sequence[Name]]  # for each row: none, one, or a folder's
    by_folder: bool = False

    @cached_property
    def missing(self) -> list[str]:
        rows = zip(self.table.columns[self.column], self.table.numbers, self.images, strict=True)
        return [f"{cell} (row {n} of {self.table})" for cell, n, found in rows if not found]


def listed(matches: Iterable[Matched]) -> dict[Name, None]:
    """Their images, each once and in order."""
    return {name: None for each in matches for found in each.images for name in found}


def matched(table: Table, finder: Finder, reading: Reading) -> Matched | None:
    """None for a table of other things."""
    if column := _image_column(table, finder, reading):
        return Matched(table, column, _images(table, column, finder, reading))
    if column := _folder_column(table, finder):
        inside = (
            [name for folder in finder.folders(cell) for name in finder.inside(folder)]
            for cell in table.columns[column]
        )
        return Matched(table, column, list(inside), by_folder=True)
    if not reading.layout:
        _refuse_if_labels(table, finder)
    return None


def matched_inside(tables: list[tuple[Table, str]], finder: Finder, cache: Path) -> list[Matched]:
    """For tables that hold their images, each in the column given."""
    if tables:
        from metatrail.datasets.sources.own.tables.readers.arrow import unpacked  # slow to import

        finder.known |= unpacked(tables, cache)
    found = []
    for table, column in tables:
        names = ((*table.name, str(number)) for number in table.numbers)
        found.append(Matched(table, column, [[n] if n in finder.known else [] for n in names]))
    return found


def embedded_column(table: Table, reading: Reading) -> str | None:
    if reading.path_column in table.columns or not table.embedded:
        return reading.path_column if reading.path_column in table.embedded else None
    photos = [column for column in table.embedded if not MASK_FOLDER.fullmatch(column)]
    if best := called(photos, PATHS) or (photos[0] if len(photos) == 1 else None):
        return best
    raise _several_image_columns(table, table.embedded)


def _image_column(table: Table, finder: Finder, reading: Reading) -> str | None:
    header = list(table.columns)
    if reading.path_column in table.columns:
        return reading.path_column
    step = len(table.numbers) // SAMPLED + 1

    def found(column: str) -> list[Sequence[Name]]:
        """In a sample of the rows. Empty unless most of them name an image."""
        cells = table.columns[column][::step]
        images = [finder.images(cell, table.name) for cell in cells]
        if all(cell.isdecimal() for cell in cells) and not _holds_ids(
            table, column, images, finder
        ):
            return []
        return images if 2 * sum(map(bool, images)) > len(images) else []

    usual = called(header, PATHS)
    if is_documented(header) and not table.numbers:
        raise DataError(f"{table} has no rows below its header. Fill it in, or delete it.")
    if usual and found(usual):
        return usual
    fitting = {column: images for column in header if (images := found(column))}
    for is_better in (
        lambda column: not MASK_FOLDER.search(column),
        lambda column: not table.columns[column][0].isdecimal(),
        ID.search,
    ):
        fitting = {key: x for key, x in fitting.items() if is_better(key)} or fitting
    if len({repr(list(map(list, images))) for images in fitting.values()}) > 1:
        raise _several_image_columns(table, list(fitting))
    if fitting or is_documented(header):
        return next(iter(fitting), usual)
    # A list of image files is one even if they are not where it says.
    lists = (key for key, cells in table.columns.items() if cells and all(map(is_image, cells)))
    return next(lists, None)


def _holds_ids(table: Table, column: str, images: list[Sequence[Name]], finder: Finder) -> bool:
    """Numbers also count rows and classes, and then match images such as `1.jpg` by chance."""
    cells = table.columns[column]
    if 2 * len(set(cells)) <= len(cells) or not all(
        len(each) < 2 or ID.search(column) for each in images
    ):
        return False
    others = (each for key, each in table.columns.items() if key != column)
    return not any(len(set(each)) == len(each) and finder.folders(each[0]) for each in others)


def _several_image_columns(table: Table, columns: list[str]) -> DataError:
    choices = [
        Choice({"data.path_column": column}, f"such as {table.columns[column][0] or 'a photo'}")
        for column in columns
    ]
    return DataError(f"Several columns of {table} have images: {some(columns)}.", choices)


def _folder_column(table: Table, finder: Finder) -> str | None:
    """One with a row for each folder, as in a list of classes or of patients."""
    for column, cells in table.columns.items():
        sample = cells[:: len(cells) // SAMPLED + 1]
        is_distinct = len(set(cells)) == len(cells)
        named = sum(bool(finder.folders(cell)) for cell in sample)
        if is_distinct and named > max(1, len(sample) / 2):  # a line of prose may start with one
            return column
    return None


def _images(table: Table, column: str, finder: Finder, reading: Reading) -> list[Sequence[Name]]:
    others = [cells for key, cells in table.columns.items() if key != column]
    images = [
        finder.images(cell, table.name, (cells[row] for cells in others))
        for row, cell in enumerate(table.columns[column])
    ]
    unclear = [row for row, found in enumerate(images) if len(found) > 1]
    if not unclear or reading.unmatched == "skip":
        return [found if len(found) == 1 else () for found in images]
    namesakes = images[unclear[0]]
    differing = (i for i, names in enumerate(zip(*namesakes, strict=False)) if len(set(names)) > 1)
    level = next(differing, 0)
    folders = sorted({"/".join(name[: level + 1]) for name in namesakes if len(name) > level + 1})
    inside = f"{reading.image_folder}/" if reading.image_folder else ""
    choices = [Choice({"data.image_folder": inside + each}, "its images alone") for each in folders]
    if len(unclear) < len(images):
        choices.append(Choice(SKIP, f"leave out these {len(unclear):,} rows"))
    raise DataError(
        f"{table.columns[column][unclear[0]]} in row {table.numbers[unclear[0]]} of {table} fits "
        f"several images: {some('/'.join(name) for name in namesakes)}.\n"
        "Write the folder and the extension into the table.",
        choices if len(choices) <= 5 else [],
    )


def _refuse_if_labels(table: Table, finder: Finder) -> None:
    """A table with about a row for each image is about the images, even if it names none."""
    rows, images = len(table.numbers), finder.listing
    is_prose = table.name[-1].lower().endswith(".txt") and not SAYS_LABELS.search(table.name[-1])
    is_as_long = len(images) / 2 <= rows <= 2 * len(images)
    if not is_prose and is_as_long and rows > len({name[:-1] for name in images}):
        first = some((cells[min(1, rows - 1)] for cells in table.columns.values()), 4)
        raise DataError(
            f"{table} has {rows:,} rows, and may label the {len(images):,} images. But it names "
            f"none of them: a row has {first}, and an image is {'/'.join(next(iter(images)))}.\n"
            "Give it a column path with the images' names."
        )


def likely_folders(match: Matched, root: Path) -> list[Choice]:
    """Where a table's images lie if it is kept apart from them, as in `meta/` beside `images/`."""
    path = escape(match.table.columns[match.column][0].replace("\\", "/").lstrip("/"))
    patterns = (above + path + ending for above in ("", "*/") for ending in ("", ".*"))
    files = (file for pattern in patterns for file in root.parent.glob(pattern) if path)
    folders = {file.parents[path.count("/")] for file in files if is_image(file.name)}
    return [Choice({"data.image_folder": str(f)}, "they seem to be there") for f in sorted(folders)]

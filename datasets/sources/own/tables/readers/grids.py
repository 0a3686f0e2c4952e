"""Delimited text and spreadsheets, whose separator and header have to be found."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from python_calamine import CalamineWorkbook

from metatrail.datasets.files.archives import SUFFIXES, Name, is_image, read_bytes
from metatrail.datasets.sources.own.tables.table import (
    LABELS,
    PATHS,
    Table,
    is_documented,
    plain,
)
from metatrail.datasets.specs import DataError, some
from metatrail.datasets.types import Picture

HEADER_WITHIN = 20  # rows; a spreadsheet may put a title above it
SAMPLED = 50  # rows
SEPARATORS = ",;\t| "
ENDING = "|".join(map(re.escape, SUFFIXES))
PATH_FIRST = re.compile(rf"(\D.*?(?:{ENDING})|\S+)\s+(.*)", re.IGNORECASE)
NUMBERS = re.compile(r"[-\d.\s]*")

Row = list[str]
Names = Callable[[str], bool]
"""Whether a cell names an image or a folder of them."""


def read_text(name: Name, source: Picture, names: Names) -> list[Table]:
    """The separator is the one under which a header appears, or else the most images."""
    text = read_bytes(source).decode("utf-8-sig")

    def rows(separator: str) -> Iterator[Row]:
        lines = io.StringIO(text, newline="")
        if separator == " ":
            return map(_spaced, lines)
        return csv.reader(lines, delimiter=separator, skipinitialspace=True)

    tops = {separator: list(islice(rows(separator), SAMPLED)) for separator in SEPARATORS}
    for separator, top in tops.items():
        if any(map(is_documented, top[:HEADER_WITHIN])):
            return [_table(name, source, rows(separator), names)]

    def merit(separator: str) -> tuple[int, int]:
        top = tops[separator]
        named = sum(any(names(cell.strip()) for cell in row) for row in top)
        return named, sum(len(row) > 1 for row in top) * (separator != " ")

    return [_table(name, source, rows(max(SEPARATORS, key=merit)), names)]


def read_workbook(name: Name, source: Picture, names: Names) -> list[Table]:
    book = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(source)))
    has_merges = not name[-1].lower().endswith(".ods")  # whose merged cells cannot be read
    sheets = {title: _sheet_rows(book, title, has_merges) for title in book.sheet_names}
    filled = {title: rows for title, rows in sheets.items() if rows}
    return [
        _table(name, source, iter(rows), names, title if len(filled) > 1 else "")
        for title, rows in filled.items()
    ]


def _sheet_rows(book: CalamineWorkbook, title: str, has_merges: bool) -> list[Row]:
    """A cell that is merged down several rows holds for each of them."""
    sheet = book.get_sheet_by_name(title, load_merged_cells=has_merges)
    rows = [list(map(as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def as_text(value: object) -> str:
    """A spreadsheet holds every number as a float."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value).strip()


def _spaced(line: str) -> Row:
    """In `a path.jpg a label`, either may hold spaces. Several numbers are several cells."""
    if not (match := PATH_FIRST.fullmatch(line.strip())):
        return line.split()
    first, rest = match.groups()
    label, *others = rest.split()
    return [first, label, *others] if NUMBERS.fullmatch("".join(others)) else [first, rest]


def _table(
    name: Name, source: Picture, rows: Iterator[Row], names: Names, sheet: str = ""
) -> Table:
    top = list(islice(rows, SAMPLED))
    header, start = _header(top, names)
    numbered: Iterable[tuple[int, Row]] = islice(enumerate(chain(top, rows), 1), start, None)
    cells: list[list[str]] = [[] for _ in header]
    numbers, width, too_long = [], len(header), []
    for number, row in numbered:
        row = [cell.strip() for cell in row]
        if any(row[width:]):
            too_long.append(number)
        if any(row) and row[:width] != header and not row[0].startswith("# "):
            numbers.append(number)
            for column, cell in zip(cells, row + [""] * width, strict=False):
                column.append(cell)
    # A column without a name, or with that of an earlier one, goes by its number.
    titles = [t if t and t not in header[:i] else str(i + 1) for i, t in enumerate(header)]
    table = Table(name, source, dict(zip(titles, cells, strict=True)), numbers, sheet)
    counts = Counter(map(plain, header))
    if twice := [title for title in (*PATHS, *LABELS, "split") if counts[title] > 1]:
        raise DataError(f"{table} has two columns called {some(twice)}. Remove one.")
    if too_long and (is_documented(header) or any(_is_image_list(each) for each in cells)):
        raise DataError(
            f"Row {some(too_long)} of {table} has more cells than the others. "
            "Put quotes around a value that holds the separator, or name the column."
        )
    return table


def _is_image_list(cells: list[str]) -> bool:
    return bool(cells) and all(map(is_image, cells[:SAMPLED]))


def _header(top: list[Row], names: Names) -> tuple[Row, int]:
    """The columns' titles, which may be blank, and the index of the first row below them."""
    rows = [_trimmed(row) for row in top]
    for index, row in enumerate(rows[:HEADER_WITHIN]):
        if is_documented(row):
            return row, index + 1
    # An image's own name is surer than a number or a word that happens to be one.
    first = next((i for i, row in enumerate(rows) if any(map(is_image, row))), None)
    if first is None:
        first = _first_listing(rows, names)
    widths = Counter(len(row) for row in rows[first:] if row)
    width = max(widths, key=widths.__getitem__, default=0)
    above = next((i for i in reversed(range(first)) if rows[i]), None)
    if above is not None and len(rows[above]) >= width and not rows[above][0].startswith("# "):
        return rows[above], above + 1
    return [""] * width, first


def _first_listing(rows: list[Row], names: Names) -> int:
    """The first row that names something in the column that names the most."""
    first_rows: dict[int, dict[str, int]] = defaultdict(dict)
    for index, row in enumerate(rows):
        for column, cell in enumerate(row):
            if names(cell):
                first_rows[column].setdefault(cell, index)
    return min(max(first_rows.values(), key=len, default={}).values(), default=0)


def _trimmed(row: Row) -> Row:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells

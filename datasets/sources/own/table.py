"""Labels from a CSV or Parquet table: path,label[,domain,task,split]."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from metatrail.datasets.files.archives import read_bytes, some
from metatrail.datasets.sources.own.labelled_image import PARTS, LabelledImage
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Picture

TABLES = (".csv", ".tsv", ".parquet")
# The names that a column may have, best first, in lower case and without separators.
COLUMNS = {
    "path": ("path", "filepath", "filepaths", "imagepath", "filename", "file", "image"),
    "label": ("label", "labels", "class"),
    "domain": ("domain",),
    "task": ("task",),
    "split": ("split",),
}
HEADER_WITHIN = 20  # rows; a spreadsheet may put a title above it


class LabelTable(NamedTuple):
    source: Picture
    rows: list[tuple[int, dict[str, str]]]  # each with its number, as a spreadsheet counts
    unused: list[str]  # columns


def is_table(name: str) -> bool:
    return name.lower().endswith(TABLES)


def read_table(source: Picture) -> LabelTable | None:
    """The rows as text, so that 007 and NA stay labels. None if path or label is not a column."""
    is_parquet = (source.member or source.path).lower().endswith(".parquet")
    try:
        cells = (_parquet_cells if is_parquet else _csv_cells)(read_bytes(source))
    except UnicodeError:
        raise DataError(f"{source} is not UTF-8 text. Save it again as CSV UTF-8.") from None
    except (OSError, ValueError, NotImplementedError, csv.Error) as error:
        raise DataError(f"Cannot read {source}: {error}. Save it again.") from None
    start = next((i for i, row in enumerate(cells[:HEADER_WITHIN]) if _columns(row)), None)
    if start is None:
        return None
    header, columns = cells[start], _columns(cells[start])
    names = list(map(_plain, header))
    if twice := [header[i] for i in columns.values() if names.count(names[i]) > 1]:
        raise DataError(f"{source} has two columns called {some(twice)}. Remove one.")
    width, rows = max(i for i, name in enumerate(header) if name.strip()) + 1, []
    for number, row in enumerate(cells[start + 1 :], start + 2):
        if any(map(str.strip, row[width:])):
            raise DataError(
                f"Row {number} of {source} has more cells than the header. "
                "Put quotes around a value that holds the separator, or name the column."
            )
        if any(map(str.strip, row)) and row != header:
            padded = row + [""] * width
            rows.append((number, {column: padded[i].strip() for column, i in columns.items()}))
    unused = [name for i, name in enumerate(header) if i not in columns.values() and name.strip()]
    return LabelTable(source, rows, unused)


def table_entries(table: LabelTable, find: Callable[[str], Picture | None]) -> list[LabelledImage]:
    """`find` gives the image at a path, which has forward slashes."""
    source, entries, absent = table.source, [], []
    if not table.rows:
        raise DataError(f"{source} has no rows below its header.")
    filled = {column for _, row in table.rows for column, cell in row.items() if cell}
    for column in ["path", "label", *sorted(filled)]:
        if blank := [number for number, row in table.rows if not row[column]]:
            raise DataError(f"{source} has no {column} in row {some(blank)}. Fill in or delete it.")
    first: dict[Picture, tuple[int, str]] = {}
    for number, row in table.rows:
        if (part := PARTS.get(row.get("split", "").lower() or "train")) is None:
            raise DataError(
                f"Row {number} of {source} has the split {row['split']}. Use train, val or test."
            )
        if (picture := find(row["path"].replace("\\", "/"))) is None:
            absent.append(f"{row['path']} (row {number})")
            continue
        earlier, label = first.setdefault(picture, (number, row["label"]))
        if label != row["label"]:
            raise DataError(
                f"Rows {earlier} and {number} of {source} label {row['path']} as both {label} and "
                f"{row['label']}. An image has one label: delete a row."
            )
        entries.append(
            LabelledImage(picture, label, row.get("domain", ""), row.get("task", ""), part)
        )
    if absent:
        raise DataError(
            f"{source} lists files that are not there ({len(absent):,}): {some(absent)}.\n"
            "A path starts from the table's own folder, or is absolute on this machine."
        )
    return entries


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _columns(header: Sequence[str]) -> dict[str, int]:
    """Where each column is, or nothing if this row is no header."""
    names, found = list(map(_plain, header)), {}
    for column, aliases in COLUMNS.items():
        if places := [names.index(alias) for alias in aliases if alias in names]:
            found[column] = places[0]
    return found if {"path", "label"} <= found.keys() else {}


def _csv_cells(content: bytes) -> list[list[str]]:
    """The separator is the one under which a header appears."""
    text = content.decode("utf-8-sig")

    def rows(separator: str) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)

    for separator in ",;\t|":
        if any(map(_columns, islice(rows(separator), HEADER_WITHIN))):
            return list(rows(separator))
    return []


def _parquet_cells(content: bytes) -> list[list[str]]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    header = file.schema_arrow.names
    columns: list[list[str]] = [[""] * file.metadata.num_rows for _ in header]
    for index in _columns(header).values():
        text = file.read([header[index]]).column(0).cast(pyarrow.string())
        columns[index] = text.fill_null("").to_pylist()
    return [header, *map(list, zip(*columns, strict=True))]

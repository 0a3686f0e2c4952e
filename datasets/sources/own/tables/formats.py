"""Which files among the images are tables, and which others may hold labels."""

import csv
import re
from collections import Counter
from posixpath import splitext

from python_calamine import CalamineError

from metatrail.datasets.files.archives import READ_ERRORS, Files, Name, opened
from metatrail.datasets.sources.own.tables.finder import Finder
from metatrail.datasets.sources.own.tables.readers.grids import read_text, read_workbook
from metatrail.datasets.sources.own.tables.readers.records import read_json
from metatrail.datasets.sources.own.tables.table import Table
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Picture

DELIMITED, LISTS = (".csv", ".tsv"), (".txt", ".lst", ".list")
WORKBOOKS, JSON = (".xlsx", ".xlsm", ".xls", ".ods"), (".json", ".jsonl", ".ndjson")
ARROW = (".parquet", ".arrow")
TABLES = (*DELIMITED, *LISTS, *WORKBOOKS, *JSON, *ARROW)
# These are not read, and may hold labels.
OTHERS = (".xml", ".yaml", ".yml", ".mat", ".npy", ".npz", ".pkl", ".h5", ".db", ".sqlite")
SAYS_LABELS = re.compile(r"label|anno|truth|target|split", re.IGNORECASE)
SIDECARS = 10  # files that share their names with images; fewer may do so by chance
SEARCHED_BYTES = 2**20


def is_table(name: str) -> bool:
    return name.lower().endswith(TABLES)


def candidates(others: Files, images: Files) -> Files:
    """The files that may list images. One that stands beside each image describes that one."""
    possible = {
        name: file
        for name, file in others.items()
        # A competition's sample answers look like labels, and are not.
        if name[-1].lower().endswith(TABLES + OTHERS) and "submission" not in name[-1].lower()
    }
    stems = {splitext(name[-1])[0] for name in images} if len(possible) > SIDECARS else set()
    beside = {name for name in possible if splitext(name[-1])[0] in stems}
    counts = Counter(splitext(name[-1])[1] for name in beside)
    return {
        name: file
        for name, file in possible.items()
        if name not in beside or counts[splitext(name[-1])[1]] <= SIDECARS
    }


def read_tables(name: Name, source: Picture, finder: Finder) -> list[Table]:
    """Empty for a file that is no table and gives no sign of holding labels."""
    suffix, shown = splitext(name[-1])[1].lower(), "/".join(name)

    def names(cell: str) -> bool:
        return bool(finder.images(cell, name) or finder.folders(cell))

    problem = "Metatrail does not read this format. Put its labels as CSV UTF-8 in its place"
    try:
        if suffix in ARROW:
            from metatrail.datasets.sources.own.tables.readers.arrow import (
                read_arrow,
            )  # slow to import

            return read_arrow(name, source)
        if suffix in JSON:
            return read_json(name, source)
        if suffix in TABLES:
            return (read_workbook if suffix in WORKBOOKS else read_text)(name, source, names)
    except UnicodeError:
        problem = f"it is not UTF-8 text. Save it again as {'CSV ' * (suffix in DELIMITED)}UTF-8"
    except (*READ_ERRORS, ValueError, TypeError, csv.Error, CalamineError) as error:
        problem = f"{error}. Save it again"
    if suffix in DELIMITED + WORKBOOKS or _may_hold_labels(name, source, finder):
        raise DataError(f"Cannot read {shown}: {problem}.")
    return []


def _may_hold_labels(name: Name, source: Picture, finder: Finder) -> bool:
    if SAYS_LABELS.search(name[-1]):
        return True
    try:
        with opened(source) as file:
            content = file.read(SEARCHED_BYTES).replace(b"\0", b"")  # which UTF-16 is full of
    except READ_ERRORS:
        return False
    mentioned = set(re.findall(rb"[\w-]{1,200}\.[A-Za-z]{3,4}", content))
    return sum(bool(finder.images(each.decode(), name)) for each in mentioned) > SIDECARS

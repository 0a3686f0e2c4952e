"""Which columns hold the label, the split and the group."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from metatrail.datasets.sources.own.split_names import TEST, TRAIN, VALIDATION, parts_of, words
from metatrail.datasets.sources.own.tables.table import SEVERAL, Columns, called, plain
from metatrail.datasets.specs import Choice, DataError, Reading, some

ONE_HOT = "one-hot"
GROUPS = (
    *("group", "groupid", "patient", "patientid", "subjectid", "lesionid"),
    *("specimenid", "productid", "videoid"),
)
MEANS_LABEL = re.compile(r"(labels?|class|category|target|choices?)(name|id|idx|index|text)?")
HINTS_AT_LABEL = re.compile(r"label|class|categor|species|breed|diagnos|^dx$|type$")
MEASUREMENT = re.compile(r"-?\d*\.\d*[1-9]\d*(e-?\d+)?|\d{4}-\d\d-\d\d[T ]\d.*")
YES, NO = {"1", "1.0", "true", "yes"}, {"0", "0.0", "false", "no"}
MOST_SPLIT_NAMES = 10
MOSTLY = 0.8  # of the rows have one 1, if columns of 0 and 1 are one-hot


def one_hot(columns: Columns) -> Columns:
    """With a single column in place of one for each class."""
    binary = [key for key, cells in columns.items() if _is_binary(cells)]
    if len(binary) < 2:
        return columns
    labels = [
        SEVERAL.join(key for key, cell in zip(binary, row, strict=True) if cell.lower() in YES)
        for row in zip(*(columns[key] for key in binary), strict=True)
    ]
    if sum(bool(label) and SEVERAL not in label for label in labels) < MOSTLY * len(labels):
        return columns
    return {key: cells for key, cells in columns.items() if key not in binary} | {ONE_HOT: labels}


def label_candidates(columns: Columns) -> list[str]:
    """Those whose values repeat, the likeliest first. Of a class's name and number, the name."""

    def rank(key: str) -> tuple[bool, ...]:
        is_number = all(cell.isdecimal() for cell in columns[key][:100])
        return not says_label(key), not hints_at_label(key), is_number

    found: list[str] = []
    for key in sorted(columns, key=rank):
        cells = columns[key]
        values = set(cells) - {""}
        repeats = len(values) < sum(map(bool, cells)) or says_label(key)
        if len(values) > 1 and repeats and not all(map(MEASUREMENT.fullmatch, values)):
            twin = next((k for k in found if go_together(columns[k], cells)), None)
            if twin is None:
                found.append(key)
            elif rank(twin)[-1] and not rank(key)[-1]:
                found[found.index(twin)] = key
    return found


def says_label(key: str) -> bool:
    return bool(MEANS_LABEL.fullmatch(plain(key.rpartition(".")[2])))


def hints_at_label(key: str) -> bool:
    return says_label(key) or bool(HINTS_AT_LABEL.search(plain(key)))


def go_together(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether each value of one always stands beside the same value of the other."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def label_choice(columns: Columns, key: str) -> Choice:
    values = sorted(set(columns[key]) - {""})
    return Choice({"data.label_column": key}, f"{len(values):,} classes: {some(values, 3)}")


def group_column(columns: Columns, reading: Reading) -> str | None:
    if reading.group_column:
        return reading.group_column if reading.group_column in columns else None
    found = called([key for key in columns if key != reading.label_column], GROUPS)
    return found if found and not _names_splits(columns[found]) else None


def split_column(columns: Columns, reading: Reading, table: str) -> str | None:
    if reading.split_column:
        return reading.split_column if reading.split_column in columns else None
    free = [key for key in columns if key != reading.label_column]
    if named := called(free, ["split"]):
        return named
    found = [key for key in free if _names_splits(columns[key])]
    flags = [key for key in free if len(words(key)[0]) == 1 and _is_binary(columns[key])]
    if "split" in reading.drop or (len(found) < 2 and not flags):
        return next(iter(found), None)
    choices = [Choice({"data.split_column": key}, "its splits") for key in found + flags]
    raise DataError(
        f"The splits of {table} may be in the column {' or '.join(found + flags)}.",
        [*choices, reading.dropping("split")],
    )


def parts(key: str, cells: list[str]) -> Callable[[str], int | None]:
    """The part that a cell of a split column stands for. `is_valid` says yes or no to one."""
    if len(named := words(key)[0]) == 1 and _is_binary(cells):
        yes = min(named)
        no = TEST if yes == TRAIN else TRAIN
        return lambda cell: yes if cell.lower() in YES else no
    known = parts_of(set(cells))
    # Beside `train`, the likes of `PublicTest` are held out too.
    held_out = (cell for cell in set(cells) if words(cell)[0] in ({VALIDATION}, {TEST}))
    return (known | {cell: min(words(cell)[0]) for cell in held_out}).get


def _names_splits(cells: list[str]) -> bool:
    """Most of them, so that a slip in one is refused, and does not hide the splits."""
    counts = Counter(filter(None, cells))
    if len(counts) > MOST_SPLIT_NAMES:
        return False
    part_of = parts("", list(counts))
    named = sum(count for cell, count in counts.items() if part_of(cell) is not None)
    return len(set(map(part_of, counts)) - {None}) > 1 and 2 * named > counts.total()


def _is_binary(cells: list[str]) -> bool:
    return bool(cells) and all(cell.lower() in YES or cell.lower() in NO for cell in cells)

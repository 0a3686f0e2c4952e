"""Labels from tables: which column has them, and the rows that they give."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from metatrail.datasets.files.archives import Name
from metatrail.datasets.sources.own.folders.tree import Tree
from metatrail.datasets.sources.own.split_names import TRAIN, parts_of
from metatrail.datasets.sources.own.tables import columns
from metatrail.datasets.sources.own.tables.selection import families, only, rivals
from metatrail.datasets.sources.own.tables.stacks import Stack
from metatrail.datasets.sources.own.tables.table import (
    LABELS,
    SEVERAL,
    Table,
    called,
    is_documented,
)
from metatrail.datasets.sources.own.unlabelled import UNLABELLED
from metatrail.datasets.specs import SKIP, Choice, DataError, Reading, some
from metatrail.datasets.types import LeftOut

HELD_BACK = "labels that are not given out"


class Label(NamedTuple):
    image: Name
    label: str
    domain: str
    task: str


def label_column(stack: Stack, tree: Tree, reading: Reading) -> str | None:
    """None if the tables have no labels, or only repeat the class folders."""
    if reading.label_column:
        return reading.label_column if reading.label_column in stack.columns else None
    first = stack.matches[0]
    if reading.layout or (first.by_folder and columns.HINTS_AT_LABEL.search(first.column.lower())):
        return None
    free = {key: each for key, each in stack.columns.items() if key not in stack.roles.values()}
    documented = called(list(free), LABELS)
    is_plain_table = first.table.name[-1].lower().endswith((".csv", ".tsv", ".parquet"))
    if documented and is_plain_table and is_documented(list(first.table.columns)):
        return documented
    candidates = [documented] if documented else columns.label_candidates(free)
    if not candidates and not tree.choices and (group := stack.roles.get("group")):
        choice = columns.label_choice(stack.columns, group)
        raise DataError(f"{stack} has no labels, unless they are in the column {group}.", [choice])
    hinted = [key for key in candidates if columns.hints_at_label(key)] or candidates
    if not candidates or any(_repeats_folders(stack, key, tree) for key in hinted):
        return None
    certain = [key for key in candidates if columns.says_label(key)] or candidates
    if documented or (len(certain) == 1 and not tree.may_have_labels):
        return certain[0]
    layouts = (replace(tree, asked=each.settings.get("data.layout")) for each in tree.choices)
    confirmed = [
        choice
        for choice, layout in zip(tree.choices, layouts, strict=True)
        if _repeats_folders(stack, candidates[0], layout)
    ]
    if confirmed and len(certain) == 1:
        return certain[0]
    by_column = [columns.label_choice(stack.columns, key) for key in candidates]
    by_folder = [choice for choice in tree.choices if choice not in confirmed]
    place = f"the column {' or '.join(candidates)} of {stack}"
    is_likelier = candidates[0].isdecimal() or columns.hints_at_label(candidates[0])
    raise DataError(
        f"The labels may be in {place}{', or in the names of the folders' * bool(tree.choices)}.",
        confirmed + (by_column + by_folder if is_likelier else by_folder + by_column),
    )


def _repeats_folders(stack: Stack, key: str, tree: Tree) -> bool:
    if tree.is_in_doubt:
        return False
    pairs = [
        (cell, tree.places[name[:-1]].label)
        for cell, found in zip(stack.columns[key], stack.images, strict=True)
        for name in found
        if cell and name[:-1] in tree.places
    ]
    return bool(pairs) and columns.go_together(*zip(*pairs, strict=True))


def read_labels(
    labelled: Mapping[Stack, str], parts: Mapping[Name, int], others: list[Table], reading: Reading
) -> tuple[list[Label], list[LeftOut]]:
    """`others` are the tables that have no labels."""
    tables = [table for stack in labelled for table in stack.tables]
    first: dict[Name, tuple[str, Stack, int]] = {}
    faults: dict[str, list[str]] = defaultdict(list)
    rows, disputed = [], set()
    for stack, key in labelled.items():
        for index, row in _rows(stack, key, parts, faults):
            label, where, at = first.setdefault(row.image, (row.label, stack, index))
            is_one_table = where.table_of(at) is stack.table_of(index)
            if label == row.label:
                rows += [row] if is_one_table else []
                continue
            both = f"{label} in {where.row(at)}, {row.label} in {stack.row(index)}"
            if not (is_one_table or reading.table or reading.unmatched == "skip"):
                cause = f"The tables disagree. {'/'.join(row.image)} is {both}."
                raise DataError(cause, rivals(tables, tables + others))
            disputed.add(row.image)
            faults["several labels"].append(f"{'/'.join(row.image)} ({both})")
    left_out = LeftOut.of("Images without a label", faults.pop(HELD_BACK, []))
    for fault, places in faults.items():
        if reading.unmatched == "refuse":
            raise DataError(
                f"Images with {fault} ({len(places):,}): {some(places)}.\n"
                "Correct or delete these rows.",
                [Choice(SKIP, "leave these images out")],
            )
        left_out += LeftOut.of(f"Images with {fault}", places)
    if not reading.table:
        _refuse_unrelated(labelled, others)
    return [row for row in rows if row.image not in disputed], left_out


def _rows(
    stack: Stack, key: str, parts: Mapping[Name, int], faults: dict[str, list[str]]
) -> Iterator[tuple[int, Label]]:
    """With their indices. Those that cannot be used are added to `faults` instead."""
    labels, domains, tasks = stack.columns[key], stack.cells("domain"), stack.cells("task")
    held_back = _held_back(stack, labels, parts)
    for index, (found, label) in enumerate(zip(stack.images, labels, strict=True)):
        domain, task = (cells[index] if cells else "" for cells in (domains, tasks))
        if index in held_back or UNLABELLED.fullmatch(label):
            faults[HELD_BACK] += ["/".join(name) for name in found]
        elif found and (
            fault := _fault(label, bool(domain or not domains), bool(task or not tasks))
        ):
            faults[fault].append(stack.row(index))
        else:
            yield from ((index, Label(name, label, domain, task)) for name in found)


def _fault(label: str, has_domain: bool, has_task: bool) -> str:
    if SEVERAL in label:
        return "several labels"
    lacking = {"label": bool(label), "domain": has_domain, "task": has_task}
    return next((f"no {column}" for column, is_there in lacking.items() if not is_there), "")


def _held_back(stack: Stack, labels: list[str], parts: Mapping[Name, int]) -> set[int]:
    """The rows of a held-out split that all have one value, such as 0 or -1, in place of labels."""
    by_title, rows = parts_of({table.title for table in stack.tables}), defaultdict(list)
    for index, found in enumerate(stack.images):
        if found:
            rows[parts.get(found[0], by_title.get(stack.table_of(index).title, TRAIN))].append(
                index
            )
    values = {part: {labels[index] for index in indices} for part, indices in rows.items()}
    # Within one table, a split may well have a single one of the classes.
    classes = values.get(TRAIN, set()) - {""} if len(stack.tables) == 1 else set()
    blind = (part for part, held in values.items() if len(held) == 1 and not held <= classes)
    return {index for part in blind if part != TRAIN for index in rows[part]}


def _refuse_unrelated(labelled: Mapping[Stack, str], others: list[Table]) -> None:
    """Tables are joined if they are splits or parts of one, or if one of them has all the rows."""
    listed = {
        each.table: {name for found in each.images for name in found}
        for stack in labelled
        for each in stack.matches
    }
    tables, everything = list(listed), set().union(*listed.values())
    if len(parts_of({table.title for table in tables})) == len(tables):
        return
    sizes = (len(set().union(*map(listed.__getitem__, family))) for family in families(tables))
    if max(sizes) < len(everything):
        together = only(tables + others, "all of them")
        raise DataError(
            f"Several tables label different images: {some(tables)}.",
            [together, *rivals(tables, tables + others)],
        )

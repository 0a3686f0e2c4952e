"""Brings a folder, an archive or a table to one table of path, label, domain, split and group."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from metatrail.datasets.files.archives import Name
from metatrail.datasets.sources.own import unlabelled
from metatrail.datasets.sources.own.contents import Contents, contents, is_excluded
from metatrail.datasets.sources.own.folders.tree import Tree
from metatrail.datasets.sources.own.from_folders import from_folders
from metatrail.datasets.sources.own.from_tables import from_tables
from metatrail.datasets.sources.own.labelled_image import (
    Collection,
    LabelledImage,
    paths,
    respellings,
)
from metatrail.datasets.sources.own.split_names import NO_PART
from metatrail.datasets.sources.own.tables import formats, matching
from metatrail.datasets.sources.own.tables.labels import label_column
from metatrail.datasets.sources.own.tables.matching import Matched, listed
from metatrail.datasets.sources.own.tables.selection import is_chosen, may_be_chosen, only
from metatrail.datasets.sources.own.tables.stacks import Sides, Stack, sides, stacked
from metatrail.datasets.specs import SKIP, Choice, DataError, Reading, some
from metatrail.datasets.types import LeftOut


def read_collection(root: Path, reading: Reading, cache: Path, as_stream: bool) -> Collection:
    found = contents(root.expanduser().absolute(), reading, cache)
    masks = unlabelled.masks(found.images)
    wanted = (name for name in found.images if name not in masks)
    tree = Tree(_without_excluded(wanted, reading), as_stream, reading.layout)
    matches = _matches(found, tree, reading, cache)
    stacks = stacked(matches, reading)
    labelled = {stack: key for stack in stacks if (key := label_column(stack, tree, reading))}
    given = sides(stacks, reading)
    telling = [s for s in stacks if s in labelled or not found.images or _gives_splits(s, given)]
    absent = _absent([each for stack in telling for each in stack.matches], found, tree, reading)
    if labelled:
        collection = from_tables(labelled, stacks, given, found, tree, reading)
    else:
        if not found.images:  # a list of paths, whose folders may be classes
            tree = replace(tree, images=_without_excluded(listed(matches), reading))
        collection = from_folders(tree, given, found, reading)

    in_no_split = [row.picture for row in collection.rows if row.part == NO_PART]
    collection = replace(collection, rows=[row for row in collection.rows if row.part != NO_PART])
    excluded = {n: file for n, file in found.finder.known.items() if is_excluded(n, reading)}
    if reading.exclude and not excluded:
        raise DataError(
            f"data.exclude={some(reading.exclude)} is no folder or image there. Correct it, or "
            "leave it unset."
        )
    used = {row.picture for row in collection.rows}
    tables = {table.name for stack in stacks for table in stack.tables}
    idle = [
        s for s in stacks if not (s in telling or s.cells("group") or s.tables[0] in given.tables)
    ]
    ignored = (name for name, f in found.others.items() if name not in tables and f not in used)
    left_out = [
        *collection.left_out,
        *absent,
        *LeftOut.of("Images of another split than train, val and test", in_no_split),
        *LeftOut.of("Excluded", paths(excluded)),
        *LeftOut.of("Masks", paths(name for name in masks if found.images[name] not in used)),
        *LeftOut.of("Tables that are not used", (t for stack in idle for t in stack.tables)),
        *LeftOut.of("Ignored, as not images", paths(ignored)),
    ]
    if not used - {None}:
        raise DataError(
            f"No labelled image is left. {' '.join(map(str, left_out))}\n"
            "Leave data.unmatched and data.exclude unset."
        )
    return _tidied(replace(collection, left_out=left_out), reading)


def _without_excluded(images: Iterable[Name], reading: Reading) -> list[Name]:
    return [name for name in images if not is_excluded(name, reading)]


def _matches(found: Contents, tree: Tree, reading: Reading, cache: Path) -> list[Matched]:
    patterns = reading.table or ["*"]
    files = [name for name in found.tables if may_be_chosen("/".join(name), patterns)]
    if reading.table not in (None, ["none"]) and not files:
        raise DataError(
            f"data.table={some(patterns)} is none of the files {some(paths(found.tables), 10)}. "
            "Correct it, or leave it unset."
        )
    matches, packed, faults = [], [], []
    for name in files:
        try:
            tables = formats.read_tables(name, found.tables[name], found.finder)
            for table in (each for each in tables if is_chosen(str(each), patterns)):
                if column := matching.embedded_column(table, reading):
                    packed.append((table, column))
                elif match := matching.matched(table, found.finder, reading):
                    matches.append(match)
        except DataError as fault:
            faults.append(fault)
    if faults:
        sound = [each.table for each in matches] + [table for table, _ in packed]
        without = [only(sound, "go on without it")] if sound or tree.choices else []
        raise DataError(faults[0].cause, faults[0].choices or without)
    return matches + matching.matched_inside(packed, found.finder, cache)


def _gives_splits(stack: Stack, given: Sides) -> bool:
    """A list of classes does too, but it may well name more than there are."""
    return not stack.matches[0].by_folder and any(t in given.tables for t in stack.tables)


def _absent(matches: list[Matched], found: Contents, tree: Tree, reading: Reading) -> list[LeftOut]:
    absent = [row for each in matches for row in each.missing]
    if not absent or reading.unmatched == "skip":
        return LeftOut.of("Rows whose file is not there", absent)
    if listed(matches):
        choices = [Choice(SKIP, "leave these rows out")]
    else:
        folder = found.root if found.root.is_dir() else found.root.parent
        choices = matching.likely_folders(matches[0], folder)
        choices += [only([], "take the labels from the folders")] * bool(tree.choices)
    raise DataError(
        f"Files that are listed and are not there ({len(absent):,}): {some(absent)}.\n"
        "Put them in or below the table's folder, or set data.image_folder to where they are.",
        choices,
    )


def _tidied(collection: Collection, reading: Reading) -> Collection:
    """With one spelling of each name, and without the columns that are to be disregarded."""
    rows, blanks = collection.rows, {"part" if key == "split" else key for key in reading.drop}
    names = {name for row in rows for name in (row.label, row.domain, row.task, row.group)}
    spelling = respellings(names)

    def tidy(row: LabelledImage) -> LabelledImage:
        kept = ((key, cell) for key, cell in row._asdict().items() if key not in blanks)
        cells: dict[str, Any] = {key: spelling.get(cell, cell) for key, cell in kept}
        return LabelledImage(**cells)

    if blanks or spelling:
        rows = list(map(tidy, rows))
    return replace(
        collection,
        rows=rows,
        splits_from=collection.splits_from if any(row.part for row in rows) else "",
        groups_from=collection.groups_from if any(row.group for row in rows) else "",
    )

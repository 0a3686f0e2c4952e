"""A collection whose labels are in tables."""

from collections.abc import Mapping

from metatrail.datasets.sources.own import unlabelled
from metatrail.datasets.sources.own.contents import Contents, is_excluded
from metatrail.datasets.sources.own.folders.tree import Tree
from metatrail.datasets.sources.own.from_folders import refuse_unlisted
from metatrail.datasets.sources.own.labelled_image import (
    Collection,
    LabelledImage,
    paths,
)
from metatrail.datasets.sources.own.split_names import TRAIN, folder_parts
from metatrail.datasets.sources.own.tables.labels import read_labels
from metatrail.datasets.sources.own.tables.matching import listed
from metatrail.datasets.sources.own.tables.stacks import Sides, Stack
from metatrail.datasets.specs import Reading, some
from metatrail.datasets.types import LeftOut


def from_tables(
    labelled: Mapping[Stack, str],
    stacks: list[Stack],
    given: Sides,
    found: Contents,
    tree: Tree,
    reading: Reading,
) -> Collection:
    parts, splits_from = given.parts, given.splits_from
    if len(set(parts.values())) < 2:
        named = listed(each for stack in stacks for each in stack.matches)
        by_folder = folder_parts(name[:-1] for name in named)
        if by_folder or set(parts.values()) == {TRAIN} or parts.keys() == named.keys():
            parts = {name: by_folder[name[:-1]] for name in named} if by_folder else {}
            splits_from = "the names of the folders" if by_folder else ""
    others = [table for stack in stacks if stack not in labelled for table in stack.tables]
    labels, left_out = read_labels(labelled, parts, others, reading)

    with_rows = listed(each for stack in labelled for each in stack.matches)
    unlisted = [name for name in tree.images if name not in with_rows]
    folders = {name[:-1] for name in tree.images}
    heaps = (unlabelled.without_classes if tree.choices else unlabelled.held_out)(folders)
    heaps -= {name[:-1] for name in with_rows}
    stray = [n for n in unlisted if n[:-1] not in heaps and given.parts.get(n, TRAIN) == TRAIN]
    refuse_unlisted(stray, some(labelled), tree, reading)

    groups = given.groups | {
        name: "/".join(name[:-1])
        for stack in labelled
        for name in listed(each for each in stack.matches if each.by_folder)
        if name not in given.groups
    }
    rows = [
        LabelledImage(
            found.finder.known[name], label, domain, task, parts.get(name, 0), groups.get(name, "")
        )
        for name, label, domain, task in labels
        if not is_excluded(name, reading)
    ]
    return Collection(
        rows,
        "; ".join(_about(stack, key) for stack, key in labelled.items()),
        splits_from,
        given.groups_from or ("the folders that the table names" if groups else ""),
        left_out + LeftOut.of("Images without a label", paths(unlisted)),
    )


def _about(stack: Stack, label: str) -> str:
    unused = [key for key in stack.columns if key not in (label, *stack.roles.values())]
    but = f" (columns not used: {some(unused, 10)})" if unused else ""
    return f"the column {label} of {stack}{but}"

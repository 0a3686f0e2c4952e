"""A collection whose labels are its folders. Lists beside them may give splits and groups."""

from dataclasses import replace

from metatrail.datasets.files.archives import Name
from metatrail.datasets.sources.own import unlabelled
from metatrail.datasets.sources.own.contents import Contents
from metatrail.datasets.sources.own.folders.tree import Tree
from metatrail.datasets.sources.own.labelled_image import (
    Collection,
    LabelledImage,
    paths,
)
from metatrail.datasets.sources.own.split_names import TRAIN
from metatrail.datasets.sources.own.tables import formats
from metatrail.datasets.sources.own.tables.selection import only
from metatrail.datasets.sources.own.tables.stacks import Sides
from metatrail.datasets.specs import SKIP, Choice, DataError, Reading, some
from metatrail.datasets.types import LeftOut


def from_folders(tree: Tree, given: Sides, found: Contents, reading: Reading) -> Collection:
    unlisted = []
    if TRAIN in given.parts.values() and (tree.is_in_doubt or not tree.has_splits):
        unlisted = [name for name in tree.images if name not in given.parts]
        heaps = unlabelled.without_classes({name[:-1] for name in tree.images})
        wanted = (n for n in unlisted if n[:-1] in tree.places) if tree.asked else unlisted
        refuse_unlisted(
            [n for n in wanted if n[:-1] not in heaps], given.splits_from, tree, reading
        )
        tree = replace(tree, images=[name for name in tree.images if name in given.parts])
    if tree.layout is None:
        raise _no_labels(tree, found)
    rows, unplaced = [], []
    for name in tree.images:
        if place := tree.places.get(name[:-1]):
            part, group = given.parts.get(name, place.part), given.groups.get(name, place.group)
            picture = found.finder.known[name]
            rows.append(LabelledImage(picture, place.label, place.domain, "", part, group))
        else:
            unplaced.append(name)
    # A folder of tables or of images that are left out is no class that has gone empty.
    occupied = [*found.images, *(name for name in found.others if formats.is_table(name[-1]))]
    taken = unlabelled.children({(*name[:-1], "") for name in occupied})
    empty = tree.empty_classes(folder for folder in found.folders if folder not in taken)
    rows += [LabelledImage(None, each.label, each.domain, "", each.part) for each in empty]
    by_name = "the names of the folders"
    return Collection(
        rows,
        f"{by_name} in {found.root.name}, as {'/'.join(tree.layout)}/IMAGE",
        given.splits_from or (by_name if tree.has_splits else ""),
        given.groups_from or (by_name if any(row.group for row in rows) else ""),
        LeftOut.of("Images in no class folder", paths(unplaced))
        + LeftOut.of("Images in no split's list", paths(unlisted)),
    )


def _no_labels(tree: Tree, found: Contents) -> DataError:
    if tree.images:
        cause = f"The images are in no class folders, or all in one: {some(paths(tree.images), 3)}."
    elif found.root.is_file() and not found.others:
        cause = f"{found.root} lists no images."
    else:
        only_these = f", only {some(paths(found.others))}" if found.others else ""
        cause = f"{found.root} holds no images{only_these}."
    return DataError(
        f"{cause}\nPut the images into a folder for each of 2 or more classes, or give them a "
        "table with the columns path and label.",
        found.archives[:10],
    )


def refuse_unlisted(unlisted: list[Name], tables: str, tree: Tree, reading: Reading) -> None:
    if unlisted and reading.unmatched == "refuse" and not reading.table:
        raise DataError(
            f"Images that are not in {tables} ({len(unlisted):,}): {some(paths(unlisted))}.",
            [Choice(SKIP, "leave them out")]
            + [only([], "take labels and splits from the folders alone")] * bool(tree.choices),
        )

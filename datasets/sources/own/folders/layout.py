"""What `data.layout` says: the meaning of each level of folders, as in `SPLIT/CLASS/GROUP`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from metatrail.datasets.files.archives import Name
from metatrail.datasets.sources.own.labelled_image import composed
from metatrail.datasets.sources.own.split_names import parts_of
from metatrail.datasets.sources.own.unlabelled import IMAGE_FOLDER
from metatrail.datasets.specs import DataError

CLASS, NESTED, SPLIT, DOMAIN, FAMILY, GROUP, ANY = ROLES = (
    *("CLASS", "NESTED", "SPLIT", "DOMAIN", "FAMILY", "GROUP", "ANY"),
)

Layout = tuple[str, ...]
"""A role for each level, or the name that a folder must have there. Deeper levels are pooled."""


class Place(NamedTuple):
    label: str
    domain: str
    part: int
    group: str


def parsed(text: str) -> Layout:
    layout = tuple(text.removesuffix("/IMAGE").strip("/").split("/"))
    if not {CLASS, NESTED} & set(layout) or NESTED in layout[:-1]:
        raise DataError(
            f"data.layout={text} needs a level that is {CLASS}, or a last one that is {NESTED}, "
            "in capitals. Leave it unset to see the layouts that fit."
        )
    return layout


def places(layout: Layout, folders: Iterable[Name]) -> dict[Name, Place]:
    """For those of the folders that fit."""
    named = [(level, composed(name)) for level, name in enumerate(layout) if name not in ROLES]
    fitting = [
        folder
        for folder in folders
        if len(folder) >= len(layout) and all(composed(folder[i]) == name for i, name in named)
    ]
    parts = dict.fromkeys(fitting, 0)
    if SPLIT in layout:
        level = layout.index(SPLIT)
        known = parts_of({folder[level] for folder in fitting})
        parts = {folder: known[folder[level]] for folder in fitting if folder[level] in known}

    def names(folder: Name, *roles: str) -> Name:
        return tuple(name for name, role in zip(folder, layout, strict=False) if role in roles)

    def nested(folder: Name) -> Name:
        below = folder[len(layout) - 1 :] if NESTED in layout else ()
        return below[:-1] if len(below) > 1 and IMAGE_FOLDER.fullmatch(below[-1]) else below

    paths = {folder: names(folder, FAMILY, CLASS) + nested(folder) for folder in parts}
    labels = {path: "/".join(path) for path in paths.values()}
    if NESTED in layout and _leaves_tell_apart({(paths[f], part) for f, part in parts.items()}):
        labels = {path: path[-1] for path in labels}
    return {
        folder: Place(
            labels[paths[folder]],
            "/".join(names(folder, DOMAIN, FAMILY)),
            part,
            "/".join(names(folder, GROUP)),
        )
        for folder, part in parts.items()
    }


def _leaves_tell_apart(classes: set[tuple[Name, int]]) -> bool:
    """Whether nested classes can go by their own folders' names.

    Namesakes are one class if they are in different splits and one only lacks a level of the other.
    """
    by_leaf = defaultdict(list)
    for path, part in classes:
        by_leaf[path[-1]].append((path, part))
    for namesakes in by_leaf.values():
        paths, parts = zip(*namesakes, strict=True)
        longest = set(max(paths, key=len))
        if len(set(parts)) < len(parts) or not all(map(longest.issuperset, paths)):
            return False
    return True

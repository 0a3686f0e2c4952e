"""Leaves one of each group of near-copies, so that no picture is in two splits or on both sides
of an episode."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metatrail.datasets.files.archives import some
from metatrail.datasets.files.similarity import Thumbnails, copy_groups
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import ImageClass, Picture

MOST_DISPUTED = 0.05  # of the images; leaving out more would make the classes look easier
KEEP = "If they are distinct images that differ in fine detail alone, set data.near_copies=keep."


class Distinct(NamedTuple):
    classes: list[ImageClass[int]]
    note: str  # empty if there were no near-copies; it names no file, as it travels with models
    facts: list[str]


def without_near_copies(
    classes: Sequence[ImageClass[int]], thumbnails: Thumbnails, pictures: Sequence[Picture]
) -> Distinct:
    """A row is an index into `thumbnails` and `pictures`."""
    labels, parts = np.zeros((2, len(pictures)), np.intp)
    numbers: dict[str, int] = {}
    for each in classes:
        for part, rows in enumerate(each.parts):
            labels[list(rows)] = numbers.setdefault(each.name, len(numbers))
            parts[list(rows)] = part
    members = defaultdict(list)
    for row, group in enumerate(copy_groups(thumbnails, labels).tolist()):
        members[group].append(row)

    copies, disputed, pairs, disputes = set(), set(), [], []
    for group in (group for group in members.values() if len(group) > 1):
        # The one that stays is on the test side, if the user put any there, and the sharpest.
        first, *others = sorted(group, key=lambda row: (-parts[row], -int(thumbnails["side"][row])))
        if rivals := [row for row in others if labels[row] != labels[first]]:
            disputed |= set(group)
            disputes.append(f"{pictures[rivals[0]]} ~ {pictures[first]}")
        else:
            copies |= set(others)
            pairs += [f"{pictures[row]} ~ {pictures[first]}" for row in others]
    if len(disputed) > MOST_DISPUTED * len(pictures):
        raise DataError(
            f"{len(disputed):,} of {len(pictures):,} images are near-copies of images in other "
            f"classes: {some(sorted(disputes))}.\nAn image has one label: delete the wrong ones. "
            f"{KEEP}"
        )

    left_out, facts = copies | disputed, []
    if not left_out:
        return Distinct(list(classes), "", ["No image is a near-copy of another."])
    if copies:
        facts.append(f"Near-copies, each used once ({len(copies):,}): {some(sorted(pairs), 10)}.")
    if disputed:
        facts.append(
            f"Near-copies under different labels, all left out ({len(disputed):,}): "
            f"{some(sorted(disputes), 10)}."
        )
    kept = [each.map(lambda rows: [row for row in rows if row not in left_out]) for each in classes]
    note = f"{len(left_out):,} of {len(pictures):,} images are near-copies, and are left out."
    return Distinct(kept, note, facts)

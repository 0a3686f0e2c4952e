"""Leaves one of each group of near-copies, so that no picture is in two splits or on both sides
of an episode."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metatrail.datasets.files.named_copies import named_copies
from metatrail.datasets.files.similarity import Thumbnails, copy_groups, linked
from metatrail.datasets.specs import Choice, DataError, some
from metatrail.datasets.types import ImageClass, LeftOut, Picture

MOST_DISPUTED = 0.05  # of the images; leaving out more would make the classes look easier
KEEP = Choice({"data.near_copies": "keep"}, "if they are distinct and differ in fine detail")


class Distinct(NamedTuple):
    classes: list[ImageClass[int]]
    note: str  # empty if there were no near-copies; it names no file, as it travels with models
    left_out: list[LeftOut]


def without_near_copies(
    classes: Sequence[ImageClass[int]],
    thumbnails: Thumbnails,
    pictures: Sequence[Picture],
    cache: Path,
) -> Distinct:
    """A row is an index into `thumbnails` and `pictures`."""
    labels, parts = np.zeros((2, len(pictures)), np.intp)
    numbers: dict[str, int] = {}
    for each in classes:
        for part, rows in enumerate(each.parts):
            labels[list(rows)] = numbers.setdefault(each.name, len(numbers))
            parts[list(rows)] = part
    alike = copy_groups(thumbnails, labels, cache)
    named = np.array(list(named_copies(pictures, labels.tolist())), np.intp).reshape(-1, 2)
    # A copy that only its name gives away may be turned or distorted, so its source is better.
    edited = set(named[alike[named[:, 0]] != alike[named[:, 1]], 0].tolist())
    members = defaultdict(list)
    for row, group in enumerate(linked(alike, named).tolist()):
        members[group].append(row)

    copies, disputed, pairs, disputes = set(), set(), [], []
    for group in (group for group in members.values() if len(group) > 1):
        # The one that stays is on the test side, if the user put any there, and the sharpest.
        first, *others = sorted(
            group, key=lambda row: (-parts[row], row in edited, -int(thumbnails["side"][row]))
        )
        if rivals := [row for row in others if labels[row] != labels[first]]:
            disputed |= set(group)
            disputes += [f"{pictures[row]} ~ {pictures[first]}" for row in others]
            disputes.append(f"{pictures[first]} ~ {pictures[rivals[0]]}")
        else:
            copies |= set(others)
            pairs += [f"{pictures[row]} ~ {pictures[first]}" for row in others]
    if len(disputed) > MOST_DISPUTED * len(pictures):
        raise DataError(
            f"{len(disputed):,} of {len(pictures):,} images are near-copies of images in other "
            f"classes: {some(sorted(disputes))}.\nAn image has one label: delete the wrong ones.",
            [KEEP],
        )

    unused = copies | disputed
    kept = [each.map(lambda rows: [row for row in rows if row not in unused]) for each in classes]
    note = f"{len(unused):,} of {len(pictures):,} images are near-copies, and are left out."
    left_out = LeftOut.of("Near-copies, each used once", sorted(pairs))
    left_out += LeftOut.of("Near-copies under different labels, all left out", sorted(disputes))
    return Distinct(kept, note if unused else "", left_out)

"""One labelled image of a user's own, whether a folder or a table gave the label."""

from typing import NamedTuple

from metatrail.datasets.types import Picture

# What people call the parts of an `ImageClass`.
PARTS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}


class LabelledImage(NamedTuple):
    picture: Picture | None  # None stands for a class folder without images
    label: str
    domain: str = ""
    task: str = ""
    part: int = 0

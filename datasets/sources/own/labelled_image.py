"""A row of the one table to which every source of a user's images is brought."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from metatrail.datasets.files.archives import Name
from metatrail.datasets.types import LeftOut, Picture


class LabelledImage(NamedTuple):
    picture: Picture | None  # None stands for a class folder without images
    label: str
    domain: str = ""
    task: str = ""
    part: int = 0  # of an `ImageClass`: training, validation or test
    group: str = ""


@dataclass(frozen=True)
class Collection:
    rows: list[LabelledImage]
    # Where each came from, in words.
    labels_from: str
    splits_from: str = ""
    groups_from: str = ""
    left_out: list[LeftOut] = field(default_factory=list)


def composed(text: str) -> str:
    """macOS stores an accent as a character of its own, and keyboards do not."""
    return unicodedata.normalize("NFC", text)


def respellings(names: Iterable[str]) -> dict[str, str]:
    """One spelling for each name that occurs with its accents both composed and apart."""
    distinct = set(names)
    counts = Counter(map(composed, distinct))
    return {name: composed(name) for name in distinct if counts[composed(name)] > 1}


def paths(names: Iterable[Name]) -> list[str]:
    return sorted("/".join(name) for name in names)

"""The records that pass from a source, through the shards, to the trials."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets.specs import DataSpec, Kind

Place = Path | str  # on this machine, or an address in S3
EXAMPLES = 5  # of what is left out


class Span(NamedTuple):
    """The values in an image of over 8 bits."""

    kind: str  # `integer` or `float`
    low: float
    high: float


class Picture(NamedTuple):
    """Where one image lies. Once it has a digest, that alone is its identity."""

    path: str  # a file, or the zip that holds it
    member: str = ""  # its name inside the zip
    digest: str = ""
    box: tuple[int, ...] = ()  # the part to keep: left, top, right, bottom
    pixels: bytes = b""  # a square grey image, for data sets that come as one array
    group: str = ""  # such as its patient, whose images stay on one side of a split
    span: Span | None = None
    content: bytes = b""  # the file itself, on its way to a node that does not have it

    def __str__(self) -> str:
        return f"{self.member} in {Path(self.path).name}" if self.member else self.path


class ImageClass[Item](NamedTuple):
    """One class: its pictures in a listing, its rows once they are decoded.

    In a stream a class has all three parts, and a final run trains on the first two.
    A few-shot class has one part.
    """

    name: str
    train: Sequence[Item] = ()
    validation: Sequence[Item] = ()
    test: Sequence[Item] = ()
    domain: str = ""
    task: str = ""  # empty when the seed cuts the domain's classes into tasks
    transform: str = ""  # a filter, turn or colouring: see sharding/transforms.py

    @property
    def parts(self) -> tuple[Sequence[Item], Sequence[Item], Sequence[Item]]:
        return self.train, self.validation, self.test

    @property
    def title(self) -> str:
        return "/".join(filter(None, (self.task or self.domain, self.name)))

    def map[Other](
        self, change: Callable[[Sequence[Item]], Sequence[Other]]
    ) -> "ImageClass[Other]":
        train, validation, test = map(change, self.parts)
        return ImageClass(
            self.name, train, validation, test, self.domain, self.task, self.transform
        )


@dataclass(frozen=True)
class LeftOut:
    """Files or rows that a run does not use, and why."""

    reason: str
    count: int
    examples: list[str]

    @classmethod
    def of(cls, reason: str, names: Iterable[object]) -> list["LeftOut"]:
        """One, or none if there are no names."""
        listed = list(names)
        return [cls(reason, len(listed), list(map(str, listed[:EXAMPLES])))] if listed else []

    def __str__(self) -> str:
        more = f" and {self.count - EXAMPLES:,} more" if self.count > EXAMPLES else ""
        return f"{self.reason} ({self.count:,}): {', '.join(self.examples)}{more}."


@dataclass(frozen=True)
class Request:
    """All that a source is told."""

    spec: DataSpec
    kind: Kind
    data_root: Place | None
    images: Path | None
    cache: Path


@dataclass(frozen=True)
class Listing:
    """What a source found, and the settings that suit it where the experiment gives none."""

    classes: list[ImageClass[Picture]]
    size: int = 84
    grey: bool = False
    invert: bool = False
    test_ways: tuple[int, ...] = (5, 10)
    queries: int | None = 15  # None: as many as there are shots
    ordered: bool = False  # the tasks keep their order for every seed
    own: bool = False  # a user's images. They are split once near-copies are out
    notes: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    labels_from: str = ""  # in words, for a user's images
    splits_from: str = ""  # empty if the user gave none
    groups_from: str = ""


class Rows(Protocol):
    """What is asked of a data set's inputs. An array has it, and so have mapped shards."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> NDArray[Any]: ...

    def __array__(self) -> NDArray[Any]: ...


@dataclass(frozen=True, eq=False)
class Data:
    """A decoded data set, shared read-only among the trials."""

    inputs: Rows  # uint8 [n, height, width, channels], or float32 [n, features]
    classes: list[ImageClass[int]]
    ordered: bool = False
    shared_labels: bool = False
    regression: bool = False
    groups: Sequence[int] = ()  # for each row, if any images share one

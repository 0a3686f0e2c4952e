"""The records that pass from a source, through the shards, to the trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from metatrail.datasets.specs import DataSpec, Kind

Item = TypeVar("Item")
Other = TypeVar("Other")


class Picture(NamedTuple):
    """Where one image lies. Once it has a digest, that alone is its identity."""

    path: str  # a file, or the zip that holds it
    member: str = ""  # its name inside the zip
    digest: str = ""
    box: tuple[int, ...] = ()  # the part to keep: left, top, right, bottom
    pixels: bytes = b""  # a square grey image, for data sets that come as one array

    def __str__(self) -> str:
        return f"{self.member} in {Path(self.path).name}" if self.member else self.path


class ImageClass(NamedTuple, Generic[Item]):
    """One class: its pictures in a listing, its rows in a shard.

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

    def map(self, change: Callable[[Sequence[Item]], Sequence[Other]]) -> "ImageClass[Other]":
        train, validation, test = map(change, self.parts)
        return ImageClass(
            self.name, train, validation, test, self.domain, self.task, self.transform
        )


@dataclass(frozen=True)
class Request:
    """All that a source is told."""

    spec: DataSpec
    kind: Kind
    data_root: Path | None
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
    own: bool = False  # a user's images. A stream of them is split once near-copies are out
    notes: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Data:
    """A decoded data set, shared read-only among the trials."""

    inputs: NDArray[Any]  # uint8 [n, height, width, channels], or float32 [n, features]
    classes: list[ImageClass[int]]
    ordered: bool = False
    shared_labels: bool = False
    regression: bool = False

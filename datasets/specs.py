"""What an experiment asks of its data. Light enough to import before a config is accepted."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt

Kind = Literal["online", "few_shot"]
Split = Literal["validation", "test"]


class DataError(Exception):
    """Data that cannot be used. The message names the cause and the fix."""


class Shape(NamedTuple):
    """The size of a few-shot task. In regression, `ways` counts outputs and `shots` points."""

    ways: int
    shots: int

    def __str__(self) -> str:
        return f"{self.ways}w{self.shots}s"


class DataSpec(BaseModel):
    """The `data` section of an experiment. It holds no path, since a trial's id hashes it."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    source: str
    size: PositiveInt | None = None  # side of an image in pixels; None is the source's own choice
    ways: PositiveInt | None = None  # None: derived from the data
    backbone: str | None = None  # a pretrained model whose frozen features replace the pixels
    near_copies: Literal["once", "keep"] = "once"  # among a user's own images
    # Online streams
    tasks: PositiveInt | None = None  # the first so many tasks; None is all
    samples: PositiveInt | None = None  # training images of a task; None is all
    # Few-shot episodes
    shots: PositiveInt | None = None
    queries: PositiveInt | None = None  # for each class
    test_ways: list[PositiveInt] | None = None
    test_shots: list[PositiveInt] | None = None  # None: the same as `shots`

"""What an experiment asks of its data. Light enough to import before a config is accepted."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, field_validator

Kind = Literal["online", "few_shot"]
Split = Literal["validation", "test"]
Levels = list[float] | Literal["each"] | None
SKIP = {"data.unmatched": "skip"}


class Choice(NamedTuple):
    """Settings that answer a refusal."""

    settings: Mapping[str, str]
    meaning: str

    @property
    def typed(self) -> str:
        """As a shell takes it."""
        return " ".join(
            f"{key}={value if re.fullmatch(r'[][A-Za-z0-9_.,/+-]+', value) else shlex.quote(value)}"
            for key, value in self.settings.items()
        )


class DataError(Exception):
    """Data that cannot be used. The message names the cause and the fix."""

    def __init__(self, cause: str, choices: Sequence[Choice] = ()) -> None:
        super().__init__(cause)
        self.cause, self.choices = cause, list(choices)

    def __str__(self) -> str:
        if not self.choices:
            return self.cause
        heading = "Add to the command:" if len(self.choices) == 1 else "Add one of these:"
        lines = (f"  {choice.typed}   # {choice.meaning}" for choice in self.choices)
        return "\n".join([self.cause, heading, *lines])


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few of many things, for a message."""
    listed = list(names)
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(map(str, listed[:most])) + more


class Shape(NamedTuple):
    """The size of a few-shot task. In regression, `ways` counts outputs and `shots` points."""

    ways: int
    shots: int

    def __str__(self) -> str:
        return f"{self.ways}w{self.shots}s"


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    """A column without a header goes by its number."""
    return str(value) if isinstance(value, int) else value


Column = Annotated[str | None, BeforeValidator(_as_text)]
Patterns = Annotated[list[str] | None, BeforeValidator(_as_list)]
Droppable = list[Literal["split", "group", "domain", "task"]]


class Reading(BaseModel):
    """How a user's own images are read, where the files leave a doubt.

    None of it is stored with a trial, whose fingerprint covers the images that result.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    layout: str | None = Field(default=None, exclude=True)  # what each level of folders is
    table: Patterns = Field(default=None, exclude=True)
    exclude: Patterns = Field(default=None, exclude=True)  # folders and files
    image_folder: str | None = Field(default=None, exclude=True)
    path_column: Column = Field(default=None, exclude=True)
    label_column: Column = Field(default=None, exclude=True)
    split_column: Column = Field(default=None, exclude=True)
    group_column: Column = Field(default=None, exclude=True)
    unmatched: Literal["refuse", "skip"] = Field(default="refuse", exclude=True)
    drop: Annotated[Droppable, BeforeValidator(_as_list)] = Field(default=[], exclude=True)
    min_images: PositiveInt | None = Field(default=None, exclude=True)  # of a class
    levels: Levels = Field(default=None, exclude=True)  # black and white, in images of over 8 bits

    @field_validator("levels", mode="plain")
    @classmethod
    def _black_below_white(cls, levels: Any) -> Any:
        match levels:
            case None | "each":
                return levels
            case [int() | float() as black, int() | float() as white] if black < white:
                return [black, white]
        raise ValueError("should be each or [BLACK,WHITE], with BLACK the lower")

    def dropping(self, *columns: str) -> Choice:
        dropped = [*self.drop, *columns]
        value = f"[{','.join(dropped)}]" if len(dropped) > 1 else dropped[0]
        meaning = {
            "split": "disregard your splits, and have the images split for you",
            "group": "disregard the groups, whose images may then lie on both sides of a split",
        }
        return Choice({"data.drop": value}, meaning.get(columns[0], f"disregard the {columns[0]}s"))


class DataSpec(Reading):
    """The `data` section of an experiment."""

    source: str
    size: PositiveInt | None = None  # side of an image in pixels; None is the source's own choice
    ways: PositiveInt | None = None  # None: derived from the data
    backbone: str | None = None  # a pretrained model whose frozen features replace the pixels
    near_copies: Literal["once", "keep"] = "once"  # among a user's own images
    # Online streams
    tasks: PositiveInt | None = None  # the first so many tasks; None is all
    samples: PositiveInt | None = None  # training images of a task; None is all
    in_turn: PositiveInt | None = None  # domains come in turn, each for so many tasks
    # Few-shot episodes
    shots: PositiveInt | None = None
    queries: PositiveInt | None = None  # for each class
    test_ways: list[PositiveInt] | None = None
    test_shots: list[PositiveInt] | None = None  # None: the same as `shots`
    within_alphabet: bool = False  # Omniglot: each episode's characters are of one alphabet

    def as_stored(self) -> "DataSpec":
        """Without how the files were read, which may name paths and changes no trial."""
        return DataSpec(**self.model_dump())

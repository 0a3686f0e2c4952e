"""What a checked config holds. The sections that a trial stores are in storage/schema.py."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, ValidationError

from metatrail.datasets.cache import default_cache
from metatrail.datasets.specs import DataSpec, Kind
from metatrail.orchestrator.config.learners import LearnerConfig
from metatrail.orchestrator.config.overrides import grid_advice
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.storage.schema import (
    FewShotTraining,
    GridCell,
    NetworkSpec,
    OnlineTraining,
    title_of,
)

MOST_TRIALS, MOST_SEEDS = 10_000, 1_000


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Search(Section):
    method: Literal["climb", "sobol", "grid", "optuna"]
    trials: Annotated[int, Field(ge=1, le=MOST_TRIALS)] | None  # None: the whole grid
    rungs: list[Annotated[float, Field(gt=0, lt=1)]]
    keep: Annotated[float, Field(gt=0, le=1)]
    cooldown: Annotated[float, Field(ge=0, le=0.5)]
    points: Annotated[int, Field(ge=2, le=100)]


class Repeats(Section):
    seeds: Annotated[int, Field(ge=1, le=MOST_SEEDS)]


class Running(Section):
    """Where and how a sweep runs. Nothing here changes a result."""

    out: str | None = None
    data_root: str | None = None
    images: str | None = None
    cache: str | None = None
    tracking_uri: str | None = None
    gpus_per_trial: Annotated[float, Field(ge=0, le=1)] | None = None
    gpu_gib: PositiveFloat | None = None
    cpus_per_trial: Annotated[int, Field(ge=1)] | None = None
    workers: NonNegativeInt | None = None  # 0: trials run in the driver's process
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30.0
    stall_seconds: PositiveFloat = 1800.0
    wait_seconds: PositiveFloat = 900.0
    retries: NonNegativeInt = 2
    on_code_change: Literal["stop", "keep", "redo"] = "stop"


class Setting(NamedTuple):
    value: Any
    source: str


@dataclass(frozen=True)
class ExperimentConfig:
    stem: str  # of its file
    kind: Kind
    note: str
    data: DataSpec
    network: NetworkSpec
    training: OnlineTraining | FewShotTraining
    search: Search
    seeds: int
    learners: list[LearnerConfig]
    recipe: str
    settings: dict[str, Setting]  # every value, by its dotted key
    layers: list[str]  # the sources that apply, the weakest first
    most_tasks: int | None  # the budget's limit on a stream whose length nobody has set
    pretraining: "ExperimentConfig | None" = None
    grid: GridCell = field(default_factory=dict)

    @property
    def name(self) -> str:
        """No other experiment of the sweep has it."""
        return title_of(self.stem, self.grid)

    @property
    def description(self) -> str:
        return f"Settings of {self.name}, the last winning: {', '.join(self.layers)}"


@dataclass(frozen=True)
class Config:
    name: str
    budget: str
    overrides: list[str]  # as typed, without credentials
    running: Running
    sources: dict[str, str]  # of the settings in `running` that are not defaults
    experiments: list[ExperimentConfig]

    @property
    def out(self) -> str:
        """A folder, or an address in S3."""
        given = self.running.out or f"runs/{self.name}"
        # Ray deletes a job's working directory after the job.
        start = Path.home() if "runtime_resources" in Path.cwd().parts else Path()
        return given if "://" in given else str(start / Path(given).expanduser())

    @property
    def cache(self) -> Path:
        return Path(self.running.cache or default_cache()).expanduser().resolve()


def validated[Model: BaseModel](model: type[Model], values: dict[str, Any], prefix: str) -> Model:
    try:
        return model.model_validate(values, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        key = f"{prefix}{first['loc'][0]}"
        problem = first["msg"].replace("Input should", "should").removeprefix("Value error, ")
        advice = "" if model is Running else grid_advice(key, first["input"])
        raise Refusal(f"{key} {problem}, not {first['input']!r}.{advice}") from None

"""The stored format: what a trial is asked to do, what it has done, and how a sweep is made up.

A new field needs a default and a new `FORMAT`, which an older release then declines to read.
A change that old files do not satisfy needs a migration too.
"""

import json
import re
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from metatrail.datasets.files.archives import short_hash
from metatrail.datasets.specs import DataSpec, Kind

FORMAT = 2
FEW_SHOT_POINTS = 8

Value = bool | int | float | str
Options = dict[str, Value]
"""Fields of a learner, by name."""

GridCell = dict[str, str]
"""A value for each axis of a grid, both as they would be typed."""

Phase = Literal["stage", "search", "final"]
Status = Literal["running", "paused", "stopped", "done", "diverged", "failed"]
"""`paused` waits at a rung or was interrupted; `stopped` lost at one; `failed` raised or died."""


def cell_text(cell: GridCell) -> str:
    return " ".join(f"{key}={value}" for key, value in cell.items())


def title_of(experiment: str, cell: GridCell) -> str:
    """Such as `omniglot shots=1 network.width=32`."""
    rest = {key: x for key, x in cell.items() if (key, x) != ("experiment", experiment)}
    return f"{experiment} {cell_text(rest)}".strip()


def as_file_name(text: str) -> str:
    """Text that loses more than its spaces and equals signs gets a hash, to stay distinct."""
    spelt = text.replace(" ", "-").replace("=", "_")
    plain = re.sub(r"[^\w.-]", "_", spelt, flags=re.ASCII)[:100]
    return plain if plain == spelt else f"{plain}-{short_hash(text)[:6]}"


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")


class NetworkSpec(Record):
    width: PositiveInt
    depth: PositiveInt
    smoothing: Annotated[float, Field(ge=0, lt=1)]
    transductive: bool
    blocks: list[PositiveInt] = []
    unpooled: NonNegativeInt = 0
    jitter: Annotated[float, Field(ge=0, le=0.4)] = 0.0  # from 0.5 on, a map could flatten an image
    mirror: bool = False
    colour: Annotated[float, Field(ge=0, le=0.8)] = 0.0  # at 1, an image could turn black
    views: Annotated[int, Field(ge=1, le=9)] = 1
    optimiser: Literal["adam", "muon"] = "adam"
    running_statistics: bool = False
    members: Annotated[int, Field(ge=1, le=32)] = 1
    body: str = "conv"  # one of ours, or the name of a user's file
    source: str = ""  # the text of that file; it runs when the network is built

    @property
    def is_users_own(self) -> bool:
        return bool(self.source) or self.body.endswith(".py")

    def shown(self) -> dict[str, Any]:
        """The settings that apply, with a hash in place of a file's text."""
        if not self.is_users_own:
            return self.model_dump(exclude={"source"})
        found = self.model_dump(exclude={"source", "width", "depth", "unpooled"})
        return found | {"body": f"{self.body} {short_hash(self.source)[:8]}"}


class OnlineTraining(Record):
    batch_size: PositiveInt
    finetune_steps: PositiveInt
    finetune_batch_size: PositiveInt
    sample_ladder: list[PositiveInt]  # sizes at which to ask whether a task reaches 90%
    reviews: NonNegativeInt = 2  # times that a final run scores all its tasks so far again


class FewShotTraining(Record):
    steps: PositiveInt
    meta_batch: PositiveInt
    schedule: Literal["cosine", "constant"]
    validation_episodes: PositiveInt
    test_episodes: PositiveInt
    variant_episodes: NonNegativeInt


class DataFacts(Record):
    """What a learner needs to know of the data, and what identifies it."""

    spec: DataSpec
    fingerprint: str
    input_shape: list[int]
    outputs: int
    classes: int
    shared_labels: bool
    regression: bool


class LearnerSpec(Record):
    name: str
    target: str  # the class, as `module.Class` or `file.py:Class`
    options: Options
    annealed: list[str] = []  # rates that follow the schedule
    test_grid: list[Options] = []  # ways to adapt at test time, chosen on validation classes
    variants: dict[str, Options] = {}  # departures that final runs also score

    @property
    def is_users_own(self) -> bool:
        return ":" in self.target


class TrialSpec(Record):
    """Everything that decides a trial's result, apart from the code."""

    model_config = ConfigDict(frozen=True)

    experiment: str
    kind: Kind
    phase: Phase
    seed: int
    learner: LearnerSpec
    network: NetworkSpec
    training: OnlineTraining | FewShotTraining
    data: DataFacts
    pretrained: str | None = None  # id of the stage whose weights start every block
    cooldowns: dict[int, int] = {}  # by rung: steps that a copy takes before it is scored

    @cached_property
    def id(self) -> str:
        """Defaults are left out, so that a field added later does not change old ids."""
        content = json.dumps(self.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        return short_hash(content)[:16]

    @property
    def steps(self) -> int:
        """Meta-batches, or tasks of the stream."""
        if isinstance(self.training, FewShotTraining):
            return self.training.steps
        assert self.data.spec.tasks is not None
        return self.data.spec.tasks

    @property
    def is_annealed(self) -> bool:
        cosine = isinstance(self.training, FewShotTraining) and self.training.schedule == "cosine"
        return cosine and bool(self.learner.annealed)

    @property
    def milestones(self) -> list[int]:
        """The steps that add a point to the curve."""
        points = self.steps if self.kind == "online" else FEW_SHOT_POINTS
        return sorted({-(-self.steps * n // points) for n in range(1, points + 1)})


class Point(Record):
    """One point of a learning curve."""

    step: int  # counts from 1
    time_ms: int  # when it was first reached
    score: float  # what a search maximises: mean accuracy in percent, or minus the mean MSE
    metrics: dict[str, float]


class Result(Record):
    """One final test measurement of one seed."""

    variant: str  # empty, or a departure such as `head=random`
    setting: str  # `overall`, a domain, or a shape such as `20w1s`
    metric: str
    values: list[float]  # by task or episode, which are the same for all learners under one seed
    chosen: Options = {}  # the entry of the test grid that won on validation classes
    correct: list[str] = []  # for a stream's overall accuracy: by task, a 1 or 0 for each test row


class Embedding(Record):
    """Features of some test images, reduced to their main components, for a t-SNE picture."""

    points: list[list[float]]
    labels: list[int]


class Progress(Record):
    step: int = 0
    seconds: float = 0.0  # learning and adapting as the protocol asks, without extra measurements
    wall_seconds: float = 0.0  # with them
    gradients: int = 0  # gradient evaluations within `seconds`, one for each task in each pass
    curve: list[Point] = []
    results: list[Result] = []
    task_names: list[str] = []  # online, in the stream's order
    task_domains: list[str] = []  # empty strings if the stream has a single domain
    test_rows: list[list[int]] = []  # by task, in a final run: which images it was scored on
    reviews: dict[int, list[float]] = {}  # after so many tasks: the accuracy on each of them
    pathways: list[list[int]] = []  # by task, then layer; only for learners with a block graph
    embedding: Embedding | None = None
    outcome: Literal["done", "diverged"] | None = None

    def score_at(self, step: int) -> float | None:
        return next((point.score for point in reversed(self.curve) if point.step == step), None)


class Checkpoint(Record):
    file: Annotated[str, Field(pattern=r"^[0-9a-f]+\.safetensors$")]
    sha256: str


class Trial(Record):
    id: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]
    spec: TrialSpec
    created_ms: int  # with `id`, tells a redone trial from the one that it replaced
    updated_ms: int
    code: str  # hash of the source that began it
    kept_under: list[str] = []  # later hashes under which the user chose to keep it
    status: Status = "running"
    progress: Progress = Progress()
    checkpoints: list[Checkpoint] = []  # newest first
    node: str = ""
    device: str = ""
    error: str = ""  # the last failure: its cause, a blank line, then any traceback


class Range(Record):
    """Where a search looks for one option: between bounds, or among listed values."""

    low: float | None = None
    high: float | None = None
    log: bool = True
    values: list[Value] | None = None


class Study(Record):
    """One learner in one experiment. Trials are named by id, and may not have started."""

    learner: str
    space: dict[str, Range]
    basis: str = ""  # a hash of its data and settings, which more seeds or trials leave as it is
    search: list[str] = []  # trial 0 has the defaults
    rungs: list[int] = []  # the steps at which the search compares its trials
    winner: str | None = None  # None while the search runs, or if there is no search
    finals: list[str] = []  # by seed; the first gives the exported model
    problem: str = ""  # why the learner ended without a result


class Experiment(Record):
    name: str
    kind: Kind
    notes: list[str]  # shown wherever its numbers are: stand-in data, a short budget, a backbone
    data: str = ""  # the name of the user's folder, or else of the source
    stage: str | None = None
    studies: list[Study]
    grid: GridCell = {}

    @property
    def title(self) -> str:
        return title_of(self.name, self.grid)


class Sweep(Record):
    """The last command run in a folder. Stored trials that it does not name are left out of it."""

    format: int = FORMAT
    name: str
    budget: str
    overrides: list[str]  # without credentials
    tracking_uri: str | None = None  # without credentials; None is mlflow.db in the folder
    experiments: list[Experiment]

    @property
    def studies(self) -> list[Study]:
        return [study for experiment in self.experiments for study in experiment.studies]

    @property
    def is_grid(self) -> bool:
        return any(experiment.grid for experiment in self.experiments)

    def model_name(self, experiment: Experiment, learner: str) -> str:
        """Of the folder in OUT/models. The experiment is named only where that is needed."""
        others = (e for e in self.experiments if e.grid == experiment.grid)
        shared = any(
            e.name != experiment.name and s.learner == learner for e in others for s in e.studies
        )
        place = experiment.title if shared else cell_text(experiment.grid)
        return f"{learner}-{as_file_name(place)}" if place else learner

    @property
    def models(self) -> dict[str, Study]:
        """By the name of its folder in OUT/models, the study that each model comes from."""
        return {self.model_name(e, s.learner): s for e in self.experiments for s in e.studies}

    @property
    def trial_ids(self) -> list[str]:
        stages = [experiment.stage for experiment in self.experiments if experiment.stage]
        return stages + [each for study in self.studies for each in (*study.search, *study.finals)]


class ModelCard(Record):
    """`model.json`: with `model.safetensors`, all that an exported model needs."""

    format: int = FORMAT
    trial: str
    created_ms: int  # of that trial
    spec: TrialSpec
    preprocessing: dict[str, Any]
    notes: list[str]
    data: str = ""  # what it was trained on, by name; `spec.data.fingerprint` identifies that
    exported: bool = False  # written by its sweep, and not by `Model.save`
    replays: bool  # its learner trains on earlier tasks' images when it learns another
    # By task: the file of those images, or nothing. They lie apart from the model.
    replay: list[Annotated[str, Field(pattern=r"^([0-9a-f]+\.safetensors)?$")]] = []
    replay_folder: str = ""  # where those files were put
    labels: list[str]  # the stream's label set, if all its tasks share one
    adaptations: dict[str, Options]  # by shape: the test steps that did best on validation classes
    frozen: str = ""  # a hash of the weights that a user's body brings along
    sha256: str = ""  # of model.safetensors

"""What the driver sends to a worker, and what comes back. Workers touch no file."""

from dataclasses import dataclass

from metatrail.orchestrator.storage.schema import Progress, TrialSpec


@dataclass(frozen=True)
class Job:
    spec: TrialSpec
    checkpoint: bytes | None = None
    pretrained: bytes | None = None  # the checkpoint of the stage that the spec names
    source: str | None = None  # of a learner that lives in the user's own file
    code: str = ""  # the hash that the worker's code must have too
    rungs: tuple[int, ...] = ()  # steps after which the driver may stop the trial
    checkpoint_seconds: float = 30.0
    data: str = ""  # the name of its survey: the experiment's, with any cell of a grid


@dataclass(frozen=True)
class Update:
    """A sign of life. With `progress` it is also a point to resume from, or the end."""

    step: int
    score: float | None = None
    progress: Progress | None = None
    checkpoint: bytes | None = None
    error: str = ""
    node: str = ""
    device: str = ""
    output: str = ""  # what the trial has printed and warned of since its last update
    warnings: tuple[str, ...] = ()  # those in it that the driver shows

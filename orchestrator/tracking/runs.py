"""A run as MLflow should hold it, and the names that MLflow accepts."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from metatrail.datasets.files.archives import short_hash
from metatrail.orchestrator.report.analysis import Measure
from metatrail.orchestrator.storage.schema import Experiment, Point

RunStatus = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]
LONGEST_TEXT = 4000  # within MLflow's limits for both params and tags
LONGEST_NAME, LONGEST_KEY_PART = 250, 60
TOTALS = ("result", "ci95", "seconds", "gradients", "seeds")  # how a learner's metrics begin
ORDER = "metatrail.order"  # a tag to sort learners by
CURVE = "metatrail.curve"  # a tag that changes with a learner's mean curve


class Files(NamedTuple):
    """Artifacts. They are made only if the run does not already have this version."""

    name: str
    version: str
    paths: list[str]
    make: Callable[[], dict[str, bytes]]

    @contextmanager
    def written(self, wanted: set[str]) -> Iterator[str]:
        """A folder that holds these of them."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.make().items():
                if name in wanted:
                    Path(folder, name).parent.mkdir(exist_ok=True)
                    Path(folder, name).write_bytes(content)
            yield folder


class Model(NamedTuple):
    name: str
    files: Files
    params: dict[str, str]
    metrics: dict[str, float]


@dataclass(frozen=True)
class Run:
    key: str  # a trial's id, or EXPERIMENT/LEARNER
    created: str  # tells a redone trial, or a learner under other settings, from its namesake
    status: RunStatus
    start_ms: int = field(compare=False)
    end_ms: int = field(compare=False)
    tags: dict[str, str]  # an empty value removes the tag
    params: dict[str, str] = field(default_factory=dict)
    curve: list[Point] = field(default_factory=list)
    totals: dict[str, float] = field(default_factory=dict)  # metrics that are no part of a curve
    step: int | None = None  # of the totals; None counts their revisions
    files: list[Files] = field(default_factory=list)
    data: tuple[str, str] | None = None  # the data set's name and fingerprint
    model: Model | None = None
    children: tuple[str, ...] = field(default=(), compare=False)  # their keys


def curve_key(experiment: Experiment) -> str:
    """Each experiment has a chart of its own, since `score` would mix accuracies and errors."""
    return as_key(f"curve/{experiment.name}")


def copies(name: str, folder: Path, files: Iterable[str], into: str = "") -> Files:
    present = {into + file: folder / file for file in sorted(files) if (folder / file).is_file()}
    digest = hashlib.sha256()
    for target, path in present.items():
        digest.update(target.encode() + path.read_bytes())
    return Files(
        name,
        digest.hexdigest(),
        list(present),
        lambda: {target: path.read_bytes() for target, path in present.items()},
    )


def result_key(measure: Measure, prefix: str = "result") -> str:
    parts = [prefix, measure.metric, measure.setting, measure.variant.replace("=", "_")]
    return "/".join(_key_part(part) for part in parts if part)


def as_key(name: str) -> str:
    """A name that MLflow accepts."""
    return "/".join(map(_key_part, name.split("/")))


def _key_part(text: str) -> str:
    """Text that had to change gets a hash, so that two domains never share a metric."""
    plain = re.sub(r"[^\w .-]|^\.", "_", text)[:LONGEST_KEY_PART]
    if text and plain == text:
        return text
    return f"{plain}-{short_hash(text)[:6]}"

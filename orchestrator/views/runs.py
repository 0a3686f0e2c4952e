"""What MLflow should hold for a trial and for a learner, worked out from the store alone."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from metatrail.orchestrator.records import Experiment, Point, Study, Sweep, Trial
from metatrail.orchestrator.store import Store, now_ms
from metatrail.orchestrator.views.analysis import Measure, Outcome, mean, over_seeds
from metatrail.orchestrator.views.graph import graph_json, graph_svg
from metatrail.orchestrator.views.tables import cause

RunStatus = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]

ENDED: dict[str, RunStatus] = {
    "done": "FINISHED",
    "stopped": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
LONGEST_TEXT = 4000  # within MLflow's limits for both params and tags
LONGEST_KEY_PART = 60


class Role(NamedTuple):
    """What the current sweep says of a trial that it names."""

    winner: bool
    notes: str


class Files(NamedTuple):
    """Artifacts. They are made only if the run does not already have this version."""

    name: str
    version: str
    make: Callable[[], dict[str, bytes]]


@dataclass(frozen=True)
class Run:
    key: str  # a trial's id, or EXPERIMENT/LEARNER
    created: str  # a run with the same key but not this was of a trial since redone
    status: RunStatus
    start_ms: int
    end_ms: int
    tags: dict[str, str]  # an empty value removes the tag
    params: dict[str, str] = field(default_factory=dict)
    curve: list[Point] = field(default_factory=list)
    totals: dict[str, float] = field(default_factory=dict)  # metrics that are no part of a curve
    step: int | None = None  # of the totals; None counts their revisions
    files: list[Files] = field(default_factory=list)


def roles(sweep: Sweep) -> dict[str, Role]:
    found = {}
    for experiment in sweep.experiments:
        notes = " ".join(experiment.notes)
        if experiment.stage:
            found[experiment.stage] = Role(False, notes)
        for study in experiment.studies:
            found |= {i: Role(i == study.winner, notes) for i in [*study.search, *study.finals]}
    return found


def parent_key(experiment: str, learner: str) -> str:
    return f"{experiment}/{learner}"


def trial_run(trial: Trial, role: Role | None, live: bool, model: Path | None) -> Run:
    """`live` says that a driver may still advance the trial."""
    spec, progress = trial.spec, trial.progress
    sections = {"network": spec.network, "training": spec.training, "data": spec.data.spec}
    params = {
        **{
            f"{section}.{name}": value
            for section, record in sections.items()
            for name, value in record.model_dump(exclude_none=True).items()
        },
        "experiment": spec.experiment,
        "learner": spec.learner.name,
        "phase": spec.phase,
        "seed": spec.seed,
        **spec.learner.options,
    }
    suffix = f"seed{spec.seed}" if spec.phase == "final" else trial.id[:6]
    tags = {
        "mlflow.runName": f"{spec.learner.name}-{spec.phase}-{suffix}",
        "trial_id": trial.id,
        "status": trial.status,
        "in_sweep": str(role is not None).lower(),
        "winner": "true" if role and role.winner else "",
        "notes": role.notes if role else "",
        "code": trial.code,
        "kept_under_code": " ".join(trial.kept_under),
        "data": spec.data.fingerprint,
        "node": trial.node,
        "device": trial.device,
        "error": cause(trial),
    }
    totals: dict[str, float] = {}
    if trial.status in {"done", "stopped", "diverged"}:  # until then, they would be logged twice
        totals = {"seconds": progress.seconds, "gradients": progress.gradients}
    if trial.status == "done":
        totals |= {
            result_key(Measure(r.variant, r.setting, r.metric)): mean(r.values)
            for r in progress.results
            if r.values
        }
    status = ENDED.get(trial.status, "RUNNING" if live and role else "KILLED")
    files = graph_files(trial) if status != "RUNNING" else []
    if model:
        files.append(copies(model.iterdir(), "model"))
    return Run(
        trial.id,
        str(trial.created_ms),
        status,
        trial.created_ms,
        trial.updated_ms,
        {name: value[:LONGEST_TEXT] for name, value in tags.items()},
        {as_key(name): str(value)[:LONGEST_TEXT] for name, value in params.items()},
        progress.curve,
        totals,
        progress.step,
        files,
    )


def bare_parent(experiment: str, learner: str) -> Run:
    """For trials of a learner that the sweep does not compare: a stage, or an earlier command's."""
    tags = {"mlflow.runName": learner}
    params = {"experiment": experiment, "learner": learner}
    return Run(parent_key(experiment, learner), "", "FINISHED", now_ms(), now_ms(), tags, params)


def learner_run(store: Store, experiment: Experiment, study: Study, live: bool) -> Run:
    outcome = Outcome.read(store, study)
    bare = bare_parent(experiment.name, study.learner)
    tags = bare.tags | {
        "notes": " ".join(experiment.notes)[:LONGEST_TEXT],
        "error": study.problem[:LONGEST_TEXT],
        "winner.trial_id": study.winner or "",
    }
    chosen = outcome.finals[0] if outcome.finals else study.winner and store.trial(study.winner)
    if chosen:
        options = chosen.spec.learner.options
        tags |= {as_key(f"winner.{name}"): str(options.get(name, "")) for name in study.space}
    totals: dict[str, float] = {}
    files = []
    if outcome.finals:
        totals = {"seconds": outcome.seconds, "gradients": outcome.gradients}
        totals["seeds"] = len(outcome.finals)
        for measure, values in outcome.values.items():
            estimate = over_seeds(values)
            totals[result_key(measure)] = estimate.mean
            if estimate.ci95 is not None:
                totals[result_key(measure, "ci95")] = estimate.ci95
        files = graph_files(outcome.finals[0])
    if not live:
        files.append(copies([store.folder / "report.html", store.folder / "summary.csv"], ""))
        files.append(copies(store.folder.glob("tables/*"), "tables"))
    unfinished: RunStatus = "FAILED" if study.problem else "RUNNING" if live else "KILLED"
    status = "FINISHED" if outcome.finals else unfinished
    first = next(filter(None, map(store.trial, [*study.search[:1], *study.finals[:1]])), None)
    end_ms = max((trial.updated_ms for trial in outcome.finals), default=bare.end_ms)
    times = first.created_ms if first else bare.start_ms, end_ms
    return Run(bare.key, "", status, *times, tags, bare.params, totals=totals, files=files)


def exported_models(store: Store) -> dict[str, Path]:
    """The folder of each exported model, by the id of its trial."""
    found = {}
    for path in store.folder.glob("models/[!.]*/model.json"):
        with suppress(ValueError, KeyError, TypeError):  # then it is no model of ours
            found[json.loads(path.read_bytes())["trial"]] = path.parent
    return found


def graph_files(trial: Trial) -> list[Files]:
    progress = trial.progress
    if not progress.pathways:
        return []

    def make() -> dict[str, bytes]:
        return {
            "block_graph.svg": graph_svg(progress).encode(),
            "block_graph.json": graph_json(progress).encode(),
        }

    return [Files("graph", f"{trial.id} {trial.created_ms} {progress.step}", make)]


def copies(paths: Iterable[Path], folder: str) -> Files:
    present = sorted(path for path in paths if path.is_file() and not path.name.startswith("."))
    digest = hashlib.sha256()
    for path in present:
        digest.update(path.name.encode() + path.read_bytes())
    return Files(
        folder or "report",
        digest.hexdigest(),
        lambda: {str(Path(folder, p.name)): p.read_bytes() for p in present},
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
    return f"{plain}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"

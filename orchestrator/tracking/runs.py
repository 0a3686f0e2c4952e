"""What MLflow should hold for a trial and for a learner, worked out from the store alone."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from metatrail.datasets.files.archives import short_hash
from metatrail.orchestrator.report.analysis import Measure, Outcome, mean, over_seeds
from metatrail.orchestrator.report.drawing.block_graph import graph_json, graph_svg
from metatrail.orchestrator.report.page import report_files
from metatrail.orchestrator.report.tables import cause
from metatrail.orchestrator.storage import model_folder
from metatrail.orchestrator.storage.schema import Experiment, Point, Study, Sweep, Trial
from metatrail.orchestrator.storage.store import OUTPUT, Store, now_ms

RunStatus = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]

ENDED: dict[str, RunStatus] = {
    "done": "FINISHED",
    "stopped": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
LONGEST_TEXT = 4000  # within MLflow's limits for both params and tags
LONGEST_KEY_PART = 60
TOTALS = ("result/", "ci95/", "seconds", "gradients", "seeds")  # how a learner's metrics begin


class Role(NamedTuple):
    """What the current sweep says of a trial that it names."""

    winner: bool
    notes: str
    parent: "Run"


class Files(NamedTuple):
    """Artifacts. They are made only if the run does not already have this version."""

    name: str
    version: str
    paths: list[str]
    make: Callable[[], dict[str, bytes]]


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
    children: tuple[str, ...] = field(default=(), compare=False)  # their keys


def roles(sweep: Sweep) -> dict[str, Role]:
    found = {}
    for experiment in sweep.experiments:
        notes = " ".join(experiment.notes)
        if experiment.stage:
            stage = Study(learner="pre-training", space={}, basis=experiment.stage)
            found[experiment.stage] = Role(False, notes, bare_parent(experiment, stage))
        for study in experiment.studies:
            parent = bare_parent(experiment, study)
            for each in (*study.search, *study.finals):
                found[each] = Role(each == study.winner, notes, parent)
    return found


def trial_run(store: Store, trial: Trial, role: Role, live: bool, model: Path | None) -> Run:
    """`live` says that a driver may still advance the trial."""
    spec, progress = trial.spec, trial.progress
    data = spec.data.spec.model_dump(exclude_none=True)
    sections = {
        "network": spec.network.shown(),
        "training": spec.training.model_dump(),
        "data": data,
    }
    params = {
        **{
            f"{section}.{name}": value
            for section, record in sections.items()
            for name, value in record.items()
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
        "in_sweep": "true",
        "winner": "true" if role.winner else "",
        "notes": role.notes,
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
    status = ENDED.get(trial.status, "RUNNING" if live else "KILLED")
    files = graph_files(trial) if status != "RUNNING" else []
    if (output := store.output_file(trial.id)).is_file():
        files.append(copies("output", output.parent, [OUTPUT]))
    if model:
        files.append(copies("model", model, model_folder.FILES, into="model/"))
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


def bare_parent(experiment: Experiment, study: Study) -> Run:
    """Before any results. A pre-training stage's never has more."""
    learner, trials = study.learner, (*study.search, *study.finals)
    tags = {"mlflow.runName": learner, "in_sweep": "true", "trained_on": experiment.data}
    params = {"experiment": experiment.name, "learner": learner}
    key = f"{experiment.title}/{learner}"
    return Run(key, study.basis, "FINISHED", now_ms(), now_ms(), tags, params, children=trials)


def learner_run(store: Store, experiment: Experiment, study: Study, live: bool) -> Run:
    outcome = Outcome.read(store, study)
    bare = bare_parent(experiment, study)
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
        files.append(copies("report", store.folder, [*report_files(store), "summary.csv"]))
    unfinished: RunStatus = "FAILED" if study.problem else "RUNNING" if live else "KILLED"
    status = "FINISHED" if outcome.finals else unfinished
    first = next(filter(None, map(store.trial, [*study.search[:1], *study.finals[:1]])), None)
    end_ms = max((trial.updated_ms for trial in outcome.finals), default=bare.end_ms)
    start_ms = first.created_ms if first else bare.start_ms
    return replace(
        bare, status=status, start_ms=start_ms, end_ms=end_ms, tags=tags, totals=totals, files=files
    )


def exported_models(store: Store) -> dict[str, Path]:
    """The folder of each exported model, by the id of its trial."""
    found = {}
    for name, study in store.sweep().models.items():
        folder = store.folder / "models" / name
        if study.finals and model_folder.is_export_of(folder, store.trial(study.finals[0])):
            found[study.finals[0]] = folder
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

    version = f"{trial.id} {trial.created_ms} {progress.step}"
    return [Files("graph", version, ["block_graph.json", "block_graph.svg"], make)]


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

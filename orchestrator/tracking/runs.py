"""What MLflow should hold for a trial and for a learner, worked out from the store alone."""

import hashlib
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from metatrail.datasets.files.archives import short_hash
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.report.analysis import (
    Comparison,
    Measure,
    Outcome,
    mean,
    over_seeds,
    unique,
)
from metatrail.orchestrator.report.drawing.block_graph import graph_json, graph_svg
from metatrail.orchestrator.report.drawing.templating import colour
from metatrail.orchestrator.report.page import PAGE, report_files, without_links
from metatrail.orchestrator.report.table_formats import shown
from metatrail.orchestrator.report.tables import cause, decimals
from metatrail.orchestrator.storage import model_folder
from metatrail.orchestrator.storage.schema import (
    Experiment,
    Point,
    Study,
    Sweep,
    Trial,
    TrialSpec,
    cell_text,
)
from metatrail.orchestrator.storage.store import OUTPUT, Store, now_ms

RunStatus = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]

ENDED: dict[str, RunStatus] = {
    "done": "FINISHED",
    "stopped": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
WINNER = " (winner)"
LONGEST_TEXT = 4000  # within MLflow's limits for both params and tags
LONGEST_NAME, LONGEST_KEY_PART = 250, 60
TOTALS = ("result", "ci95", "seconds", "gradients", "seeds")  # how a learner's metrics begin
ORDER = "metatrail.order"  # a tag to sort learners by
CURVE = "metatrail.curve"  # a tag that changes with a learner's mean curve
MOST_WITH_REPORT = 24  # learners' runs that get a copy of the report, which grows with their number


class Role(NamedTuple):
    """What the current sweep says of a trial that it names."""

    winner: bool
    rungs: list[int]
    notes: str
    parent: "Run"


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


def roles(sweep: Sweep) -> dict[str, Role]:
    found = {}
    for experiment in sweep.experiments:
        notes = " ".join(experiment.notes)
        if experiment.stage:
            stage = Study(learner="pre-training", space={}, basis=experiment.stage)
            found[experiment.stage] = Role(False, [], notes, bare_parent(experiment, stage))
        for study in experiment.studies:
            parent = bare_parent(experiment, study)
            found |= {x: Role(x == study.winner, study.rungs, notes, parent) for x in study.search}
            found |= {x: Role(False, [], notes, parent) for x in study.finals}
    return found


def trial_run(store: Store, trial: Trial, role: Role, live: bool, model: Path | None) -> Run:
    """`live` says that a driver may still advance the trial."""
    spec, progress = trial.spec, trial.progress
    suffix = f"seed{spec.seed}" if spec.phase == "final" else trial.id[:6]
    tags = {
        "mlflow.runName": f"{spec.learner.name}-{spec.phase}-{suffix}{WINNER * role.winner}",
        "kind": "trial",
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
        totals |= {f"rung/{p.step}": p.score for p in progress.curve if p.step in role.rungs}
    if trial.status == "done":
        totals |= _results(trial, "result")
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
        _params(spec),
        progress.curve,
        totals,
        progress.step,
        files,
    )


def _params(spec: TrialSpec) -> dict[str, str]:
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
    return {as_key(name): str(value)[:LONGEST_TEXT] for name, value in params.items()}


def _results(trial: Trial, prefix: str) -> dict[str, float]:
    return {
        result_key(Measure(r.variant, r.setting, r.metric), prefix): mean(r.values)
        for r in trial.progress.results
        if r.values
    }


def bare_parent(experiment: Experiment, study: Study) -> Run:
    """Before any results. A pre-training stage's never has more."""
    learner, trials = study.learner, (*study.search, *study.finals)
    cell = cell_text(experiment.grid)[:LONGEST_TEXT]
    name = f"{learner} {cell}".strip()[:LONGEST_NAME]
    tags = {"mlflow.runName": name, "in_sweep": "true", "trained_on": experiment.data}
    params = {"experiment": experiment.name, "learner": learner} | ({"grid": cell} if cell else {})
    key = f"{experiment.title}/{learner}"
    return Run(key, study.basis, "FINISHED", now_ms(), now_ms(), tags, params, children=trials)


def learner_runs(store: Store, found: list[Comparison], live: bool) -> Iterator[Run]:
    """By experiment, and the best first."""
    sweep, report = store.sweep(), [] if live else [_report(store)]
    colours = {id(x): colour(n) for n, x in enumerate(o for each in found for o in each.outcomes)}
    ranked = ((each, outcome, rank) for each in found for outcome, rank in _ranks(each))
    for place, (comparison, outcome, rank) in enumerate(ranked):
        run = _learner_run(store, comparison, outcome, live)
        if outcome.finals and not live:
            name = sweep.model_name(comparison.experiment, outcome.learner)
            run = replace(run, model=_model(store, name, outcome.finals[0]))
        tags = run.tags | {
            "rank": rank,
            ORDER: f"{place:05}",
            "mlflow.runColor": colours[id(outcome)],
        }
        yield replace(run, tags=tags, files=run.files + report * (place < MOST_WITH_REPORT))


def _ranks(comparison: Comparison) -> list[tuple[Outcome, str]]:
    ranks = {}
    if lead := comparison.lead():
        doubt = ", beyond noise" if lead.is_clear else ", within noise" * bool(lead.gaps)
        ranks = {lead.leader.learner: f"best{doubt}"}
        ranks |= {outcome.learner: str(n) for n, (outcome, _) in enumerate(lead.gaps, 2)}
    outcomes = {outcome.learner: outcome for outcome in comparison.outcomes}
    return [(outcomes[name], ranks.get(name, "")) for name in unique([*ranks, *outcomes])]


def _report(store: Store) -> Files:
    """Without `figures/`, whose pictures the page holds too."""
    names = [name for name in report_files(store) if not name.startswith("figures/")]
    files = copies("report", store.folder, [*names, "summary.csv"])

    def make() -> dict[str, bytes]:
        return {name: without_links(x) if name == PAGE else x for name, x in files.make().items()}

    return files._replace(make=make)


def _learner_run(store: Store, comparison: Comparison, outcome: Outcome, live: bool) -> Run:
    experiment, study = comparison.experiment, outcome.study
    bare = bare_parent(experiment, study)
    tags = bare.tags | {
        "kind": "learner",
        "notes": " ".join(experiment.notes)[:LONGEST_TEXT],
        "error": study.problem[:LONGEST_TEXT],
        "winner.trial_id": study.winner or "",
    }
    chosen = outcome.finals[0] if outcome.finals else _readable(store, study.winner)
    if chosen:
        options = chosen.spec.learner.options
        tags |= {as_key(f"winner.{name}"): str(options.get(name, "")) for name in study.space}
    started = (_readable(store, each) for each in [*study.search[:1], *study.finals[:1]])
    if first := next(filter(None, started), None):
        data = experiment.data or experiment.name, first.spec.data.fingerprint
        bare = replace(bare, start_ms=first.created_ms, data=data)
    if not outcome.finals:
        status: RunStatus = "FAILED" if study.problem else "RUNNING" if live else "KILLED"
        return replace(bare, status=status, tags=tags)
    score = shown(over_seeds(outcome.score), decimals(outcome.metric)) if outcome.score else "-"
    tags["test"] = f"MSE {score}" if outcome.metric == "mse" else f"{score}% accuracy"
    tags[CURVE] = short_hash(repr([(trial.id, trial.created_ms) for trial in outcome.finals]))
    return replace(
        bare,
        end_ms=max(trial.updated_ms for trial in outcome.finals),
        tags=tags,
        curve=_mean_curve(outcome.finals, curve_key(experiment)),
        totals=_totals(outcome),
        files=graph_files(outcome.finals[0]),
    )


def _readable(store: Store, trial_id: str | None) -> Trial | None:
    """A damaged trial is reported when its own run is made."""
    with suppress(Refusal):
        return store.trial(trial_id) if trial_id else None
    return None


def _totals(outcome: Outcome) -> dict[str, float]:
    totals = {"seconds": outcome.seconds, "gradients": outcome.gradients}
    totals["seeds"] = len(outcome.finals)
    whole = {Measure("", "", ""): outcome.score} if outcome.score else {}
    for measure, values in (whole | outcome.values).items():
        estimate = over_seeds(values)
        totals[result_key(measure)] = estimate.mean
        if estimate.ci95 is not None:
            totals[result_key(measure, "ci95")] = estimate.ci95
    return totals


def curve_key(experiment: Experiment) -> str:
    """Each experiment has a chart of its own, since `score` would mix accuracies and errors."""
    return as_key(f"curve/{experiment.name}")


def _mean_curve(finals: list[Trial], key: str) -> list[Point]:
    points = []
    for at in zip(*(trial.progress.curve for trial in finals), strict=True):
        score, time_ms = mean([point.score for point in at]), max(point.time_ms for point in at)
        names = [name for name in at[0].metrics if all(name in point.metrics for point in at)]
        metrics = {name: mean([point.metrics[name] for point in at]) for name in names}
        metrics[key] = abs(score)  # an MSE is stored negated
        points.append(Point(step=at[0].step, time_ms=time_ms, score=score, metrics=metrics))
    return points


def _model(store: Store, name: str, trial: Trial) -> Model | None:
    """With its own seed's results, which are not the learner's mean."""
    if not model_folder.is_export_of(folder := store.folder / "models" / name, trial):
        return None
    files = copies("model", folder, model_folder.FILES)
    metrics = {k: x for k, x in _results(trial, "model").items() if math.isfinite(x)}
    return Model(name.replace(".", "_"), files, _params(trial.spec), metrics)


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

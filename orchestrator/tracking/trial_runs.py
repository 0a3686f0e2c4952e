"""Each trial's run and its place in the sweep, worked out from the store alone."""

from pathlib import Path
from typing import NamedTuple

from metatrail.orchestrator.report.analysis import Measure
from metatrail.orchestrator.report.drawing.block_graph import graph_json, graph_svg
from metatrail.orchestrator.report.estimates import mean
from metatrail.orchestrator.report.tables import cause
from metatrail.orchestrator.storage import model_folder
from metatrail.orchestrator.storage.schema import (
    Experiment,
    Study,
    Sweep,
    Trial,
    TrialSpec,
    cell_text,
)
from metatrail.orchestrator.storage.store import OUTPUT, Store, now_ms
from metatrail.orchestrator.tracking.runs import (
    LONGEST_NAME,
    LONGEST_TEXT,
    Files,
    Run,
    RunStatus,
    as_key,
    copies,
    result_key,
)

ENDED: dict[str, RunStatus] = {
    "done": "FINISHED",
    "stopped": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
WINNER = " (winner)"


class Role(NamedTuple):
    """What the current sweep says of a trial that it names."""

    winner: bool
    rungs: list[int]
    notes: str
    parent: "Run"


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
        totals |= result_metrics(trial, "result")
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
        params_of(spec),
        progress.curve,
        totals,
        progress.step,
        files,
    )


def params_of(spec: TrialSpec) -> dict[str, str]:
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


def result_metrics(trial: Trial, prefix: str) -> dict[str, float]:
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

"""Each learner's run, which sums up its final trials."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from metatrail.datasets.files.archives import short_hash
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.report.analysis import Comparison, Measure, Outcome, unique
from metatrail.orchestrator.report.drawing.templating import colour
from metatrail.orchestrator.report.estimates import mean, over_seeds
from metatrail.orchestrator.report.page import PAGE, report_files, without_links
from metatrail.orchestrator.report.table_formats import shown
from metatrail.orchestrator.report.tables import decimals
from metatrail.orchestrator.storage import model_folder
from metatrail.orchestrator.storage.schema import Point, Trial
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking.runs import (
    CURVE,
    LONGEST_TEXT,
    ORDER,
    Files,
    Model,
    Run,
    RunStatus,
    as_key,
    copies,
    curve_key,
    result_key,
)
from metatrail.orchestrator.tracking.trial_runs import (
    bare_parent,
    graph_files,
    params_of,
    result_metrics,
)

MOST_WITH_REPORT = 24  # learners' runs that get a copy of the report, which grows with their number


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
    metrics = {k: x for k, x in result_metrics(trial, "model").items() if math.isfinite(x)}
    return Model(name.replace(".", "_"), files, params_of(trial.spec), metrics)

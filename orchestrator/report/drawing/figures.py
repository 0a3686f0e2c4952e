"""The figures of both papers, and those that every sweep gets."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import numpy as np

from metatrail.orchestrator.report.analysis import Comparison, Outcome, edges
from metatrail.orchestrator.report.drawing.charts import Axis, Chart, Mark, Series
from metatrail.orchestrator.report.drawing.templating import colour
from metatrail.orchestrator.report.estimates import Estimate, mean, paired
from metatrail.orchestrator.report.tables import METRIC_NAMES
from metatrail.orchestrator.storage.schema import Embedding, Range, Study, Trial, Value

TASK = Axis("task", whole=True)
ACCURACY = Axis(METRIC_NAMES["accuracy"])


def learning_charts(comparison: Comparison) -> list[Chart]:
    if not comparison.finished:
        return []
    if comparison.experiment.kind == "online":
        return along_the_stream(comparison)
    return [by_shape(comparison), validation_curves(comparison)]


def along_the_stream(comparison: Comparison) -> list[Chart]:
    def running_mean(values: list[float]) -> list[float]:
        return [total / n for n, total in enumerate(accumulate(values), 1)]

    note = _bands(comparison)
    each_task = _lines(comparison, lambda o: _curve(o.score.values()))
    so_far = _lines(comparison, lambda o: _curve(map(running_mean, o.score.values())))
    charts = [
        Chart("stream", "Accuracy along the stream", TASK, ACCURACY, each_task, note),
        Chart("so_far", "Mean accuracy so far", TASK, ACCURACY, so_far, note),
    ]
    if (lead := comparison.lead()) and lead.gaps:
        ahead, title = lead.leader.score, f"Regret against {lead.leader.learner}"
        regrets = _lines(
            comparison, lambda o: _curve(map(accumulate, paired(ahead, o.score).values()))
        )
        charts.append(Chart("regret", title, TASK, Axis("points of accuracy lost"), regrets, note))
    return charts


def task_by_time(comparison: Comparison) -> list[Chart]:
    """Each task's accuracy when it came, and at each later review."""
    charts = []
    for outcome in comparison.finished:
        runs = [trial.progress for trial in outcome.finals]
        lines = {"on arrival": list(outcome.score.values())}
        for step in sorted(set.intersection(*(set(run.reviews) for run in runs))):
            lines[f"after task {step}"] = [run.reviews[step] for run in runs]
        series = [
            Series(label, colour(n), _curve(values), shape=n)
            for n, (label, values) in enumerate(lines.items())
        ]
        if series[1:]:
            name, note = f"forgetting_of_{outcome.learner}", _bands(comparison)
            charts.append(Chart(name, outcome.learner, TASK, ACCURACY, series, note, small=True))
    return charts


def by_shape(comparison: Comparison) -> Chart:
    def marks(outcome: Outcome) -> list[Mark]:
        estimates = map(comparison.estimate, map(outcome.scores, comparison.settings))
        return [mark(n, estimate) for n, estimate in enumerate(estimates) if estimate]

    series = [one._replace(style="line dots") for one in _lines(comparison, marks)]
    shapes = Axis("ways (w) and shots (s)", names=dict(enumerate(comparison.settings)))
    score, note = Axis(METRIC_NAMES[comparison.metric]), bars(comparison.intervals)
    return Chart("by_shape", "Test result by shape", shapes, score, series, note)


def validation_curves(comparison: Comparison) -> Chart:
    regression = comparison.metric == "mse"

    def marks(outcome: Outcome) -> list[Mark]:
        by_step = zip(*(trial.progress.curve for trial in outcome.finals), strict=True)
        sign = -1 if regression else 1
        return [_banded(at[0].step, [sign * p.score for p in at]) for at in by_step]

    steps, series = Axis("meta-batch", whole=True), _lines(comparison, marks)
    note = f"On validation tasks of all shapes. {_bands(comparison)}"
    return Chart("training", "Meta-training", steps, _validation_axis(regression), series, note)


def against_compute(comparison: Comparison) -> list[Chart]:
    if not comparison.finished:
        return []
    online = comparison.experiment.kind == "online"
    note = bars(comparison.intervals) + ("" if online else " The score is the mean over shapes.")

    def chart(name: str, label: str, cost: Callable[[Outcome], float]) -> Chart:
        def marks(outcome: Outcome) -> list[Mark]:
            estimate = comparison.estimate(outcome.score)
            return [mark(cost(outcome), estimate)] if estimate else []

        x = Axis(label, log=all(cost(outcome) > 0 for outcome in comparison.finished))
        series = [one._replace(style="dots") for one in _lines(comparison, marks)]
        return Chart(
            name, f"Against {label}", x, Axis(METRIC_NAMES[comparison.metric]), series, note
        )

    return [
        chart("gradients", "gradient evaluations", lambda outcome: outcome.gradients),
        chart("seconds", "seconds", lambda outcome: outcome.seconds),
    ]


def growth(trial: Trial) -> Chart:
    layers = list(zip(*trial.progress.pathways, strict=True))
    series = []
    for layer, used in enumerate(layers):
        apart = 0.03 * (layer - (len(layers) - 1) / 2)  # or equal counts would hide each other
        counts = (len(set(used[: n + 1])) + apart for n in range(len(used)))
        series.append(Series(f"layer {layer + 1}", colour(layer), _curve([counts]), shape=layer))
    blocks = Axis("blocks", whole=True, include=[1, 2])
    name = f"growth_of_{trial.spec.learner.name}"
    return Chart(name, "Growth of the graph", TASK, blocks, series, "Under the first seed.")


def score_by_rate(study: Study, trials: dict[str, Trial]) -> list[Chart]:
    """Trials stop at different rungs, so they are compared at the last step that all reached."""
    searched = [trials[trial_id] for trial_id in study.search if trial_id in trials]
    scored = [t for t in searched if t.status in {"done", "stopped"} and t.progress.curve]
    broken = [trial for trial in searched if trial.status in {"diverged", "failed"}]
    if len(scored) + len(broken) < 2:
        return []
    step = min((trial.progress.curve[-1].step for trial in scored), default=0)
    regression = searched[0].spec.data.regression
    winners = [trial for trial in scored if trial.id == study.winner]
    at_edge = edges(study, winners[0]) if winners else {}

    def chart(name: str, bounds: Range) -> Chart:
        tried = {t.id: t.spec.learner.options.get(name, "default") for t in searched}
        x, place = _rate_axis(name, bounds, list(tried.values()))

        def marks(some: list[Trial]) -> list[Mark]:
            scores = [abs(t.progress.score_at(step) or 0) for t in some]  # an MSE is stored negated
            return [Mark(place(tried[t.id]), s) for t, s in zip(some, scores, strict=True)]

        crosses = [Mark(place(tried[trial.id]), 1) for trial in broken]
        series = [
            Series("trial", colour(0), marks(scored), "dots"),
            Series("winner", colour(1), marks(winners), "rings"),
            Series("diverged or failed", colour(3), crosses, "crosses"),
        ]
        note = (
            f"The winner lies at the {at_edge[name]} edge of the range." if name in at_edge else ""
        )
        title = f"{study.learner}: {name}, at step {step}"
        file, y = f"search_of_{study.learner}-{name}", _validation_axis(regression)
        return Chart(file, title, x, y, series, note, small=True, legend=False)

    return [chart(name, bounds) for name, bounds in study.space.items()]


def embeddings(comparison: Comparison) -> list[Chart]:
    return [
        _tsne(outcome.learner, embedding)
        for outcome in comparison.finished
        if (embedding := outcome.finals[0].progress.embedding)
        and np.isfinite(embedding.points).all()
        and np.ptp(embedding.points, axis=0).any()
    ]


def _tsne(learner: str, embedding: Embedding) -> Chart:
    from sklearn.manifold import TSNE  # slow to import, and only few-shot images need it

    labels = np.array(embedding.labels)
    perplexity = min(15, len(labels) / 4)
    tsne = TSNE(perplexity=perplexity, max_iter=400, method="exact", init="random", random_state=0)
    points = tsne.fit_transform(np.array(embedding.points))
    classes = np.unique(labels)
    series = [
        Series(
            f"class {label + 1}",
            colour(n),
            [Mark(x, y) for x, y in points[labels == label].tolist()],
            "dots",
            shape=n,
        )
        for n, label in enumerate(classes)
    ]
    blank = Axis("", names={})
    return Chart(f"features_of_{learner}", learner, blank, blank, series, small=True, legend=False)


def _rate_axis(
    name: str, bounds: Range, tried: list[Value]
) -> tuple[Axis, Callable[[Value], float]]:
    if bounds.values is None and not any(isinstance(value, str) for value in tried):
        ends = [end for end in (bounds.low, bounds.high) if end is not None]
        log = bounds.log and min(map(float, tried)) > 0
        return Axis(name, log=log, include=ends), float
    choices = list(dict.fromkeys([*(bounds.values or []), *tried]))
    names: dict[float, str] = {n: str(choice) for n, choice in enumerate(choices)}
    return Axis(name, names=names, include=[-0.3, len(choices) - 0.7]), choices.index


def _validation_axis(regression: bool) -> Axis:
    return Axis("validation MSE", log=True) if regression else Axis("validation accuracy (%)")


def _lines(comparison: Comparison, marks: Callable[[Outcome], list[Mark]]) -> list[Series]:
    """A learner looks the same in every chart."""
    return [
        Series(outcome.learner, colour(n), marks(outcome), shape=n)
        for n, outcome in enumerate(comparison.outcomes)
        if outcome.values
    ]


def bars(intervals: str) -> str:
    return intervals.replace("±", "Each bar").replace(": Each", ": each")


def _bands(comparison: Comparison) -> str:
    if comparison.seeds == 1:
        return "One seed, so there are no bands."
    return f"Means over {comparison.seeds} seeds; a band is one standard error either way."


def mark(x: float, estimate: Estimate) -> Mark:
    return Mark(x, estimate.mean, estimate.ci95 or 0)


def _banded(x: float, seeds: Sequence[float]) -> Mark:
    """The 95% interval of a few seeds is so wide at one point that it would hide the curves."""
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.std(seeds, ddof=1) / np.sqrt(len(seeds)) if seeds[1:] else 0
    return Mark(x, mean(seeds), float(error))


def _curve(seeds: Iterable[Iterable[float]]) -> list[Mark]:
    """From each seed's values along a stream."""
    return [_banded(n, at) for n, at in enumerate(zip(*seeds, strict=True), 1)]

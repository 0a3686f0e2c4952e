"""The figures of both papers, and those that every sweep gets."""

from collections.abc import Callable, Iterable
from itertools import accumulate

import numpy as np

from metatrail.orchestrator.report.analysis import (
    OVERALL,
    BySeed,
    Comparison,
    Estimate,
    Measure,
    Outcome,
    edges,
    mean,
    paired,
)
from metatrail.orchestrator.report.drawing.charts import Axis, Chart, Mark, Series
from metatrail.orchestrator.report.drawing.templating import colour
from metatrail.orchestrator.report.tables import METRIC_NAMES, ONLINE_ACCURACY
from metatrail.orchestrator.storage.schema import Embedding, Range, Study, Trial, Value

SMALL = (300, 210)
TASK = Axis("task", whole=True)
ACCURACY = Axis(METRIC_NAMES["accuracy"])


def learning_charts(comparison: Comparison) -> list[Chart]:
    if not comparison.finished:
        return []
    if comparison.experiment.kind == "online":
        return along_the_stream(comparison)
    return [by_shape(comparison), validation_curves(comparison)]


def along_the_stream(comparison: Comparison) -> list[Chart]:
    def accuracy(outcome: Outcome) -> BySeed:
        return outcome.values.get(ONLINE_ACCURACY, BySeed())

    def each_task(outcome: Outcome) -> list[Mark]:
        return _numbered(_seed_means(accuracy(outcome)))

    def so_far(outcome: Outcome) -> list[Mark]:
        sums = accumulate(_seed_means(accuracy(outcome)))
        return _numbered(total / n for n, total in enumerate(sums, 1))

    note = "Means over seeds."
    charts = [
        Chart("Accuracy along the stream", TASK, ACCURACY, _lines(comparison, each_task), note),
        Chart("Mean accuracy so far", TASK, ACCURACY, _lines(comparison, so_far), note),
    ]
    if (best := comparison.best(OVERALL)) and comparison.finished[1:]:
        ahead = accuracy(best)
        regrets = _lines(
            comparison, lambda o: _numbered(accumulate(_seed_means(paired(ahead, accuracy(o)))))
        )
        lost = Axis("points of accuracy lost")
        charts.append(Chart(f"Regret against {best.learner}", TASK, lost, regrets, note))
    return charts


def task_by_time(comparison: Comparison) -> list[Chart]:
    """Each task's accuracy when it came, and at each later review."""
    charts = []
    for outcome in comparison.finished:
        runs = [trial.progress for trial in outcome.finals]
        lines = {"on arrival": outcome.values.get(ONLINE_ACCURACY, BySeed())}
        for step in sorted(set.intersection(*(set(run.reviews) for run in runs))):
            lines[f"after task {step}"] = BySeed(enumerate(run.reviews[step] for run in runs))
        series = [
            Series(label, colour(n), _numbered(_seed_means(values)))
            for n, (label, values) in enumerate(lines.items())
        ]
        if series[1:]:
            charts.append(
                Chart(outcome.learner, TASK, ACCURACY, series, "Means over seeds.", SMALL)
            )
    return charts


def by_shape(comparison: Comparison) -> Chart:
    def marks(outcome: Outcome) -> list[Mark]:
        measures = [Measure("", setting, comparison.metric) for setting in comparison.settings]
        estimates = [comparison.estimate(outcome.values.get(measure)) for measure in measures]
        return [_mark(n, estimate) for n, estimate in enumerate(estimates) if estimate]

    series = [one._replace(style="line dots") for one in _lines(comparison, marks)]
    shapes = Axis("ways and shots", names=dict(enumerate(comparison.settings)))
    score = Axis(METRIC_NAMES[comparison.metric])
    return Chart("Test result by shape", shapes, score, series, _bars(comparison))


def validation_curves(comparison: Comparison) -> Chart:
    regression = comparison.metric == "mse"

    def marks(outcome: Outcome) -> list[Mark]:
        by_step = zip(*(trial.progress.curve for trial in outcome.finals), strict=True)
        sign = -1 if regression else 1
        return [Mark(points[0].step, sign * mean([p.score for p in points])) for points in by_step]

    steps, series = Axis("meta-batch", whole=True), _lines(comparison, marks)
    note = "Means over seeds and shapes, on validation tasks."
    return Chart("Meta-training", steps, _validation_axis(regression), series, note)


def against_compute(comparison: Comparison) -> list[Chart]:
    if not comparison.finished:
        return []
    online = comparison.experiment.kind == "online"

    def pooled(outcome: Outcome) -> Estimate | None:
        """A seed's episodes of every shape, together."""
        if online:
            return comparison.estimate(outcome.values.get(ONLINE_ACCURACY))
        values = BySeed()
        for setting in comparison.settings:
            for seed, own in outcome.values.get(
                Measure("", setting, comparison.metric), {}
            ).items():
                values[seed] = [*values.get(seed, []), *own]
        return comparison.estimate(values)

    def chart(name: str, cost: Callable[[Outcome], float]) -> Chart:
        lines = _lines(comparison, lambda o: [_mark(cost(o), e)] if (e := pooled(o)) else [])
        x = Axis(name, log=all(cost(outcome) > 0 for outcome in comparison.finished))
        series = [one._replace(style="dots") for one in lines]
        note = _bars(comparison) + ("" if online else " All shapes are pooled.")
        return Chart(f"Against {name}", x, Axis(METRIC_NAMES[comparison.metric]), series, note)

    return [
        chart("gradient evaluations", lambda outcome: outcome.gradients),
        chart("seconds", lambda outcome: outcome.seconds),
    ]


def growth(trial: Trial) -> Chart:
    layers = list(zip(*trial.progress.pathways, strict=True))
    series = []
    for layer, used in enumerate(layers):
        apart = 0.03 * (layer - (len(layers) - 1) / 2)  # or equal counts would hide each other
        counts = (len(set(used[: n + 1])) + apart for n in range(len(used)))
        series.append(Series(f"layer {layer + 1}", colour(layer), _numbered(counts)))
    blocks = Axis("blocks", whole=True, include=[1, 2])
    return Chart("Growth of the graph", TASK, blocks, series, "Under the first seed.")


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
        return Chart(title, x, _validation_axis(regression), series, note, SMALL, legend=False)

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
            f"hsl({360 * n // len(classes)} 65% {(42, 64)[n % 2]}%)",
            [Mark(x, y) for x, y in points[labels == label].tolist()],
            "dots",
        )
        for n, label in enumerate(classes)
    ]
    blank = Axis("", names={})
    return Chart(learner, blank, blank, series, size=(340, 300), legend=False)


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
    """A learner has the same colour in every chart."""
    return [Series(o.learner, colour(n), marks(o)) for n, o in enumerate(comparison.finished)]


def _bars(comparison: Comparison) -> str:
    return comparison.intervals.replace("±", "Each bar").replace(": Each", ": each")


def _mark(x: float, estimate: Estimate) -> Mark:
    return Mark(x, estimate.mean, estimate.ci95 or 0)


def _seed_means(values: BySeed) -> list[float]:
    return [mean(of_task) for of_task in zip(*values.values(), strict=True)]


def _numbered(values: Iterable[float]) -> list[Mark]:
    return [Mark(n, value) for n, value in enumerate(values, 1)]

"""The tables of both papers, and those that every sweep gets."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import combinations
from statistics import fmean

from metatrail.orchestrator.report.analysis import (
    OVERALL,
    Comparison,
    Measure,
    Outcome,
    edges,
    unique,
)
from metatrail.orchestrator.report.estimates import BySeed, paired, rand_index, ranks
from metatrail.orchestrator.report.table_formats import Cell, Table
from metatrail.orchestrator.storage.schema import Trial, Value

METRIC_NAMES = {"accuracy": "test accuracy (%)", "mse": "test MSE (lower is better)"}
ONLINE_ACCURACY = Measure("", OVERALL, "accuracy")
EPISODES = "Episodes are those of each shape and seed."
BOLD = "Bold marks a lead beyond noise"
CLEAR_LEAD = f"{BOLD}, here over every other learner."
COST = "Gradient evaluations and seconds are those of one final run, on average."


def result_tables(comparison: Comparison) -> list[Table]:
    """Those for which the experiment has results."""
    if not comparison.finished:
        return []
    makers: list[Callable[[Comparison], Table]] = [main_results, differences]
    if comparison.experiment.kind == "online":
        makers += [rank_and_regret, forgetting, graphs, sample_efficiency]
    else:
        makers += [error_ratios, adaptations]
    return [table for make in makers if (table := make(comparison)).rows]


def main_results(comparison: Comparison) -> Table:
    """Learners and their variants by domain or by shape, beside what they cost."""
    settings, metric = comparison.settings, comparison.metric
    leaders = [x.leader if x and x.is_clear else None for x in map(comparison.lead, settings)]
    few_shot = comparison.experiment.kind == "few_shot"
    rows: list[list[Cell]] = []
    bold: set[tuple[int, int]] = set()
    for outcome, variant in _with_variants(comparison, metric):
        values = [outcome.values.get(Measure(variant, setting, metric)) for setting in settings]
        cost: list[Cell] = [None, None] if variant else [outcome.gradients, outcome.seconds]
        if not variant:
            bold |= {(len(rows), n) for n, leader in enumerate(leaders, 1) if leader is outcome}
        if few_shot:
            cost.insert(0, max(len(each) for found in values if found for each in found.values()))
        rows.append([_label(outcome, variant), *map(comparison.estimate, values), *cost])
    header = ["learner", *settings, *(["episodes"] if few_shot else []), "gradients", "seconds"]
    said = [comparison.intervals, CLEAR_LEAD * bool(comparison.finished[1:]), EPISODES * few_shot]
    caption = " ".join(filter(None, [*said, _chance(comparison), COST]))
    return Table("results", METRIC_NAMES[metric], header, rows, caption, bold, decimals(metric))


def _chance(comparison: Comparison) -> str:
    if comparison.metric != "accuracy":
        return ""
    spec = comparison.finished[0].finals[0].spec
    all_ways = spec.data.spec.test_ways or [spec.data.outputs]
    return f"Chance is {', '.join(f'{100 / ways:.3g}% among {ways}' for ways in all_ways)} classes."


def differences(comparison: Comparison) -> Table:
    """Every pair of learners."""
    measures = [Measure("", setting, comparison.metric) for setting in comparison.settings]
    rows: list[list[Cell]] = []
    bold = set()
    for r, (ours, theirs) in enumerate(combinations(comparison.finished, 2)):
        gaps = [
            comparison.estimate(
                paired(ours.values.get(m, BySeed()), theirs.values.get(m, BySeed()))
            )
            for m in measures
        ]
        rows.append([ours.learner, theirs.learner, *gaps])
        for c, gap in enumerate(gaps, 2):
            if gap and gap.excludes_zero:
                bold.add((r, c))
    caption = (
        f"Differences in {METRIC_NAMES[comparison.metric]}, on the same tasks. "
        f"{comparison.intervals} {BOLD}: the interval excludes 0, uncorrected for multiple "
        "comparisons."
    )
    header = ["learner", "minus", *comparison.settings]
    return Table(
        "differences",
        "paired differences",
        header,
        rows,
        caption,
        bold,
        decimals(comparison.metric),
    )


def rank_and_regret(comparison: Comparison) -> Table:
    outcomes = [outcome for outcome in comparison.finished if ONLINE_ACCURACY in outcome.values]
    lead = comparison.lead()
    best = lead and lead.leader
    rows: list[list[Cell]] = []
    if best and outcomes[1:]:
        all_ranks = ranks([outcome.values[ONLINE_ACCURACY] for outcome in outcomes])
        for outcome, rank in zip(outcomes, all_ranks, strict=True):
            regret = paired(best.values[ONLINE_ACCURACY], outcome.values[ONLINE_ACCURACY])
            # Scaled so that the mean over tasks is their sum.
            total = BySeed((seed, [len(gaps) * x for x in gaps]) for seed, gaps in regret.items())
            rows.append([outcome.learner, *map(comparison.estimate, [rank, regret, total])])
    caption = (
        "Ranks are by task, with ties averaged. Regret is the points of accuracy lost to "
        f"{best.learner if best else ''}, which has the highest mean. {comparison.intervals}"
    )
    header = ["learner", "average rank", "regret per task", "total regret"]
    return Table("ranks", "average rank and regret", header, rows, caption)


def forgetting(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for outcome in comparison.finished:
        metrics = ("accuracy", "final_accuracy", "forgetting")
        values = [outcome.values.get(Measure("", OVERALL, metric)) for metric in metrics]
        if values[1]:
            rows.append([outcome.learner, *map(comparison.estimate, values)])
    caption = (
        "At the end each task is scored again as on its arrival, with its own head and pathway. A "
        "learner that fine-tunes a copy does so again. Forgetting is the first score minus the "
        f"last, so it is negative where later tasks have helped. {comparison.intervals}"
    )
    header = ["learner", "on arrival (%)", "at the end (%)", "forgetting"]
    return Table("forgetting", "what the stream has kept", header, rows, caption)


def sample_efficiency(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for outcome in comparison.finished:
        for setting in comparison.settings:
            values = [
                outcome.values.get(Measure("", setting, m)) for m in ("samples_to_90", "missed_90")
            ]
            if values[0]:
                rows.append([outcome.learner, setting, *map(comparison.estimate, values)])
    caption = (
        "A task that never reached 90% is censored: it counts with all its images, so the mean "
        f"is a lower bound wherever the censored share is above 0. {comparison.intervals}"
    )
    header = ["learner", "setting", "samples needed", "censored (%)"]
    return Table("samples_to_90", "samples needed to reach 90%", header, rows, caption, decimals=1)


def graphs(comparison: Comparison) -> Table:
    """How large each block graph is, and whether its pathways follow the domains."""
    rows: list[list[Cell]] = []
    for outcome in comparison.finished:
        runs = [trial.progress for trial in outcome.finals if trial.progress.pathways]
        if not runs:
            continue
        widest = max(len(set(used)) for run in runs for used in zip(*run.pathways, strict=True))
        indices = [rand_index(run.pathways, run.task_domains) for run in runs]
        known = len(set(runs[0].task_domains)) > 1
        rows.append(
            [outcome.learner, widest, *([fmean(indices), min(indices)] if known else [None, None])]
        )
    header = ["learner", "most blocks in a layer", "adjusted Rand index", "lowest of any seed"]
    caption = (
        "At the end of the stream. The index is 1 if two tasks share a pathway exactly when they "
        "share a domain, and about 0 if pathways are random. Only an oracle is told the domains."
    )
    return Table("graphs", "pathways and domains", header, rows, caption)


def block_use(outcome: Outcome) -> Table:
    """Of the first seed alone, since block 2 of one run has nothing to do with another's."""
    progress = outcome.finals[0].progress
    tasks = Counter(sorted(progress.task_domains))
    rows: list[list[Cell]] = []
    for layer, blocks in enumerate(zip(*progress.pathways, strict=True), 1):
        uses = Counter(zip(blocks, progress.task_domains, strict=True))
        for block in sorted(set(blocks)):
            shares = [100 * uses[block, domain] / count for domain, count in tasks.items()]
            rows.append([layer, block + 1, blocks.count(block), *shares])
    header = ["layer", "block", "tasks", *(f"{domain or 'all tasks'} (%)" for domain in tasks)]
    name = f"blocks_of_{outcome.learner}"
    caption = "The share of each domain's tasks that use the block, under the first seed."
    return Table(name, "block use by domain and layer", header, rows, caption, decimals=0)


def error_ratios(comparison: Comparison) -> Table:
    metrics = ["support_error_ratio", "query_error_ratio", "mse", "least_squares_mse"]
    rows: list[list[Cell]] = []
    for setting in comparison.settings:
        for outcome, variant in _with_variants(comparison, "query_error_ratio"):
            values = [outcome.values.get(Measure(variant, setting, m)) for m in metrics]
            if any(values):
                rows.append([_label(outcome, variant), setting, *map(comparison.estimate, values)])
    header = ["learner", "shape", "support (%)", "query (%)", "query MSE", "least squares MSE"]
    caption = (
        "The error after adapting, as a share of the error before: lower is better, but a worse "
        f"start lowers it too, so read it with the MSE. {comparison.intervals}"
    )
    return Table("error_ratios", "regression error ratios", header, rows, caption)


def adaptations(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for outcome in comparison.finished:
        chosen: dict[str, list[str]] = {}
        for trial in outcome.finals:
            for result in trial.progress.results:
                if result.chosen and (result.variant, result.metric) == ("", comparison.metric):
                    chosen.setdefault(result.setting, []).append(as_options(result.chosen))
        rows += [[outcome.learner, shape, "; ".join(unique(c))] for shape, c in chosen.items()]
    caption = "Chosen on validation classes, for each seed and shape."
    header = ["learner", "shape", "options"]
    return Table("adaptation", "how each learner adapts at test time", header, rows, caption)


def searches(comparison: Comparison, trials: dict[str, Trial]) -> Table:
    rows: list[list[Cell]] = []
    for outcome in comparison.outcomes:
        study = outcome.study
        if winner := trials.get(study.winner or ""):
            options = winner.spec.learner.options
            rates = as_options({name: options[name] for name in study.space if name in options})
            at_edge = ", ".join(f"{name} ({end})" for name, end in edges(study, winner).items())
            score = winner.progress.curve[-1].score if winner.progress.curve else None
            rows.append([study.learner, len(study.search), score, rates, at_edge])
    header = ["learner", "trials", "validation score", "winning rates", "on the edge of its range"]
    caption = "The score is accuracy in percent, or minus the MSE. At an edge, try a wider range."
    return Table("search", "winners of the search", header, rows, caption)


def failures(trials: dict[str, Trial]) -> Table:
    rows: list[list[Cell]] = [
        [trial.spec.learner.name, trial.spec.phase, trial.id, trial.status, cause(trial)]
        for trial in trials.values()
        if trial.status in {"failed", "diverged"}
    ]
    return Table("failures", "failed trials", ["learner", "phase", "trial", "end", "cause"], rows)


def cause(trial: Trial) -> str:
    if trial.status == "diverged":
        return f"A number overflowed at step {trial.progress.step}."
    return trial.error.partition("\n\n")[0]


def as_options(options: dict[str, Value]) -> str:
    return ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in options.items()
    )


def _with_variants(comparison: Comparison, metric: str) -> Iterator[tuple[Outcome, str]]:
    for outcome in comparison.finished:
        for variant in unique(m.variant for m in outcome.values if m.metric == metric):
            yield outcome, variant


def _label(outcome: Outcome, variant: str) -> str:
    return f"{outcome.learner} ({variant})" if variant else outcome.learner


def decimals(metric: str) -> int:
    return 3 if metric == "mse" else 2

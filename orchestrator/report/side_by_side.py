"""The cells of a grid, or several sweeps, in one table and along each axis on which they differ."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from metatrail.orchestrator.report.analysis import OVERALL, Comparison, Outcome, comparisons, unique
from metatrail.orchestrator.report.drawing.charts import Axis, Chart, Series
from metatrail.orchestrator.report.drawing.figures import bars, mark
from metatrail.orchestrator.report.drawing.templating import colour
from metatrail.orchestrator.report.estimates import Estimate, paired
from metatrail.orchestrator.report.table_formats import Cell, Table
from metatrail.orchestrator.report.tables import BOLD, CLEAR_LEAD, COST, METRIC_NAMES, decimals
from metatrail.orchestrator.storage.schema import GridCell, cell_text
from metatrail.orchestrator.storage.store import Store

SWEEP, MEAN = "sweep", "mean"
MOST_KEY_COLUMNS = 3  # sweeps that differ in more ways have those in the caption alone
MOST_LINES = 12


class Entry(NamedTuple):
    name: str
    labels: GridCell
    comparison: Comparison


class Line(NamedTuple):
    """One learner along an axis, while the other axes stay as they are."""

    learner: str
    rest: str
    points: dict[str, tuple[Comparison, Outcome]]

    def estimate(self, value: str) -> Estimate | None:
        comparison, outcome = self.points.get(value, (None, None))
        return comparison.estimate(outcome.score) if comparison and outcome else None

    def change(self, start: str, end: str) -> Estimate | None:
        if not {start, end} <= self.points.keys():
            return None
        (one, before), (other, after) = self.points[start], self.points[end]
        if before.finals[0].spec.data.fingerprint != after.finals[0].spec.data.fingerprint:
            return None
        fewer_seeds = min(one, other, key=lambda each: each.seeds)
        return fewer_seeds.estimate(paired(after.score, before.score))


@dataclass(frozen=True)
class SideBySide:
    """Experiments of one kind and metric, since others would share no column."""

    title: str
    entries: list[Entry]
    keys: list[str]  # the labels that the table shows
    axes: list[str]
    differences: str = ""  # in words, where the labels do not tell all

    @property
    def comparisons(self) -> list[Comparison]:
        return [entry.comparison for entry in self.entries]

    @property
    def metric(self) -> str:
        return self.comparisons[0].metric

    @property
    def name(self) -> str:
        return f"{self.comparisons[0].experiment.kind}_{self.metric}"

    @cached_property
    def learners(self) -> list[str]:
        return unique(outcome.learner for each in self.comparisons for outcome in each.outcomes)

    @cached_property
    def notes(self) -> list[str]:
        return self._said_of_each([each.notes for each in self.comparisons])

    @cached_property
    def problems(self) -> list[str]:
        return self._said_of_each([each.problems for each in self.comparisons])

    @cached_property
    def intervals(self) -> str:
        return " ".join(self._said_of_each([[each.intervals] for each in self.comparisons]))

    @property
    def _about_score(self) -> str:
        few_shot = self.comparisons[0].experiment.kind == "few_shot"
        return "The score is the mean over each experiment's test shapes. " * few_shot

    def _said_of_each(self, remarks: list[list[str]]) -> list[str]:
        """Each remark once, with the names of those that it holds for unless it does for all."""
        owners: dict[str, list[str]] = {}
        for entry, own in zip(self.entries, remarks, strict=True):
            for remark in own:
                owners.setdefault(remark, []).append(entry.name)
        return [
            remark if len(names) == len(remarks) else f"{'; '.join(names)}: {remark}"
            for remark, names in owners.items()
        ]

    def table(self) -> Table:
        headings, settings = _shared_columns(self.comparisons)
        rows: list[list[Cell]] = []
        bold = set()
        for (_, labels, comparison), own in zip(self.entries, settings, strict=True):
            leaders = [x.leader if x and x.is_clear else None for x in map(comparison.lead, own)]
            for outcome in comparison.finished:
                start = 1 + len(self.keys)
                bold |= {(len(rows), n) for n, x in enumerate(leaders, start) if x is outcome}
                scores = map(comparison.estimate, map(outcome.scores, own))
                named = [outcome.learner, *map(labels.get, self.keys)]
                rows.append([*named, *scores, outcome.gradients, outcome.seconds])
        header = ["learner", *self.keys, *headings, "gradients", "seconds"]
        said = [
            self.differences,
            self.intervals,
            "The mean is over each row's test shapes." * (MEAN in headings),
            f"{CLEAR_LEAD[:-1]} with the same settings." * bool(self.learners[1:]),
            COST,
        ]
        title, caption = f"{METRIC_NAMES[self.metric]} {self.title}", " ".join(filter(None, said))
        return Table(self.name, title, header, rows, caption, bold, decimals(self.metric))

    def values_of(self, axis: str) -> list[str]:
        return unique(entry.labels.get(axis, "-") for entry in self.entries)

    def lines_along(self, axis: str) -> list[Line]:
        lines: dict[tuple[str, str], Line] = {}
        for _, labels, comparison in self.entries:
            rest = cell_text(
                {key: labels[key] for key in self.axes if key in labels.keys() - {axis}}
            )
            for outcome in comparison.finished:
                line = lines.setdefault((outcome.learner, rest), Line(outcome.learner, rest, {}))
                line.points[labels.get(axis, "-")] = comparison, outcome
        return sorted(lines.values(), key=lambda line: self.learners.index(line.learner))

    def table_along(self, axis: str) -> Table:
        values, lines = self.values_of(axis), self.lines_along(axis)
        changes = [line.change(values[0], values[-1]) for line in lines]
        rows: list[list[Cell]] = [
            [f"{line.learner} {line.rest}".strip(), *map(line.estimate, values), change]
            for line, change in zip(lines, changes, strict=True)
        ]
        bold = {(n, len(values) + 1) for n, x in enumerate(changes) if x and x.excludes_zero}
        header = ["learner", *(f"{axis}={value}" for value in values), "last minus first"]
        caption = (
            f"{self._about_score}{self.intervals} The difference is paired by seed, and is left "
            f"out where the data differ. {BOLD}: its interval excludes 0."
        )
        title = f"{METRIC_NAMES[self.metric]} along {axis}"
        return Table(
            f"{self.name}-{axis}", title, header, rows, caption, bold, decimals(self.metric)
        )

    def chart_along(self, axis: str) -> Chart:
        values, lines = self.values_of(axis), self.lines_along(axis)
        rests, note = unique(line.rest for line in lines), self._about_score + bars(self.intervals)
        if rests[1:] and len(lines) > MOST_LINES:
            lines = [line for line in lines if line.rest == rests[0]]
            note = f"With {rests[0]}; the table has the rest. {note}"
        series = []
        for line in lines:
            place = self.learners.index(line.learner)
            marks = [mark(n, x) for n, x in enumerate(map(line.estimate, values)) if x]
            shape = rests.index(line.rest) if rests[1:] else place
            label = f"{line.learner} {line.rest}".strip()
            series.append(Series(label, colour(place), marks, "line dots", shape))
        x = Axis(axis, names=dict(enumerate(values)), include=[-0.3, len(values) - 0.7])
        y = Axis(METRIC_NAMES[self.metric])
        return Chart(f"{self.name}-{axis}", f"Along {axis}", x, y, series, note)


def grid(found: Sequence[Comparison]) -> list[SideBySide]:
    """Nothing, unless these are the cells of a grid."""
    sets = []
    for alike in _by_kind([_cell(each) for each in found]):
        if any(entry.comparison.experiment.grid for entry in alike):
            axes = _differing(alike)
            sets.append(SideBySide("over the grid", alike, axes, axes))
    return sets


def sweeps(stores: Sequence[Store]) -> list[SideBySide]:
    names = [PurePath(store.place).name for store in stores]
    names = names if len(set(names)) == len(names) else [store.place for store in stores]
    entries = [
        Entry(name, _settings(comparison), comparison)
        for name, store in zip(names, stores, strict=True)
        for comparison in comparisons(store)
    ]
    return [_compared(alike) for alike in _by_kind(entries)]


def _compared(entries: list[Entry]) -> SideBySide:
    counts, keys = Counter(entry.name for entry in entries), _differing(entries)
    named, differences = [], []
    for name, labels, comparison in entries:
        name = f"{name} {comparison.experiment.title}" if counts[name] > 1 else name
        named.append(Entry(name, labels | {SWEEP: name}, comparison))
        if apart := cell_text({key: labels[key] for key in keys if key in labels}):
            differences.append(f"{name}: {apart}.")
    # Settings that change together cannot be told apart, so then the sweep itself is the axis.
    columns = [[entry.labels.get(key) for entry in entries] for key in keys]
    patterns = {tuple(map(column.index, column)) for column in columns}
    are_axes = len(patterns) == len(keys) and len({*zip(*columns, strict=True)}) == len(entries)
    if len(keys) > MOST_KEY_COLUMNS:
        return SideBySide("by sweep", named, [SWEEP], [SWEEP], " ".join(differences))
    axes = keys if are_axes else [SWEEP] * bool(entries[1:])
    return SideBySide("by sweep", named, [SWEEP, *keys], axes)


def _cell(comparison: Comparison) -> Entry:
    experiment = comparison.experiment
    return Entry(experiment.title, {"experiment": experiment.name} | experiment.grid, comparison)


def _by_kind(entries: list[Entry]) -> list[list[Entry]]:
    kinds: dict[tuple[str, str], list[Entry]] = {}
    for entry in (entry for entry in entries if entry.comparison.finished):
        kinds.setdefault((entry.comparison.experiment.kind, entry.comparison.metric), []).append(
            entry
        )
    return list(kinds.values())


def _differing(entries: list[Entry]) -> list[str]:
    keys = unique(key for entry in entries for key in entry.labels)
    return [key for key in keys if len({x.labels[key] for x in entries if key in x.labels}) > 1]


def _shared_columns(found: list[Comparison]) -> tuple[list[str], list[list[str | None]]]:
    """Headings, and each experiment's settings under them. None stands for its whole score."""
    headings, settings = found[0].settings, [each.settings for each in found]
    if found[0].experiment.kind == "online":
        headings = headings if all(own == headings for own in settings) else [OVERALL]
        return headings, [[*headings] for _ in found]
    if any(own != headings for own in settings):  # as along `shots`, the ways may still agree
        ways = {tuple(f"{shape.partition('w')[0]} ways" for shape in own) for own in settings}
        headings = [*ways.pop()] if len(ways) == 1 else []
        headings = headings if len(set(headings)) == len(headings) else []
    if len(headings) == 1:
        return headings, [[None] for _ in found]
    return [MEAN, *headings], [[None, *own[: len(headings)]] for own in settings]


def _settings(comparison: Comparison) -> GridCell:
    if not comparison.finished:
        return {}
    spec = comparison.finished[0].finals[0].spec
    data, training = spec.data.spec.model_dump(), spec.training.model_dump()
    for key, default in {"test_shots": [data["shots"]], "queries": data["shots"]}.items():
        if data[key] == default:  # it only follows `shots`
            data[key] = "default"
    images = comparison.experiment.data or spec.data.fingerprint[:8]
    found = {"experiment": spec.experiment, "images": images, "seeds": comparison.seeds}
    sections = {"data": data, "network": spec.network.shown(), "training": training}
    for outcome in comparison.finished:
        options, study = outcome.finals[0].spec.learner.options, outcome.study
        searched = study.space if study.search else ()
        sections[f"learner.{outcome.learner}"] = options | dict.fromkeys(searched, "searched")
    for section, values in sections.items():
        found |= {f"{section}.{name}": x for name, x in values.items() if name != "blocks"}
    return {key: str(value).replace(", ", ",") for key, value in found.items()}

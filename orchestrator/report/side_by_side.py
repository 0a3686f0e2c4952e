"""The results of several sweeps in one table, each sweep named by what sets it apart."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from metatrail.orchestrator.report.analysis import Comparison, Measure, comparisons, unique
from metatrail.orchestrator.report.table_formats import Cell, Table
from metatrail.orchestrator.report.tables import METRIC_NAMES, decimals
from metatrail.orchestrator.storage.store import Store


def side_by_side(stores: Sequence[Store]) -> list[Table]:
    """One table for each kind of result, since streams, episodes and regression share no column."""
    names = [PurePath(store.place).name for store in stores]
    names = names if len(set(names)) == len(names) else [store.place for store in stores]
    kinds: dict[tuple[str, str], list[tuple[str, Comparison]]] = {}
    for name, store in zip(names, stores, strict=True):
        for comparison in comparisons(store):
            kind = comparison.experiment.kind, comparison.metric
            kinds.setdefault(kind, []).append((name, comparison))
    return [_table(f"{kind}_{metric}", metric, found) for (kind, metric), found in kinds.items()]


def _table(name: str, metric: str, sweeps: list[tuple[str, Comparison]]) -> Table:
    columns = unique(setting for _, comparison in sweeps for setting in comparison.settings)
    settings = [_settings(comparison) for _, comparison in sweeps]
    known = [each for each in settings if each]
    differing = [
        key
        for key in unique(key for each in known for key in each)
        if len({repr(each.get(key)) for each in known}) > 1
    ]
    rows: list[list[Cell]] = []
    remarks = []
    for (sweep, comparison), own in zip(sweeps, settings, strict=True):
        for outcome in comparison.outcomes:
            values = [outcome.values.get(Measure("", column, metric)) for column in columns]
            rows.append([sweep, outcome.learner, *map(comparison.estimate, values)])
        apart = " ".join(f"{key}={own[key]}" for key in differing if key in own)
        said = [
            apart and f"{apart}.",
            comparison.intervals,
            *comparison.notes,
            *comparison.problems,
        ]
        remarks.append(f"{sweep}: {' '.join(filter(None, said))}")
    title, header = f"{METRIC_NAMES[metric]} by sweep", ["sweep", "learner", *columns]
    return Table(name, title, header, rows, " ".join(remarks), decimals=decimals(metric))


def _settings(comparison: Comparison) -> dict[str, Any]:
    """Those that all learners of the experiment share. Empty if none has finished."""
    if not comparison.finished:
        return {}
    spec = comparison.finished[0].finals[0].spec
    images = comparison.experiment.data or spec.data.fingerprint[:8]
    found: dict[str, Any] = {"experiment": spec.experiment, "images": images}
    data, training = spec.data.spec.model_dump(), spec.training.model_dump()
    sections = {"data": data, "network": spec.network.shown(), "training": training}
    for section, values in sections.items():
        found |= {f"{section}.{name}": x for name, x in values.items() if name != "blocks"}
    return found

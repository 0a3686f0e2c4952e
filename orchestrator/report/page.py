"""`report.html`, one self-contained page, and its tables as CSV and LaTeX in `tables/`."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from metatrail.orchestrator.report import tables
from metatrail.orchestrator.report.analysis import Comparison, comparisons
from metatrail.orchestrator.report.drawing import figures
from metatrail.orchestrator.report.drawing.block_graph import graph_svg
from metatrail.orchestrator.report.drawing.charts import Chart
from metatrail.orchestrator.report.drawing.templating import render
from metatrail.orchestrator.report.side_by_side import side_by_side
from metatrail.orchestrator.report.table_formats import Table
from metatrail.orchestrator.storage.schema import Trial, as_file_name
from metatrail.orchestrator.storage.store import Store

PAGE = "report.html"
TABLE_LINK = re.compile(r'<a href="(tables/[\w-]+\.(?:csv|tex))">')


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    graph: str = ""  # SVG
    about: str = ""


@dataclass(frozen=True)
class Chapter:
    """One experiment."""

    comparison: Comparison
    slug: str
    sections: list[Section]


def report_files(store: Store) -> list[str]:
    """The page, if there is one, and its tables. Other files in `tables/` are the user's."""
    path = store.folder / PAGE
    return [PAGE, *TABLE_LINK.findall(path.read_text("utf-8", "replace"))] if path.is_file() else []


def write_report(store: Store, others: Sequence[Store] = ()) -> None:
    """`others` are sweeps to set beside it. Does nothing if the page is up to date."""
    old_files, digest = report_files(store), _digest([store, *others])
    whole = old_files and all((store.folder / name).is_file() for name in old_files)
    if whole and digest.encode() in (store.folder / PAGE).read_bytes():
        return

    chapters = [_chapter(store, comparison) for comparison in comparisons(store)]
    beside = side_by_side([store, *others]) if others else []
    named = [("sweeps", table, list[str]()) for table in beside]
    for chapter in chapters:
        own = (table for section in chapter.sections for table in section.tables)
        named += [(chapter.slug, table, chapter.comparison.notes) for table in own]
    files: dict[str, bytes] = {}
    for slug, table, notes in named:
        stem = f"tables/{slug}-{table.name}"
        files |= {f"{stem}.csv": table.csv(notes), f"{stem}.tex": table.latex(notes)}
    for name, content in files.items():
        store.write(name, content)
    for name in {*old_files} - {PAGE, *files}:
        store.remove(name)
    values = {"sweep": store.sweep(), "chapters": chapters, "beside": beside, "digest": digest}
    store.write(PAGE, render("report.html", **values).encode())


def _chapter(store: Store, comparison: Comparison) -> Chapter:
    experiment = comparison.experiment
    trials = _named_trials(store, comparison)
    results = tables.result_tables(comparison)
    rates = [c for study in experiment.studies for c in figures.score_by_rate(study, trials)]
    sections = [
        Section("Results", _filled(results[:1]), figures.learning_charts(comparison)),
        Section("Comparisons", _filled(results[1:])),
        Section("Forgetting", charts=figures.task_by_time(comparison)),
        *_graphs(comparison),
        Section("Compute", charts=figures.against_compute(comparison)),
        Section(
            "Features",
            charts=figures.embeddings(comparison),
            about="t-SNE of the features of test classes before adapting, one colour a class.",
        ),
        Section(
            "Search",
            _filled([tables.searches(comparison, trials)]),
            rates,
            about="Each dot is a trial, at the last step that all reached. The ring marks the "
            "winner, and a cross one that diverged or failed.",
        ),
        Section("Failures", _filled([tables.failures(trials)])),
    ]
    slug = as_file_name(experiment.title.replace(".", "_"))
    return Chapter(comparison, slug, [s for s in sections if s.tables or s.charts])


def _graphs(comparison: Comparison) -> list[Section]:
    about = "Under the first seed. A band is as thick as the number of tasks that follow it."
    return [
        Section(
            f"Block graph of {outcome.learner}",
            [tables.block_use(outcome)],
            [figures.growth(first)],
            graph_svg(first.progress),
            about,
        )
        for outcome in comparison.finished
        if (first := outcome.finals[0]).progress.pathways
    ]


def _named_trials(store: Store, comparison: Comparison) -> dict[str, Trial]:
    """Those of the experiment that have started."""
    experiment = comparison.experiment
    named = [experiment.stage, *(i for s in experiment.studies for i in [*s.search, *s.finals])]
    return {trial.id: trial for i in named if i and (trial := store.trial(i))}


def _filled(candidates: Iterable[Table]) -> list[Table]:
    return [table for table in candidates if table.rows]


def _digest(stores: list[Store]) -> str:
    """Of all that the page is made from, this package's code and templates included."""
    paths = sorted(p for p in Path(__file__).parent.rglob("*") if p.suffix in {".py", ".jinja"})
    digest = hashlib.sha256()
    for store in stores:
        digest.update(store.place.encode() if stores[1:] else b"")
        digest.update(store.sweep().model_dump_json().encode())
        paths += [store.folder / "trials" / i / "trial.json" for i in store.trial_ids()]
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()

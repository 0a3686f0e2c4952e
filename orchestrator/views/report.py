"""`report.html`, one self-contained page, and its tables as CSV and LaTeX in `tables/`."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from metatrail.orchestrator.records import Trial
from metatrail.orchestrator.store import Store
from metatrail.orchestrator.views import figures, tables
from metatrail.orchestrator.views.analysis import Comparison, comparisons
from metatrail.orchestrator.views.cells import Table
from metatrail.orchestrator.views.charts import Chart
from metatrail.orchestrator.views.graph import graph_svg
from metatrail.orchestrator.views.markup import render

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


def write_report(store: Store, others: Sequence[Store] = ()) -> None:
    """`others` are sweeps with another `samples=`. Does nothing if the page is up to date."""
    path = store.folder / PAGE
    old_page = path.read_text("utf-8", "replace") if path.is_file() else ""
    old_files = {*TABLE_LINK.findall(old_page)}
    digest = _digest([store, *others])
    if digest in old_page and all((store.folder / name).is_file() for name in old_files):
        return

    elsewhere = [comparison for other in others for comparison in comparisons(other)]
    chapters = [_chapter(store, comparison, elsewhere) for comparison in comparisons(store)]
    files: dict[str, bytes] = {}
    for chapter in chapters:
        for table in (table for section in chapter.sections for table in section.tables):
            stem, notes = f"tables/{chapter.slug}-{table.name}", chapter.comparison.notes
            files |= {f"{stem}.csv": table.csv(notes), f"{stem}.tex": table.latex(notes)}
    for name, content in files.items():
        store.write(name, content)
    for name in old_files - {*files}:
        (store.folder / name).unlink(missing_ok=True)
    page = render("report.html", sweep=store.sweep(), chapters=chapters, digest=digest)
    store.write(PAGE, page.encode())


def _chapter(store: Store, comparison: Comparison, elsewhere: list[Comparison]) -> Chapter:
    experiment = comparison.experiment
    trials = _named_trials(store, comparison)
    results = tables.result_tables(comparison)
    alike = [other for other in elsewhere if other.experiment.name == experiment.name]
    if alike and experiment.kind == "online":
        results.append(tables.by_samples([comparison, *alike]))
    rates = [c for study in experiment.studies for c in figures.score_by_rate(study, trials)]
    sections = [
        Section("Results", _filled(results[:1]), figures.learning_charts(comparison)),
        Section("Comparisons", _filled(results[1:])),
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
    slug = re.sub(r"\W", "_", experiment.name)[:100]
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
    paths = sorted(p for p in Path(__file__).parent.iterdir() if p.suffix in {".py", ".jinja"})
    digest = hashlib.sha256()
    for store in stores:
        digest.update(store.sweep().model_dump_json().encode())
        paths += [store.folder / "trials" / i / "trial.json" for i in store.trial_ids()]
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()

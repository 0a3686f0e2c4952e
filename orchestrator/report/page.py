"""`report.html`, one self-contained page, with its tables in `tables/` and charts in `figures/`."""

import hashlib
import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from metatrail.orchestrator.report import side_by_side, tables
from metatrail.orchestrator.report.analysis import Comparison, comparisons
from metatrail.orchestrator.report.drawing import figures
from metatrail.orchestrator.report.drawing.block_graph import graph_svg
from metatrail.orchestrator.report.drawing.charts import Chart
from metatrail.orchestrator.report.drawing.templating import render
from metatrail.orchestrator.report.side_by_side import SideBySide
from metatrail.orchestrator.report.table_formats import Table
from metatrail.orchestrator.report.wording import glossary, verdict
from metatrail.orchestrator.storage.schema import Trial, as_file_name
from metatrail.orchestrator.storage.store import Store

PAGE = "report.html"
FILE_LINK = re.compile(r'<a href="((?:tables|figures)/[\w-]+\.(?:csv|tex|pdf|png))">\w+</a>')
MOST_CHARTED = 12  # experiments; the charts of each take seconds to draw


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    graph: str = ""  # SVG
    about: str = ""


@dataclass(frozen=True)
class Chapter:
    """One experiment, or several side by side."""

    title: str
    slug: str
    sections: list[Section]
    notes: list[str]
    problems: list[str]
    terms: dict[str, str]
    verdict: str = ""

    def stem(self, part: Table | Chart) -> str:
        folder = "tables" if isinstance(part, Table) else "figures"
        return f"{folder}/{self.slug}-{_file_name(part.name)}"


def report_files(store: Store) -> list[str]:
    """The page, if there is one, and the files that it links to. All others are the user's."""
    path = store.folder / PAGE
    return [PAGE, *FILE_LINK.findall(path.read_text("utf-8", "replace"))] if path.is_file() else []


def without_links(page: bytes) -> bytes:
    """For MLflow, whose viewer follows no link. A link to a file becomes the file's name."""
    text = re.sub("<nav>.*</nav>", "", page.decode(errors="replace"))
    return FILE_LINK.sub(r"<code>\1</code>", text).encode()


def write_report(store: Store, others: Sequence[Store] = ()) -> None:
    """`others` are sweeps to set beside it. Does nothing if the page is up to date."""
    old_files, digest = report_files(store), _digest([store, *others])
    whole = old_files and all((store.folder / name).is_file() for name in old_files)
    if whole and digest.encode() in (store.folder / PAGE).read_bytes():
        return

    found, beside = comparisons(store), side_by_side.sweeps([store, *others]) if others else []
    chapters = [
        *(_overview("Sweeps side by side", "sweeps", each) for each in beside),
        *(_overview("The grid", "grid", each) for each in side_by_side.grid(found)),
        *(_chapter(store, each, charted=len(found) <= MOST_CHARTED) for each in found),
    ]
    files = {name: content for chapter in chapters for name, content in _files(chapter).items()}
    for name, content in files.items():
        store.write(name, content)
    for name in {*old_files} - {PAGE, *files}:
        store.remove(name)
    pictures = {name: b64encode(x).decode() for name, x in files.items() if name.endswith(".png")}
    values = {"sweep": store.sweep(), "chapters": chapters, "pictures": pictures, "digest": digest}
    store.write(PAGE, render("report.html", **values).encode())


def _files(chapter: Chapter) -> dict[str, bytes]:
    from metatrail.orchestrator.report.drawing.plotting import pictures  # matplotlib loads slowly

    files = {}
    for section in chapter.sections:
        for table in section.tables:
            files[f"{chapter.stem(table)}.csv"] = table.csv(chapter.notes)
            files[f"{chapter.stem(table)}.tex"] = table.latex(chapter.notes)
        for chart in section.charts:
            drawn = pictures(replace(chart, note=" ".join([chart.note, *chapter.notes])))
            files |= {f"{chapter.stem(chart)}.{suffix}": x for suffix, x in drawn.items()}
    return files


def _overview(title: str, slug: str, compared: SideBySide) -> Chapter:
    sections = [Section("Results", [compared.table()])]
    sections += [
        Section(f"Along {axis}", [compared.table_along(axis)], [compared.chart_along(axis)])
        for axis in compared.axes
    ]
    terms = glossary(*compared.comparisons)
    learners = {name: terms[name] for name in compared.learners if name in terms}
    return Chapter(title, slug, sections, compared.notes, compared.problems, learners)


def _chapter(store: Store, comparison: Comparison, charted: bool) -> Chapter:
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
            charts=figures.embeddings(comparison) if charted else [],
            about="t-SNE of the features of test classes before adapting, one colour a class.",
        ),
        Section(
            "Search",
            _filled([tables.searches(comparison, trials)]),
            rates,
            about="Each dot is a trial, at the last step that all reached. The ring marks the "
            "winner, and a cross one that diverged or failed." * charted,
        ),
        Section("Failures", _filled([tables.failures(trials)])),
    ]
    sections = sections if charted else [replace(section, charts=[]) for section in sections]
    return Chapter(
        experiment.title,
        _file_name(experiment.title),
        [section for section in sections if section.tables or section.charts],
        comparison.notes,
        comparison.problems,
        glossary(comparison),
        verdict(comparison),
    )


def _file_name(text: str) -> str:
    """With no dot, after which LaTeX would look for the suffix."""
    return as_file_name(text.replace(".", "_"))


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

"""The final results: `summary.csv`, and the table with which a sweep ends."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from metatrail.orchestrator.report import side_by_side
from metatrail.orchestrator.report.analysis import Comparison, comparisons
from metatrail.orchestrator.report.estimates import over_seeds
from metatrail.orchestrator.report.side_by_side import SideBySide
from metatrail.orchestrator.report.table_formats import Table, csv_bytes, printable
from metatrail.orchestrator.report.tables import main_results
from metatrail.orchestrator.report.wording import verdict
from metatrail.orchestrator.storage.schema import cell_text
from metatrail.orchestrator.storage.store import Store

LONGEST_HEADING = 20  # a longer one wraps
COLUMN_GAP = 2


class Row(NamedTuple):
    experiment: str
    budget: str
    learner: str
    variant: str
    setting: str
    metric: str
    mean: float  # over seeds, of each seed's mean
    ci95: float | None  # over seeds; None for one
    n: int  # seeds
    grid: str  # the cell, such as `shots=1 network.width=32`


def summary_rows(store: Store) -> list[Row]:
    """Of the learners whose final runs are all done."""
    sweep, rows = store.sweep(), []
    for comparison in comparisons(store):
        name, cell = comparison.experiment.name, comparison.experiment.grid
        budget = cell.get("budget", sweep.budget)
        rows += [
            Row(name, budget, outcome.learner, *measure, *over_seeds(values), cell_text(cell))
            for outcome in comparison.finished
            for measure, values in outcome.values.items()
        ]
    return rows


def summary_columns(store: Store) -> tuple[str, ...]:
    return Row._fields if store.sweep().is_grid else Row._fields[:-1]


def write_summary(store: Store) -> None:
    columns = summary_columns(store)
    rows = (row[: len(columns)] for row in summary_rows(store))
    store.write("summary.csv", csv_bytes([columns, *rows]))


def print_results(store: Store, console: Console, others: Sequence[Store] = ()) -> None:
    def say(text: str, style: str) -> None:
        console.print(Text(printable(text), style))

    def show(heading: str, table: Table, labels: int, costs: int) -> None:
        say(heading, "bold")
        for columns in fitting_columns(table, console.width, labels, costs):
            console.print(for_terminal(table, columns))
        say(table.caption, "dim")

    def remark(about: Comparison | SideBySide) -> None:
        for note in about.notes:
            say(f"Note: {note}", "yellow")
        for problem in about.problems:
            say(problem, "red")

    found = comparisons(store)
    grids = side_by_side.grid(found)
    in_grids = {each.experiment.title for grid in grids for each in grid.comparisons}
    for comparison in (each for each in found if each.experiment.title not in in_grids):
        console.print()
        title = comparison.experiment.title
        if comparison.finished:
            table = main_results(comparison)
            costs = len(table.header) - len(comparison.settings) - 1
            show(f"{title}: {table.title}", table, labels=1, costs=costs)
        else:
            say(f"{title}: no results yet", "bold")
        remark(comparison)
        if answer := verdict(comparison):
            say(answer, "")
    for compared in [*grids, *(side_by_side.sweeps([store, *others]) if others else [])]:
        console.print()
        table = compared.table()
        show(table.title, table, labels=1 + len(compared.keys), costs=2)
        remark(compared)


def fitting_columns(table: Table, width: int, labels: int, costs: int) -> Iterator[list[int]]:
    """Groups of columns that fit the terminal side by side. The first has the cost."""
    widths = [
        max(min(cell_len(heading), LONGEST_HEADING), *map(cell_len, cells)) + COLUMN_GAP
        for heading, *cells in zip(table.header, *table.texts, strict=True)
    ]
    group, cost = [*range(labels)], [*range(len(widths) - costs, len(widths))]
    for column in range(labels, len(widths) - costs):
        if group[labels:] and sum(widths[n] for n in [*group, column, *cost]) > width + COLUMN_GAP:
            yield [*group, *cost]
            group, cost = [*range(labels)], []
        group.append(column)
    yield [*group, *cost]


def for_terminal(table: Table, columns: list[int]) -> RichTable:
    sides: list[JustifyMethod] = ["right" if number else "left" for number in table.numeric]
    headings = [
        Column(Text(printable(table.header[n])), justify=sides[n], overflow="fold") for n in columns
    ]
    printed = RichTable(
        *headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for r, row in enumerate(table.texts):
        printed.add_row(*(Text(row[n], "bold" if (r, n) in table.bold else "") for n in columns))
    return printed

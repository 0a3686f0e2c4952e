"""The templates of the page and its pictures. Whatever they are given is escaped."""

from functools import cache
from typing import TYPE_CHECKING

from metatrail.orchestrator.report.table_formats import printable

if TYPE_CHECKING:
    from jinja2 import Environment

# Tableau's ten, and two more: they stay apart on light and on dark pages.
COLOURS = (
    *("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#76b7b2"),
    *("#d4b022", "#ff9da7", "#9c755f", "#8a8f98", "#7b61d9", "#a3c939"),
)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def shortened(label: str, length: int) -> str:
    return printable(label if len(label) <= length else f"{label[: length - 1]}…")


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.jinja").render(values)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("metatrail.orchestrator.report.drawing", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: f"{round(value, 1):g}" if isinstance(value, float) else value,
    )
    environment.filters |= {"printable": printable, "shortened": shortened}
    return environment

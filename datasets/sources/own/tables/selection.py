"""`data.table`: which tables it picks, and what to set it to where they are rivals."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from fnmatch import fnmatchcase
from os.path import commonprefix
from posixpath import splitext

from metatrail.datasets.sources.own.labelled_image import composed
from metatrail.datasets.sources.own.split_names import words
from metatrail.datasets.sources.own.tables.table import Table
from metatrail.datasets.specs import Choice, some

NAMED = 8  # tables of a family; more are given by a wildcard


def is_chosen(title: str, patterns: Sequence[str]) -> bool:
    """A pattern names a file, or a sheet as `FILE#SHEET`, and may have wildcards."""
    forms = {composed(title), composed(title).rpartition("#")[0]}
    return any(fnmatchcase(form, composed(pattern)) for form in forms for pattern in patterns)


def may_be_chosen(file: str, patterns: Sequence[str]) -> bool:
    return is_chosen(
        file, [*patterns, *(each.rpartition("#")[0] for each in patterns if "#" in each)]
    )


def only(tables: Sequence[Table], meaning: str) -> Choice:
    patterns = [pattern for family in families(tables) for pattern in _patterns(family)] or ["none"]
    value = f"[{','.join(patterns)}]" if len(patterns) > 1 else patterns[0]
    return Choice({"data.table": value}, meaning)


def rivals(disputing: Sequence[Table], tables: Sequence[Table]) -> list[Choice]:
    """A choice for each camp among those `disputing`, which keeps the other `tables`."""
    others = [table for table in tables if table not in disputing]
    keys: tuple[Callable[[Table], Hashable], ...] = (
        _family,
        lambda table: (_family(table), tuple(re.findall(r"\d+", str(table)))),
        lambda table: table.name[:-1],
        str,
    )
    camps = next(found for key in keys if len(found := _grouped(disputing, key)) > 1 or key is str)
    return [only([*camp, *others], f"go by {some(camp, 3)}") for camp in camps[:10]]


def families(tables: Sequence[Table]) -> list[list[Table]]:
    """Those whose names differ only in a split or a number."""
    return _grouped(tables, _family)


def _family(table: Table) -> Hashable:
    parts, rest = words(table.title)
    return bool(parts), rest, splitext(table.name[-1])[1]


def _grouped(tables: Sequence[Table], key: Callable[[Table], Hashable]) -> list[list[Table]]:
    found = defaultdict(list)
    for table in tables:
        found[key(table)].append(table)
    return list(found.values())


def _patterns(family: list[Table]) -> list[str]:
    # A wildcard stands in for each character that a list on the command line cannot hold.
    titles = [re.sub(r"""[][,*'"]""", "?", str(table)) for table in family]
    if len(titles) <= NAMED:
        return titles
    start = commonprefix(titles)  # noqa: RUF071  (by character, as a wildcard is)
    end = commonprefix([title[len(start) :][::-1] for title in titles])[::-1]  # noqa: RUF071
    return [f"{start}*{end}"]

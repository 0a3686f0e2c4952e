"""Tables with one header, end to end, and what they say of splits and groups."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from metatrail.datasets.files.archives import Name
from metatrail.datasets.sources.own.split_names import NO_PART, TRAIN, parts_of
from metatrail.datasets.sources.own.tables import columns
from metatrail.datasets.sources.own.tables.matching import Matched
from metatrail.datasets.sources.own.tables.selection import rivals
from metatrail.datasets.sources.own.tables.table import Columns, Table, called, plain
from metatrail.datasets.specs import SKIP, Choice, DataError, Reading, some

MOST_IN_TWO_SPLITS = 0.05  # of the images. A few are slips, and stay on the test side


@dataclass(frozen=True, eq=False)
class Stack:
    matches: list[Matched]
    reading: Reading

    def __str__(self) -> str:
        return some((each.table for each in self.matches), 3)

    @property
    def tables(self) -> list[Table]:
        return [each.table for each in self.matches]

    @cached_property
    def images(self) -> list[Sequence[Name]]:
        return [found for each in self.matches for found in each.images]

    @cached_property
    def columns(self) -> Columns:
        """All but the one that names the images."""
        keys = [key for key in self.tables[0].columns if key != self.matches[0].column]
        found = {key: [cell for t in self.tables for cell in t.columns[key]] for key in keys}
        return found if self.reading.label_column in found else columns.one_hot(found)

    @cached_property
    def roles(self) -> dict[str, str]:
        """The columns that hold the split, group, domain and task, where any does."""
        free = [key for key in self.columns if key != self.reading.label_column]
        found = {
            "split": columns.split_column(self.columns, self.reading, str(self)),
            "group": columns.group_column(self.columns, self.reading),
            "domain": called(free, ["domain"]),
            "task": called(free, ["task"]),
        }
        return {role: key for role, key in found.items() if key and any(self.columns[key])}

    def cells(self, role: str) -> list[str]:
        """Empty if there is no such column, or it is to be disregarded."""
        is_used = role in self.roles and role not in self.reading.drop
        return self.columns[self.roles[role]] if is_used else []

    def table_of(self, index: int) -> Table:
        return self.matches[bisect(self._starts, index) - 1].table

    def row(self, index: int) -> str:
        number = self.table_of(index).numbers[index - self._starts[bisect(self._starts, index) - 1]]
        return f"row {number} of {self.table_of(index)}"

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((len(each.images) for each in self.matches), initial=0))


class Sides(NamedTuple):
    """What keeps images apart."""

    parts: dict[Name, int]
    tables: list[Table]  # that give them
    splits_from: str
    groups: dict[Name, str]
    groups_from: str


def stacked(matches: list[Matched], reading: Reading) -> list[Stack]:
    alike = defaultdict(list)
    for each in matches:
        alike[each.column, each.by_folder, *each.table.columns].append(each)
    stacks = [Stack(found, reading) for found in alike.values()]
    stacks.sort(key=lambda stack: -len(stack.images))  # so that the main one is asked about first
    for setting in ("path_column", "label_column", "split_column", "group_column"):
        known = {key for s in stacks for key in (*s.tables[0].columns, *s.columns)}
        if (asked := getattr(reading, setting)) and asked not in known:
            have = f"They have {some(sorted(known), 20)}" if known else "There is none"
            raise DataError(
                f"No table that lists the images has the column {asked}. {have}.\n"
                f"Correct data.{setting}, or leave it unset."
            )
    return stacks


def sides(stacks: list[Stack], reading: Reading) -> Sides:
    groups: dict[Name, str] = {}
    grouping = [stack for stack in stacks if stack.cells("group")]
    for stack in grouping:
        for found, group in zip(stack.images, stack.cells("group"), strict=True):
            groups |= dict.fromkeys(found, group)
    groups_from = ", ".join(f"the column {s.roles['group']} of {s}" for s in grouping)
    if "split" in reading.drop:
        return Sides({}, [], "", groups, groups_from)

    tables = [table for stack in stacks for table in stack.tables]
    by_title = parts_of({table.title for table in tables})
    said: dict[Name, tuple[int, Table]] = {}
    disputes: dict[Name, set[Table]] = defaultdict(set)
    sources = {}
    for stack in stacks:
        for index, part in _parts(stack, by_title):
            table = stack.table_of(index)
            sources[table] = stack.roles.get("split")
            for name in stack.images[index]:
                earlier, other = said.setdefault(name, (part, table))
                if part != earlier and other is not table:
                    disputes[name] |= {table, other}
                # `trainval` also holds the validation images, so it yields to any other list.
                said[name] = max(part, earlier), table
    disputed = [name for name, among in disputes.items() if not any(map(_is_trainval, among))]
    if len(disputed) > MOST_IN_TWO_SPLITS * len(said):
        among = [table for table in tables if table in sources]
        raise DataError(
            f"{some(among)} put {len(disputed):,} images into different splits, such as "
            f"{'/'.join(disputed[0])}.",
            [*rivals(among, tables), reading.dropping("split")],
        )
    named = (f"the column {key} of {table}" if key else table for table, key in sources.items())
    parts = {name: part for name, (part, _) in said.items()}
    return Sides(parts, list(sources), some(named, 3), groups, groups_from)


def _is_trainval(table: Table) -> bool:
    return "trainval" in plain(table.title)


def _parts(stack: Stack, by_title: dict[str, int]) -> Iterator[tuple[int, int]]:
    """For each row that has one, by its split column or else by its table's name."""
    if not (cells := stack.cells("split")):
        for index in range(len(stack.images)):
            if (part := by_title.get(stack.table_of(index).title)) is not None:
                yield index, part
        return
    part_of = columns.parts(stack.roles["split"], cells)
    for index, cell in enumerate(cells):
        if (part := part_of(cell)) is None and stack.reading.unmatched == "refuse":
            skip = [Choice(SKIP, "leave such rows out")] * (TRAIN in map(part_of, cells))
            raise DataError(
                f"The split in {stack.row(index)} is {cell or 'empty'}. Write train, val or test.",
                [*skip, stack.reading.dropping("split")],
            )
        yield index, NO_PART if part is None else part

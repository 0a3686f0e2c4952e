"""Splits a user's own images once their copies are out, and finds the settings that would fit."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from metatrail.datasets.resolve import WAYS, Fit, fit_episodes, fit_stream
from metatrail.datasets.specs import Choice, DataError, DataSpec, Kind, some
from metatrail.datasets.splits import (
    Groups,
    Rows,
    group_counts,
    on_one_side,
    pooled,
    split_by_group,
    split_classes,
    split_images,
)
from metatrail.datasets.types import ImageClass, LeftOut, Listing

EXPERIMENTS: dict[Kind, str] = {"online": "folder_stream", "few_shot": "folder_few_shot"}
TASK_SIZES = ("ways", "queries", "test_ways", "test_shots", "tasks", "samples")
SIZES_TRIED = 4


class Arranged(NamedTuple):
    rows: Rows
    fit: Fit
    left_out: list[LeftOut]


def fitted(spec: DataSpec, kind: Kind, rows: Rows, groups: Groups, listing: Listing) -> Fit:
    if kind == "online":
        return fit_stream(spec, rows, bool(groups))
    return fit_episodes(spec, rows, listing, group_counts(rows, groups) if groups else None)


def arranged(spec: DataSpec, kind: Kind, rows: Rows, groups: Groups, listing: Listing) -> Arranged:
    """A refusal offers only settings that have been tried."""
    if not listing.own:
        return Arranged(rows, fitted(spec, kind, rows, groups, listing), [])
    try:
        return _arranged(spec, kind, rows, groups, listing)
    except DataError as error:
        asked = Attempt(Choice({}, ""), spec, kind, rows, groups)
        raise DataError(error.cause, list(_remedies(asked, listing))) from None


def _arranged(spec: DataSpec, kind: Kind, rows: Rows, groups: Groups, listing: Listing) -> Arranged:
    least = spec.min_images or 0
    sizes = list(zip(rows, group_counts(rows, groups), strict=True))
    small = [f"{each.title} ({size})" for each, size in sizes if size < least]
    left_out = LeftOut.of(f"Classes of under {least} {'groups' if groups else 'images'}", small)
    rows = [each for each, size in sizes if size >= least]
    if not rows:
        raise DataError(f"No class has {least} images. Lower data.min_images.")
    if kind == "few_shot":
        rows, across = on_one_side(split_classes(rows, WAYS), groups)
        reason = "Images whose group is used in another split, by class"
        left_out += LeftOut.of(reason, across)
    elif unseen := [each.title for each in rows if not each.train and any(each.parts)]:
        raise DataError(
            f"No training images for {some(unseen)}. A stream trains and tests on the same classes."
        )
    else:
        rows = split_by_group(rows, groups) if groups else list(map(split_images, rows))
    return Arranged(rows, fitted(spec, kind, rows, groups, listing), left_out)


class Attempt(NamedTuple):
    """A choice, and what it would give `_arranged`."""

    choice: Choice
    spec: DataSpec
    kind: Kind
    rows: Rows
    groups: Groups


def _remedies(asked: Attempt, listing: Listing) -> Iterator[Choice]:
    """A change is offered if it loses fewer classes than `data.min_images` alone."""
    as_it_is = _least_that_fits(asked, listing)
    if as_it_is:
        yield _without_small(asked, as_it_is)
    for attempt in _changes(asked):
        least = _least_that_fits(attempt, listing)
        if least == 0:
            yield attempt.choice
        elif least and (as_it_is is None or (least < as_it_is and attempt.kind == asked.kind)):
            yield _without_small(attempt, least)


def _least_that_fits(attempt: Attempt, listing: Listing) -> int | None:
    """The `data.min_images` under which it works; 0 if it needs no other."""
    _, spec, kind, rows, groups = attempt
    for least in (0, *_sizes_to_try(spec, kind, group_counts(rows, groups))):
        with suppress(DataError):
            tried = spec.model_copy(update={"min_images": least or spec.min_images})
            _arranged(tried, kind, rows, groups, listing)
            return least
    return None


def _changes(asked: Attempt) -> Iterator[Attempt]:
    _, spec, kind, rows, groups = asked
    has_splits = any(each.validation or each.test for each in rows)
    columns = [name for name in ("domain", "task") if any(getattr(each, name) for each in rows)]
    if has_splits:
        yield asked._replace(choice=spec.dropping("split"), rows=pooled(rows))
    if columns:
        yield asked._replace(choice=spec.dropping(*columns), rows=_merged_by_name(rows))
    if groups:
        yield asked._replace(choice=spec.dropping("group"), groups=[])

    # The sizes of tasks that the user has set would stay in the command, and not suit the other.
    if any(getattr(spec, key) for key in TASK_SIZES) or (spec.shots or 1) > 1:
        return
    other: Kind = "few_shot" if kind == "online" else "online"
    switch = Choice({"experiment": EXPERIMENTS[other]}, "the other kind of experiment")
    switched = Attempt(switch, spec.model_copy(update={"shots": None}), other, rows, groups)
    if kind == "few_shot" and has_splits:
        drop = spec.dropping("split")
        both = Choice({**switch.settings, **drop.settings}, f"a stream; {drop.meaning}")
        yield switched._replace(choice=both, rows=pooled(rows))
    elif not columns and all(sum(map(bool, each.parts)) < 2 for each in rows):
        yield switched


def _merged_by_name(rows: Rows) -> Rows:
    merged: dict[str, list[list[int]]] = {each.name: [[], [], []] for each in rows}
    for each in rows:
        for members, part in zip(merged[each.name], each.parts, strict=True):
            members += part
    return [
        ImageClass(name, train, validation, test)
        for name, (train, validation, test) in merged.items()
    ]


def _sizes_to_try(spec: DataSpec, kind: Kind, sizes: Sequence[int]) -> list[int]:
    shots = max([spec.shots or 1, *(spec.test_shots or [])])
    needed = 3 if kind == "online" else shots + (spec.queries or 1)
    larger = sorted({size + 1 for size in sizes if size >= needed})[:SIZES_TRIED]
    return [least for least in (needed, *larger) if least > (spec.min_images or 0)]


def _without_small(attempt: Attempt, least: int) -> Choice:
    small = sum(size < least for size in group_counts(attempt.rows, attempt.groups))
    meaning = f"leave out the smallest {small:,} of {len(attempt.rows):,} classes"
    settings = {**attempt.choice.settings, "data.min_images": str(least)}
    return Choice(settings, "; ".join(filter(None, (attempt.choice.meaning, meaning))))

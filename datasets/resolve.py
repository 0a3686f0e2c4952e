"""Fills in the settings that follow from the data, and refuses those that it cannot meet."""

from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from metatrail.datasets.specs import DataError, DataSpec, some
from metatrail.datasets.types import ImageClass, Listing

WAYS = 5
MOST_AT_ONCE = 200  # classes in a default test episode
SPLITS = ("training", "validation", "test")
Classes = Sequence[ImageClass[Any]]
Sizes = list[tuple[ImageClass[Any], int]]


class Fit(NamedTuple):
    spec: DataSpec
    outputs: int
    facts: list[str]
    classes: int = 0
    shared_labels: bool = False


def task_sizes(classes: int, ways: int) -> list[int]:
    """Cut classes into tasks of `ways`. If some are left over, tasks shrink evenly to use all."""
    tasks = min(-(-classes // ways), classes // 2)
    return [classes // tasks + (task < classes % tasks) for task in range(tasks)]


def grouped(classes: Classes) -> list[list[ImageClass[Any]]]:
    """The classes of each fixed task, or of each domain that is still to be cut."""
    groups = defaultdict(list)
    for each in classes:
        groups[each.domain, each.task].append(each)
    return list(groups.values())


def fit_stream(spec: DataSpec, classes: Classes, has_groups: bool = False) -> Fit:
    _refuse_unused(spec, "an online stream", "shots", "queries", "test_ways", "test_shots")
    if small := [(each, _count(each)) for each in classes if not all(each.parts)]:
        raise DataError(
            f"Too few distinct {'groups' if has_groups else 'images'} in {_counted(small)}.\nIn a "
            "stream a class needs some to train, to validate and to test on. Add images, or remove "
            "these classes."
        )
    groups = grouped(classes)
    if lone := [group[0].title for group in groups if len(group) < 2]:
        raise DataError(f"A task needs 2 classes or more, but these stand alone: {some(lone)}.")
    fixed, largest = bool(classes[0].task), max(map(len, groups))
    ways = spec.ways or (largest if fixed else min(WAYS, largest))
    if fixed and ways != largest:
        raise DataError(f"This stream's tasks are fixed. Leave data.ways unset, or at {largest}.")
    if not 2 <= ways <= largest:
        raise DataError(f"data.ways={ways} does not fit {largest} classes: use 2 to {largest}.")
    cuts = [task_sizes(len(group), ways) for group in groups]
    sizes = [size for cut in cuts for size in cut]
    if spec.tasks and spec.tasks > len(sizes):
        raise DataError(f"There are only {len(sizes)} tasks: set data.tasks={len(sizes)} or less.")
    # Whatever the seed, no task is smaller than one made of its group's smallest classes.
    fewest = min(
        sum(sorted(len(each.train) + len(each.validation) for each in group)[: min(cut)])
        for group, cut in zip(groups, cuts, strict=True)
    )
    if spec.samples and not max(sizes) <= spec.samples <= fewest:
        raise DataError(
            f"samples={spec.samples} does not fit: a task has up to {max(sizes)} classes and as "
            f"few as {fewest} training images. Use samples={min(max(sizes), fewest)} to {fewest}, "
            "or leave it unset."
        )
    label_sets = {frozenset(each.name for each in group) for group in groups}
    shared = len(sizes) == len(groups) > 1 and len(label_sets) == 1
    train, validation, test = (sum(len(each.parts[i]) for each in classes) for i in range(3))
    domains = dict.fromkeys(each.domain for each in classes)
    facts = [
        f"{len(sizes)} tasks of {_span(sizes)} classes"
        + (", all with the same labels" if shared else "")
        + (f"; domains: {some(domains, 10)}." if len(domains) > 1 else "."),
        f"{train + validation:,} training images, of which a search holds out {validation:,}, "
        f"and {test:,} test images; {_span([_count(each) for each in classes])} images a class.",
    ]
    filled = spec.model_copy(update={"ways": ways, "tasks": spec.tasks or len(sizes)})
    return Fit(filled, max(sizes), facts, shared_labels=shared)


def fit_episodes(
    spec: DataSpec, classes: Classes, listing: Listing, groups: list[int] | None = None
) -> Fit:
    """An episode takes one image of a group, so `groups` says how many each class has."""
    _refuse_unused(spec, "few-shot episodes", "tasks", "samples", "in_turn")
    shots = spec.shots or 1
    test_shots = spec.test_shots or [shots]
    sizes = list(zip(classes, groups or map(_count, classes), strict=True))
    # An empty class belongs to no split, and is refused with the small ones.
    most_shots = [shots if each.train else max(test_shots) for each in classes]
    spares = [size - most for (_, size), most in zip(sizes, most_shots, strict=True)]
    queries = spec.queries or max(1, min(listing.queries or shots, *spares))
    if small := [each for each, spare in zip(sizes, spares, strict=True) if spare < queries]:
        raise DataError(
            f"Too few distinct {'groups' if groups else 'images'} for {max(most_shots)} support "
            f"and {queries} query images a class: {_counted(small)}.\n{_remedy(small, shots)}"
        )
    splits = [[each for each in classes if each.parts[index]] for index in range(3)]
    counts = [len(split) for split in splits]
    have = ", ".join(f"{count} {name}" for count, name in zip(counts, SPLITS, strict=True))
    if min(counts) < 2:
        raise DataError(
            f"Too few classes: {have}. Few-shot learning is scored on unseen classes, so each "
            "split needs 2 or more of its own, 6 in all.\nAdd classes."
        )
    held_out = min(counts[1:])
    ways = spec.ways or min(WAYS, *counts)
    feasible = {each for each in (ways, *listing.test_ways) if each <= held_out}
    if spec.backbone and listing.own:  # all test classes at once, as a classifier will meet them
        feasible.add(min(counts[2], MOST_AT_ONCE))
    test_ways = spec.test_ways or sorted(feasible or {held_out})
    if min(ways, *test_ways) < 2 or ways > counts[0] or max(test_ways) > counts[2]:
        fitting = sorted({max(2, min(each, counts[2])) for each in test_ways})
        raise DataError(
            f"data.ways={ways} and data.test_ways={test_ways} do not fit the classes: {have}.\n"
            f"Set data.ways={max(2, min(ways, counts[0]))} "
            f"data.test_ways=[{','.join(map(str, fitting))}]."
        )
    facts = [
        f"{name.capitalize()}: {len(split):,} classes, {sum(map(_count, split)):,} images, "
        f"{_span([_count(each) for each in split])} a class."
        for name, split in zip(SPLITS, splits, strict=True)
    ]
    facts.append(
        f"Episodes: {ways}-way {shots}-shot, queries a class: {queries}. The data allows up to "
        f"{counts[0]:,} ways in training, {counts[2]} in testing, and "
        f"{min(size for _, size in sizes)} shots and queries together."
    )
    if not spec.queries and queries < (listing.queries or shots):
        small = [each for each, spare in zip(sizes, spares, strict=True) if spare == queries]
        facts.append(f"The smallest classes limit the queries: {_counted(small)}.")
    derived = {"ways": ways, "shots": shots, "queries": queries, "test_ways": test_ways}
    filled = spec.model_copy(update=derived | {"test_shots": test_shots})
    return Fit(filled, ways, facts, classes=counts[0])


def _remedy(small: Sizes, shots: int) -> str:
    usable = [size for _, size in small if size >= 2]
    if not usable:
        return "Add images, or remove these classes: a class needs at least 2."
    shots = min(shots, min(usable) - 1)
    setting = f"data.shots={shots} data.test_shots=[{shots}] data.queries={min(usable) - shots}"
    first = "" if len(usable) == len(small) else "remove those with under 2 images and "
    return f"Add images, or remove these classes, or {first}set {setting}."


def _refuse_unused(spec: DataSpec, kind: str, *fields: str) -> None:
    if given := [f"data.{field}" for field in fields if getattr(spec, field) is not None]:
        raise DataError(f"{some(given)} would have no effect on {kind}: leave it unset.")


def _count(each: ImageClass[Any]) -> int:
    return sum(map(len, each.parts))


def _counted(sizes: Sizes) -> str:
    return some((f"{each.title} ({size})" for each, size in sorted(sizes, key=itemgetter(1))), 20)


def _span(numbers: Sequence[int]) -> str:
    low, high = min(numbers), max(numbers)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"

"""Which images and classes are held out. Content and names decide, never a seed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

from metatrail.datasets.files.archives import short_hash
from metatrail.datasets.specs import DataError, some
from metatrail.datasets.types import ImageClass

PAPER_TEST, PAPER_TRAIN = 20, 80  # images of a class in OSML's streams

Rows = list[ImageClass[int]]
Groups = Sequence[str]
"""For each row of a shard, its patient or the like. Empty if no two images share one."""


def fifth(count: int) -> int:
    return max(1, round(count / 5))


def split_images[Item](each: ImageClass[Item], test: int | None = None) -> ImageClass[Item]:
    """Take the parts that a stream's class lacks from its training images, a fifth each."""
    train, validation, held = map(list, each.parts)
    if not held:
        cut = test or fifth(len(train))
        held, train = train[:cut], train[cut:]
    if not validation:
        cut = fifth(len(train))
        validation, train = train[:cut], train[cut:]
    return each._replace(train=train, validation=validation, test=held)


def split_like_paper[Item](each: ImageClass[Item]) -> ImageClass[Item]:
    """20 test images, and up to 80 of the others for training."""
    return split_images(each._replace(train=each.train[: PAPER_TEST + PAPER_TRAIN]), PAPER_TEST)


def shuffled[Item](classes: Sequence[ImageClass[Item]]) -> list[ImageClass[Item]]:
    """An order that looks random, so that neighbours in the alphabet are parted."""
    return sorted(classes, key=lambda each: short_hash(each.title))


def held_out[Item](each: ImageClass[Item], part: str) -> ImageClass[Item]:
    """Move a few-shot class from training to the part `validation` or `test`."""
    if part == "test":
        return each._replace(train=(), test=each.train)
    return each._replace(train=(), validation=each.train)


def split_classes[Item](classes: Sequence[ImageClass[Item]], ways: int) -> list[ImageClass[Item]]:
    """Take the few-shot splits that are lacking from the training classes.

    The shares are miniImageNet's 64/16/20. A small data set gives up more, up to equal parts,
    to reach `ways` classes in each.
    """
    given = [each for each in classes if not each.train]
    train = shuffled([each for each in classes if each.train])
    shares = {"test": 0.2, "validation": 0.16}
    lacking = [part for part in shares if not any(getattr(each, part) for each in given)]
    total = len(train)
    for part in lacking:
        count = max(round(shares[part] * total), min(ways, total // (len(lacking) + 1)))
        given += [held_out(each, part) for each in train[:count]]
        train = train[count:]
    return sorted(given + train, key=lambda each: each.title)


def pooled[Item](classes: Sequence[ImageClass[Item]]) -> list[ImageClass[Item]]:
    """With all their images in the training part."""
    return [each._replace(train=[*chain(*each.parts)], validation=[], test=[]) for each in classes]


def group_counts(classes: Rows, groups: Groups) -> list[int]:
    """How many independent images each class has."""
    members = (list(chain(*each.parts)) for each in classes)
    return [len({groups[row] for row in rows}) if groups else len(rows) for rows in members]


def split_by_group(classes: Rows, groups: Groups) -> Rows:
    """As `split_images`, but a group moves as a whole, with its images in every class."""
    sides = _sides(classes, groups)
    if torn := sorted(group for group, parts in sides.items() if len(parts) > 1):
        raise DataError(f"Your splits part the images of these groups: {some(torn)}.")
    side = {group: min(parts) for group, parts in sides.items()}
    for part in (2, 1):
        for group in _held_out_groups(classes, groups, side, part):
            side[group] = part

    def split(each: ImageClass[int]) -> ImageClass[int]:
        rows = sorted(chain(*each.parts))
        train, validation, test = ([r for r in rows if side[groups[r]] == p] for p in range(3))
        return each._replace(train=train, validation=validation, test=test)

    return list(map(split, classes))


def _held_out_groups(classes: Rows, groups: Groups, side: dict[str, int], part: int) -> list[str]:
    """Training groups that make about a fifth of each class that has nothing in `part`."""
    members: dict[str, Counter[int]] = defaultdict(Counter)
    wanted, spare = {}, Counter[int]()
    for number, each in enumerate(classes):
        own = [groups[row] for row in chain(*each.parts)]
        training = [group for group in own if side[group] == 0]
        for group in training:
            members[group][number] += 1
        has = {side[group] for group in own}
        wanted[number] = 0 if part in has else fifth(len(training))
        # One group stays for training, and one for the validation that is still to come.
        spare[number] = len(set(training)) - 1 - (part == 2 and 1 not in has)
    chosen, taken = [], Counter[int]()
    for group in sorted(members, key=short_hash):
        sizes = members[group]
        is_first = any(wanted[number] and not taken[number] for number in sizes)
        shortfall = sum(size * (wanted[n] - taken[n] - size / 2) for n, size in sizes.items())
        if (is_first or shortfall > 0) and all(spare[number] > 0 for number in sizes):
            chosen.append(group)
            taken.update(sizes)
            spare.subtract(sizes.keys())
    return chosen


def on_one_side(classes: Rows, groups: Groups) -> tuple[Rows, list[str]]:
    """Few-shot classes with each group in one split only, and the class of each image that went."""
    if not groups:
        return classes, []
    sides, side, taken = _sides(classes, groups), {}, Counter[int]()
    for group in sorted(sides, key=short_hash):
        side[group] = min(sorted(sides[group]), key=taken.__getitem__)  # the splits take turns
        taken[side[group]] += len(sides[group]) > 1
    gone = {
        row: each.title
        for each in classes
        for part, rows in enumerate(each.parts)
        for row in rows
        if side[groups[row]] != part
    }
    kept = [each.map(lambda rows: [row for row in rows if row not in gone]) for each in classes]
    return kept, list(gone.values())


def _sides(classes: Rows, groups: Groups) -> dict[str, set[int]]:
    found = defaultdict(set)
    for each in classes:
        for part, rows in enumerate(each.parts):
            for row in rows:
                found[groups[row]].add(part)
    return found

"""Which images and classes are held out. Content and names decide, never a seed."""

from collections.abc import Sequence

from metatrail.datasets.files.archives import short_hash
from metatrail.datasets.types import ImageClass, Item

PAPER_TEST, PAPER_TRAIN = 20, 80  # images of a class in OSML's streams


def fifth(count: int) -> int:
    return max(1, round(count / 5))


def split_images(each: ImageClass[Item], test: int | None = None) -> ImageClass[Item]:
    """Take the parts that a stream's class lacks from its training images, a fifth each."""
    train, validation, held = map(list, each.parts)
    if not held:
        cut = test or fifth(len(train))
        held, train = train[:cut], train[cut:]
    if not validation:
        cut = fifth(len(train))
        validation, train = train[:cut], train[cut:]
    return each._replace(train=train, validation=validation, test=held)


def split_like_paper(each: ImageClass[Item]) -> ImageClass[Item]:
    """20 test images, and up to 80 of the others for training."""
    return split_images(each._replace(train=each.train[: PAPER_TEST + PAPER_TRAIN]), PAPER_TEST)


def shuffled(classes: Sequence[ImageClass[Item]]) -> list[ImageClass[Item]]:
    """An order that looks random, so that neighbours in the alphabet are parted."""
    return sorted(classes, key=lambda each: short_hash(each.title))


def held_out(each: ImageClass[Item], part: str) -> ImageClass[Item]:
    """Move a few-shot class from training to the part `validation` or `test`."""
    if part == "test":
        return each._replace(train=(), test=each.train)
    return each._replace(train=(), validation=each.train)


def split_classes(classes: Sequence[ImageClass[Item]], ways: int) -> list[ImageClass[Item]]:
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

"""Images that lie among a collection and are no examples of its classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from posixpath import splitext

from metatrail.datasets.files.archives import Name
from metatrail.datasets.sources.own.split_names import TRAIN, parts_of

MASKS = r"(seg(mentation)?[ _-]?)?masks?|segmentations?|ground[ _-]?truths?|gt|trimaps?"
MASK_FOLDER = re.compile(rf"{MASKS}|labels?|annotations?", re.IGNORECASE)
MASK_FILE = re.compile(rf"(.+?)[ _.-]({MASKS})([ _-]?\d+)?", re.IGNORECASE)
IMAGE_FOLDER = re.compile(r"(jpeg)?images?|imgs?|photos?|originals?|rgb", re.IGNORECASE)
UNLABELLED = re.compile(r"unlabell?ed([ _-]?(images|data|set))?", re.IGNORECASE)


def masks(images: Collection[Name]) -> set[Name]:
    """Those in `masks/` beside `images/` or beside the splits, and `x_mask.png` beside `x.jpg`."""
    folders, beside = {name[:-1] for name in images}, set()
    for parent, names in children(folders).items():
        theirs = set(filter(MASK_FOLDER.fullmatch, names))
        photos = set(filter(IMAGE_FOLDER.fullmatch, names)) | parts_of(names).keys()
        # Among many other folders, these are classes too.
        if photos and len(names - theirs - photos) < len(theirs) + len(photos):
            beside |= {(*parent, name) for name in theirs}
    hidden = _inside(folders, beside)
    found = {name for name in images if name[:-1] in hidden}
    named = {name: m[1] for name in images if (m := MASK_FILE.fullmatch(splitext(name[-1])[0]))}
    stems = {(*name[:-1], splitext(name[-1])[0]) for name in images} if named else set()
    return found | {name for name, stem in named.items() if (*name[:-1], stem) in stems}


def without_classes(folders: Collection[Name]) -> set[Name]:
    """Those called `unlabelled`, and held-out splits that are one heap, such as `test/unknown`."""
    heaps, below = set(), children(folders)
    for parent, names in below.items():
        heaps |= {(*parent, name) for name in names if UNLABELLED.fullmatch(name)}
        parts = parts_of(names)
        training = [(*parent, name) for name, part in parts.items() if part == TRAIN]
        classes = {name for top in training for name in _descendants(top, below)}
        for top in ((*parent, name) for name, part in parts.items() if part != TRAIN):
            if len(classes) > 1 and _is_heap(top, below, classes):
                heaps.add(top)
    return _inside(folders, heaps)


def held_out(folders: Collection[Name]) -> set[Name]:
    """Those inside a validation or test folder."""
    tops = set()
    for parent, names in children(folders).items():
        tops |= {(*parent, name) for name, part in parts_of(names).items() if part != TRAIN}
    return _inside(folders, tops)


def children(folders: Iterable[Name]) -> dict[Name, set[str]]:
    found = defaultdict(set)
    for folder in folders:
        for level, name in enumerate(folder):
            found[folder[:level]].add(name)
    return dict(found)


def _inside(folders: Iterable[Name], tops: set[Name]) -> set[Name]:
    return {each for each in folders if any(each[: n + 1] in tops for n in range(len(each)))}


def _descendants(top: Name, below: dict[Name, set[str]]) -> Iterable[str]:
    for name in below.get(top, ()):
        yield name
        yield from _descendants((*top, name), below)


def _is_heap(top: Name, below: dict[Name, set[str]], classes: set[str]) -> bool:
    """Whether it never branches, and names none of the training classes on the way down."""
    while len(names := below.get(top, set())) == 1:
        (name,) = names
        if name in classes and not (IMAGE_FOLDER.fullmatch(name) or parts_of(names)):
            return False
        top = (*top, name)
    return not names

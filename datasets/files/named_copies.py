"""Augmented copies that are named after their source photo. Pixels do not show a turned one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from posixpath import split, splitext

from metatrail.datasets.types import Picture

# Names that only a tool gives: Roboflow's exports, and Augmentor's output.
BY_TOOL = re.compile(
    r"(?P<source>.+?)(_(jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-f]+"
    r"|.*_original_(?P<original>.+)\.\w+_[0-9a-f-]{36}"
)
ONLY_EDITS = r"aug(ment(ed|ation)?)?|[hv]?flip(ped|lr|tb|ud|h|v)?|mirror(ed)?|rot(ate|ated|ation)?"
# These also name subjects and samples, as in `wheat_crop_1`, so their source has to be there.
ALSO_WORDS = (
    r"crop(ped)?|zoom(ed)?|blur(red)?|nois[ey]|bright(ness)?|contrast|shear(ed)?|shift(ed)?|"
    r"scaled?|jitter|horizontal|vertical|copy"
)
_EDIT = rf"(?:{ONLY_EDITS}|{ALSO_WORDS}|\d+deg)(?:[ _.-]{{0,2}}\d{{1,4}})?"
AFTER = re.compile(rf"[ _.-]+{_EDIT}(?:[ _.-]+{_EDIT}){{0,8}}$")
BEFORE = re.compile(rf"^(?:(?:{ONLY_EDITS}|{ALSO_WORDS})\d*[ _.-]+)+")
COUNTER = re.compile(r"^\d+[ _.-]+")  # as in `aug_2_photo`
CERTAIN = re.compile(rf"(?<![a-z])({ONLY_EDITS})(?![a-z])")


def named_copies(pictures: Sequence[Picture], labels: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Pairs of indices: a copy, and its source or else the first copy of that source."""
    places = [split(picture.member or picture.path) for picture in pictures]
    stems = [splitext(name)[0].lower() for _, name in places]
    originals: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for row, stem in enumerate(stems):
        originals[labels[row], stem][places[row][0]] = row
    first: dict[tuple[int, str], int] = {}
    for row, stem in enumerate(stems):
        source, certain = _source(stem)
        key, folder = (labels[row], source), places[row][0]
        if source == stem:
            continue
        unnumbered = labels[row], COUNTER.sub("", source)
        if found := originals.get(key) or originals.get(unnumbered):
            yield row, found.get(folder, next(iter(found.values())))
        elif certain:
            yield row, first.setdefault(key, row)


def _source(stem: str) -> tuple[str, bool]:
    """The name without its edits, and whether that names one photo even if it is not there."""
    if match := BY_TOOL.fullmatch(stem):
        return match["source"] or match["original"], True
    source = AFTER.sub("", BEFORE.sub("", stem))
    # Without a number, as in `dog_aug_1`, the rest names a class and not a photo.
    return source, bool(source != stem and CERTAIN.search(stem) and re.search(r"\d", source))

"""Which names of folders, files and cells stand for a split."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

TRAIN, VALIDATION, TEST, NO_PART = range(4)
# What people call the parts of an `ImageClass`.
PARTS = {
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), TEST),
}
FILLER = "sets?|data(?:set)?|images?|imgs?|split|lists?|labels?|annotations?|files?|ids?|of|meta"
WORD = re.compile(rf"({'|'.join(PARTS)})?(?:{FILLER})*")


def parts_of(names: Iterable[str]) -> dict[str, int]:
    """Those of some sibling names that are splits.

    `test_set` is one. `seg_test` is one only beside the likes of `seg_train`, since `test_tube`
    and `train_station` are none.
    """
    by_rest: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
    for name in names:
        parts, rest = words(name)
        if len(parts) == 1:
            by_rest[rest][name] = min(parts)
    alike = (found for rest, found in by_rest.items() if not rest or len(set(found.values())) > 1)
    return {name: part for found in alike for name, part in found.items()}


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[frozenset[int], tuple[str, ...]]:
    """The parts that a name mentions, and its other telling words."""
    parts, rest = set(), []
    for word in re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        if not (match := WORD.fullmatch(word)):
            rest.append(word)
        elif match[1]:
            parts.add(PARTS[match[1]])
    return frozenset(parts), tuple(rest)


def folder_parts(folders: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], int]:
    """The split of each folder, if all lie in folders that are named after several splits."""
    distinct = set(folders)
    for level in range(min(map(len, distinct), default=0)):
        names = {folder[level] for folder in distinct}
        if len(names) > 1 and (parts := parts_of(names)).keys() == names:
            return {folder: parts[folder[level]] for folder in distinct}
    return {}

"""The layouts that a tree of folders may have. One is taken only if there is no other."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from metatrail.datasets.files.archives import Name
from metatrail.datasets.resolve import WAYS
from metatrail.datasets.sources.own.folders.layout import (
    ANY,
    CLASS,
    DOMAIN,
    FAMILY,
    GROUP,
    NESTED,
    ROLES,
    SPLIT,
    Layout,
    Place,
    places,
)
from metatrail.datasets.sources.own.split_names import TEST, parts_of
from metatrail.datasets.sources.own.unlabelled import children
from metatrail.datasets.specs import Choice, DataError, some

NUMBER = r"[ _-]?\d+"
STORAGE = re.compile(
    rf"(.*[ _-])?(batch|part|shard|chunk|fold|images?|imgs?|upload){NUMBER}|\d{{3}}(apple|canon)",
    re.IGNORECASE,
)
SOURCE = re.compile(rf"(patient|subject|case|slide|video|session|visit){NUMBER}", re.IGNORECASE)
NUMBERED = re.compile(rf"(?!class|label|digit)[^\W\d_]{{3,}}{NUMBER}", re.IGNORECASE)

Folders = Mapping[Name, int]
"""Those that hold images, and how many."""


def only_layout(folders: Folders, as_stream: bool) -> Layout | None:
    """None if no folder can be a class. Where several layouts fit, they are offered."""
    if in_splits := _partly_in_splits(folders):
        others = {folder: count for folder, count in folders.items() if folder not in in_splits}
        doubt = (
            f"Splits such as {_paths(in_splits, 2)} lie beside other folders: {_paths(others, 2)}."
        )
        inner = _layouts(in_splits, as_stream)[0]
        choices = _choices(inner, folders)
        # A lone `train` may be a domain. With `test` beside it, that would train on test images.
        has_several = any(SPLIT in layout for layout in inner)
        for layout in _layouts(others if has_several else folders, as_stream)[0][:1]:
            if not (has_several and places(layout, in_splits)):
                choices |= _choices([layout], folders)
    else:
        layouts, doubt = _layouts(folders, as_stream)
        choices = _choices(layouts, folders)
    if not choices:
        return None
    if len(choices) == 1 and not doubt:
        (layout,) = choices
        found = places(layout, folders)
        if strays := folders.keys() - found.keys():
            doubt = f"Some images are in no class folder. They lie in {_paths(strays)}."
        elif heaps := _test_heaps(found):
            raise DataError(
                f"{_paths(heaps)} may be a class, or test images without labels.",
                [Choice({"data.exclude": "/".join(heaps[0])}, "no class"), choices[layout]],
            )
        else:
            return layout
    doubt = doubt or f"The folders can be read in several ways: {_paths(_by_depth(folders))}."
    raise DataError(doubt, list(choices.values()))


def _test_heaps(found: Mapping[Name, Place]) -> list[Name]:
    parts = parts_of({place.label for place in found.values()})
    return [folder for folder, place in found.items() if parts.get(place.label) == TEST]


def choice_of(layout: Layout, folders: Folders) -> Choice:
    found = places(layout, folders)
    labels = sorted({place.label for place in found.values()})
    meaning = f"{len(labels):,} classes: {some(labels, 3)}"
    if domains := sorted({place.domain for place in found.values()} - {""}):
        meaning += f"; domains: {some(domains, 2)}"
    if groups := sorted({place.group for place in found.values()} - {""}):
        meaning += f"; each of {some(groups, 2)} stays on one side of a split"
    if unused := sum(count for folder, count in folders.items() if folder not in found):
        meaning += f"; leaves out {unused:,} images"
    return Choice({"data.layout": "/".join(layout)}, meaning)


def _layouts(folders: Folders, as_stream: bool) -> tuple[list[Layout], str]:
    """The likeliest first, and any reason to doubt even a lone one."""
    outline = _outline(folders)
    levels = [level for level, role in enumerate(outline) if role == CLASS]
    if not levels:
        return [], ""

    def layout(*roles: str) -> Layout:
        """With these roles for the levels that name something, from the top."""
        given = dict(zip(levels, roles, strict=False))
        filled = [given.get(i, ANY) if role == CLASS else role for i, role in enumerate(outline)]
        last = max(i for i, role in enumerate(filled) if i in given or role == SPLIT)
        return tuple(filled[: last + 1])

    names = sorted({folder[levels[-1]] for folder in folders if len(folder) > levels[-1]})
    is_storage = all(map(STORAGE.fullmatch, names))
    doubt = f"{some(names, 3)} may be mere storage, and not classes." if is_storage else ""
    is_even = all(len(folder) > levels[-1] for folder in folders if len(folder) > levels[0])
    if len(levels) == 1:
        splits = parts_of(names)
        if len(set(splits.values())) > 1 and 2 * len(splits) >= len(names):
            doubt = f"{some(splits)} look like splits, and not like classes."
        advice = "If a table has the labels, put it beside the images."
        return [layout(CLASS)], doubt and f"{doubt} {advice}"
    if len(levels) == 2 and is_even:
        pairs = {(f[levels[0]], f[levels[1]]) for f in folders if len(f) > levels[1]}
        roles, doubt = _two_levels(pairs, as_stream)
        return [layout(*each) for each in roles], doubt
    nested = layout(*[CLASS] * len(levels))
    if SPLIT not in outline[levels[0] :]:
        nested = (*outline[: levels[0]], NESTED)
    depths = [len(folder) for folder in folders if len(folder) > levels[0]]
    reached = sum(level < min(depths) for level in levels)  # by all the classes
    single = [layout(*[ANY] * above, CLASS) for above in range(reached)]
    grouped = [layout(*[ANY] * above, CLASS, GROUP) for above in range(reached - 1)]
    # Where a folder has both images and folders, or the lowest are storage, the class is higher.
    if is_storage or any(each in folders for each in children(folders) if len(each) > levels[0]):
        return [*single, nested, *grouped], ""
    if all(map(SOURCE.fullmatch, names)):
        return [*reversed(grouped), *single, nested], ""
    others = [layout(DOMAIN, CLASS), *grouped] if reached == len(levels) else []
    return [nested, *single, *others], ""


def _two_levels(pairs: set[tuple[str, str]], as_stream: bool) -> tuple[list[Layout], str]:
    """DOMAIN/CLASS, unless something speaks against it."""
    upper, lower = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    pooled, families = (CLASS,), (FAMILY, CLASS)
    merged = (DOMAIN, CLASS) if len(pairs) > len(upper) else (ANY, CLASS)
    if all(map(STORAGE.fullmatch, lower)):
        return [pooled, (CLASS, GROUP), merged], f"{some(sorted(lower), 3)} may not be classes."
    if all(map(SOURCE.fullmatch, lower)):
        return [(CLASS, GROUP), pooled, merged], f"{some(sorted(lower), 3)} may not be classes."
    if len(pairs) == len(lower):
        return [merged], ""
    repeated = sorted(name for name, count in lower.items() if count > 1)
    doubt = f"{some(repeated)}: each is in several folders, and may be one class or several."
    numbered = all(map(NUMBERED.fullmatch, lower))
    # A stream gives equal names one output only if each domain is one task with all of them.
    shares_labels = len(pairs) == len(upper) * len(lower) and len(lower) <= WAYS
    if as_stream and not (numbered and shares_labels):
        return [merged], ""
    if numbered or len(pairs) < len(upper) * len(lower):
        return [families, merged, pooled], doubt
    likelier = [merged, pooled] if len(lower) >= len(upper) else [pooled, merged]
    return [*likelier, families], doubt


def _outline(folders: Folders) -> Layout:
    """For each level: SPLIT, its only name, or else CLASS."""
    outline: list[str] = []
    for level in range(max(map(len, folders), default=0)):
        reaching = [folder for folder in folders if len(folder) > level]
        names = {folder[level] for folder in reaching}
        if CLASS not in outline:
            in_classes = len(reaching)
        is_last = all(len(folder) == level + 1 for folder in reaching)
        may_be_classes = is_last and SPLIT in outline and CLASS not in outline  # train/train1
        if len(names) > 1 and parts_of(names).keys() == names and not may_be_classes:
            outline.append(ANY if SPLIT in outline else SPLIT)
        elif len(names) == 1 and len(reaching) == in_classes:
            outline.append(ANY if min(names) in ("", *ROLES) else min(names))
        else:
            outline.append(CLASS)
    return tuple(outline)


def _partly_in_splits(folders: Folders) -> Folders:
    """The folders inside splits that have folders, if others are not."""
    below = children(folders)
    for parent in sorted(below, key=len):
        tops = {(*parent, name) for name in parts_of(below[parent])} & below.keys()
        # A lone `train` may be a class of vehicles, unless it is right at the top.
        if len(tops) > 1 or (tops and len(below[parent]) > 1 and _is_trunk(parent, below)):
            inside = {f: n for f, n in folders.items() if f[: len(parent) + 1] in tops}
            return {} if SPLIT in _outline(folders) else inside
    return {}


def _is_trunk(folder: Name, below: Mapping[Name, set[str]]) -> bool:
    return all(len(below[folder[:level]]) == 1 for level in range(len(folder)))


def _choices(layouts: Sequence[Layout], folders: Folders) -> dict[Layout, Choice]:
    """One for each different outcome that has two classes or more. Those that use all go first."""
    outcomes: dict[object, tuple[int, int, Layout]] = {}
    for layout in layouts:
        found = places(layout, folders)
        members = defaultdict(list)
        for folder, place in found.items():
            members[place.label].append(folder)
        extras = tuple((place.domain, place.part, place.group) for place in found.values())
        if len(members) > 1:
            outcome = frozenset(map(tuple, members.values())), extras
            used = sum(folders[folder] for folder in found)
            outcomes.setdefault(outcome, (0 if SPLIT in layout else 1, -used, layout))
    ranked = sorted(outcomes.values(), key=lambda each: each[:2])
    return {layout: choice_of(layout, folders) for *_, layout in ranked}


def _by_depth(folders: Folders) -> Iterator[Name]:
    """An example of each depth."""
    yield from {len(folder): folder for folder in sorted(folders, reverse=True)}.values()


def _paths(folders: Iterable[Name], most: int = 5) -> str:
    return some(("/".join(folder) or "the top folder" for folder in sorted(folders)), most)

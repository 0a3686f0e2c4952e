"""Tells images apart by content, finds the damaged ones, and removes copies."""

import hashlib
import json
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

from metatrail.datasets.cache import locked, replacing
from metatrail.datasets.files.archives import read_bytes, short_hash, stamp
from metatrail.datasets.files.images import deep_span, open_image, unreadable
from metatrail.datasets.specs import SKIP, Choice, DataError, some
from metatrail.datasets.types import ImageClass, LeftOut, Picture, Span

ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of a JPEG and a PNG that were written to the end
LARGE_FILE_BYTES = 2**16

Content = tuple[str, Span | None]
"""A file's digest and, if it has over 8 bits, its values."""
Classes = list[ImageClass[Picture]]


def identified(classes: Classes, cache: Path) -> tuple[Classes, list[LeftOut]]:
    """The classes with each image once, and the copies."""
    return without_identical(with_contents(classes, cache))


def with_contents(classes: Classes, cache: Path | None) -> Classes:
    """With each image's digest and span, and in order of digest.

    That order is as good as random, and owes nothing to file names or to the file system.
    """
    pictures = [picture for each in classes for part in each.parts for picture in part]
    if cache:
        contents = dict(zip(pictures, _remembered(pictures, cache), strict=True))
    else:
        contents = _inspected({picture: picture for picture in pictures}, {})

    def with_digests(part: Sequence[Picture]) -> list[Picture]:
        marked = (p._replace(digest=contents[p][0], span=contents[p][1]) for p in part)
        return sorted(marked, key=lambda picture: picture.digest)

    return [each.map(with_digests) for each in classes]


def without_identical(classes: Classes) -> tuple[Classes, list[LeftOut]]:
    kept, copies = without_copies(classes, lambda picture: picture.digest)
    pairs = (f"{copy} = {original}" for copy, original in copies)
    return kept, LeftOut.of("Identical files, each used once", pairs)


def with_one_label(classes: Classes, skip: bool) -> tuple[Classes, list[LeftOut]]:
    """An image that is in two classes is refused, or with `skip` left out of both."""
    first: dict[str, tuple[str, Picture]] = {}
    disputes, disputed = [], set()
    for each in classes:
        for picture in chain(*each.parts):
            label, other = first.setdefault(picture.digest, (each.name, picture))
            if label != each.name:
                disputes.append(f"{other} ({label}) = {picture} ({each.name})")
                disputed.add(picture.digest)
    if disputes and not skip:
        raise DataError(
            f"The same image is in two classes ({len(disputes):,}): {some(disputes, 20)}.\n"
            "An image has one label: delete the wrong one of each pair.",
            [Choice(SKIP, "leave out both")],
        )
    kept = [c.map(lambda part: [p for p in part if p.digest not in disputed]) for c in classes]
    return kept, LeftOut.of("Images that are in two classes", disputes)


def without_copies[Item](
    classes: Sequence[ImageClass[Item]],
    content: Callable[[Item], Hashable],
    origin: Callable[[Item], Hashable] | None = None,
) -> tuple[list[ImageClass[Item]], list[tuple[Item, Item]]]:
    """Keep one item for each content, on the test side if it is there. Also (copy, original) pairs.

    Items of one `origin` are transforms of one picture, and so no copies of each other.
    """
    first: dict[Hashable, Item] = {}
    copies = []

    def is_new(item: Item) -> bool:
        key = content(item)
        if key not in first:
            first[key] = item
        elif origin is None or origin(first[key]) != origin(item):
            copies.append((item, first[key]))
            return False
        return True

    test = [list(filter(is_new, each.test)) for each in classes]
    validation = [list(filter(is_new, each.validation)) for each in classes]
    train = [list(filter(is_new, each.train)) for each in classes]
    kept = [
        each._replace(train=train[index], validation=validation[index], test=test[index])
        for index, each in enumerate(classes)
    ]
    return kept, copies


def digest_of(picture: Picture, content: bytes) -> str:
    digest = hashlib.sha256(content)
    digest.update(repr(picture.box).encode())
    return digest.hexdigest()[:32]


def _remembered(pictures: Sequence[Picture], cache: Path) -> list[Content]:
    """Files are read only when they are new or have changed since the last survey."""
    paths = {picture.path for picture in pictures}
    if not paths:
        return []
    stamps = dict.fromkeys(paths, "")
    for path in paths:
        with suppress(OSError):  # reported below, with the other unreadable files
            stamps[path] = stamp(path)
    keys = [f"{p.path}|{p.member}|{p.box}|{stamps[p.path]}" for p in pictures]
    memo = cache / "digests" / f"{short_hash(os.path.commonpath(list(paths)))}.contents.json"
    known: dict[str, Content] = {}
    with suppress(OSError, ValueError):
        known = json.loads(memo.read_text())
    new = {key: picture for key, picture in zip(keys, pictures, strict=True) if key not in known}
    if new:
        try:
            _inspected(new, known)
        finally:  # a second try then reads only the files that were at fault
            with locked(memo), replacing(memo) as draft:
                draft.write_text(json.dumps({key: known[key] for key in keys if key in known}))
    return [(digest, span and Span(*span)) for digest, span in map(known.__getitem__, keys)]


def _inspected[Key](
    pictures: Mapping[Key, Picture], found: dict[Key, Content]
) -> dict[Key, Content]:
    """Adds the content of each readable picture to `found`, and refuses the others."""
    problems = []
    for key, result in zip(pictures, _inspect_all(list(pictures.values())), strict=True):
        if isinstance(result, Exception):
            problems.append(f"{pictures[key]} ({result})")
        else:
            found[key] = result
    if problems:
        raise unreadable(problems)
    return found


def _inspect_all(pictures: list[Picture]) -> Iterable[Content | Exception]:
    """Hashing frees the interpreter's lock, so threads pay for photos and cost for thumbnails."""
    sample = pictures[len(pictures) // 2]
    with suppress(Exception):
        if len(read_bytes(sample)) > LARGE_FILE_BYTES:
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                return list(pool.map(_inspect, pictures))
    return map(_inspect, pictures)


def _inspect(picture: Picture) -> Content | Exception:
    """Only a file that may be cut off, or that has over 8 bits, is decoded here."""
    try:
        content = read_bytes(picture)
        image = open_image(content)
        span = deep_span(image, content)
        # Opening a HEIC file has checked its length, and decoding one is slow.
        if not (span or content.endswith(ENDINGS) or image.format == "HEIF"):
            image.draft(None, (1, 1))
            image.load()
    except Exception as error:  # decoders raise errors of every type on damaged files
        return error.with_traceback(None)
    return digest_of(picture, content), span

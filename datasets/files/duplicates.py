"""Tells images apart by content, finds the damaged ones, and removes copies."""

import hashlib
import json
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from metatrail.datasets.cache import locked, replacing
from metatrail.datasets.files.archives import read_bytes, short_hash, some, stamp
from metatrail.datasets.files.images import open_image, unreadable
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import ImageClass, Item, Picture

ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of a JPEG and a PNG that were written to the end
LARGE_FILE_BYTES = 2**16


def identified(
    classes: Sequence[ImageClass[Picture]], cache: Path, own: bool = False
) -> tuple[list[ImageClass[Picture]], list[str]]:
    """The classes with each image once, in order of digest, and a line about any copies.

    That order is as good as random, and owes nothing to file names or to the file system.
    Among a user's `own` images, one with two labels is refused.
    """
    pictures = [picture for each in classes for part in each.parts for picture in part]
    digests = dict(zip(pictures, _digests(pictures, cache), strict=True))

    def with_digests(part: Sequence[Picture]) -> list[Picture]:
        marked = (Picture(p.path, p.member, digests[p], p.box) for p in part)
        return sorted(marked, key=lambda picture: picture.digest)

    marked = [each.map(with_digests) for each in classes]
    if own:
        refuse_two_labels(
            (picture.digest, each.name, picture)
            for each in marked
            for part in each.parts
            for picture in part
        )
    kept, copies = without_copies(marked, lambda p: p.digest)
    if not copies:
        return kept, ["No two files are identical."]
    pairs = some((f"{copy} = {original}" for copy, original in copies), 20)
    return kept, [f"Identical files, each used once ({len(copies):,}): {pairs}."]


def refuse_two_labels(images: Iterable[tuple[Hashable, object, Picture]]) -> None:
    """Each image is given as its content, its label and its file."""
    first: dict[Hashable, tuple[object, Picture]] = {}
    disputes = []
    for content, label, picture in images:
        other_label, other = first.setdefault(content, (label, picture))
        if other_label != label:
            disputes.append(f"{other} ({other_label}) = {picture} ({label})")
    if disputes:
        raise DataError(
            f"The same image is in two classes ({len(disputes):,}): {some(disputes, 20)}.\n"
            "An image has one label: delete the wrong one of each pair."
        )


def without_copies(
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


def _digests(pictures: Sequence[Picture], cache: Path) -> list[str]:
    """Files are read only when they are new or have changed since the last survey."""
    paths = {picture.path for picture in pictures}
    if not paths:
        return []
    stamps = dict.fromkeys(paths, "")
    for path in paths:
        with suppress(OSError):  # reported below, with the other unreadable files
            stamps[path] = stamp(path)
    keys = [f"{p.path}|{p.member}|{p.box}|{stamps[p.path]}" for p in pictures]
    memo = cache / "digests" / f"{short_hash(os.path.commonpath(list(paths)))}.json"
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):
        known = json.loads(memo.read_text())
    new = {key: picture for key, picture in zip(keys, pictures, strict=True) if key not in known}
    if new:
        problems = []
        for key, result in zip(new, _inspect_all(list(new.values())), strict=True):
            if isinstance(result, str):
                known[key] = result
            else:
                problems.append(f"{new[key]} ({result})")
        with locked(memo), replacing(memo) as draft:
            draft.write_text(json.dumps({key: known[key] for key in keys if key in known}))
        if problems:
            raise unreadable(problems)
    return [known[key] for key in keys]


def _inspect_all(pictures: list[Picture]) -> Iterable[str | Exception]:
    """Hashing frees the interpreter's lock, so threads pay for photos and cost for thumbnails."""
    sample = pictures[len(pictures) // 2]
    with suppress(Exception):
        if len(read_bytes(sample)) > LARGE_FILE_BYTES:
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                return list(pool.map(_inspect, pictures))
    return map(_inspect, pictures)


def _inspect(picture: Picture) -> str | Exception:
    """A file's digest. Only a file that may be cut off is decoded here."""
    try:
        content = read_bytes(picture)
        image = open_image(content)
        if not content.endswith(ENDINGS):
            image.draft(None, (1, 1))
            image.load()
    except Exception as error:  # decoders raise errors of every type on damaged files
        return error.with_traceback(None)
    digest = hashlib.sha256(content)
    digest.update(repr(picture.box).encode())
    return digest.hexdigest()[:32]

"""Which image a table's cell names: by its path, the end of its path, or its bare id."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from metatrail.datasets.files.archives import Files, Name, is_image
from metatrail.datasets.sources.own.labelled_image import composed
from metatrail.datasets.sources.own.split_names import words
from metatrail.datasets.sources.own.unlabelled import masks
from metatrail.datasets.types import Picture

FEW = 64  # namesakes that are compared one by one
ELSEWHERE = re.compile(r"/|[A-Za-z]:|\w+://")  # a path on another machine, or an address


class Finder:
    def __init__(self, root: Path | None, listing: Callable[[], Files], from_root: bool) -> None:
        """`root` is None for an archive. `listing` is called only if a path is not simply there.

        Paths start from each table's own folder, unless `from_root`.
        """
        self.root, self.from_root, self._list = root, from_root, listing
        self.known: Files = {}
        self._indices: dict[int, dict[Name, list[Name]]] = {}

    @cached_property
    def listing(self) -> Files:
        found = self._list()
        self.known |= found
        return found

    def images(self, cell: str, table: Name, hints: Iterable[str] = ()) -> Sequence[Name]:
        """All that fit equally well. `hints`, the row's other cells, may name the folder."""
        if not cell:
            return ()
        path, base = cell.replace("\\", "/"), () if self.from_root else table[:-1]
        if exact := self._exactly(posixpath.normpath(posixpath.join(*base, path))):
            return (exact,)
        is_foreign = bool(ELSEWHERE.match(path))
        parts = _parts(path, is_foreign)
        found, depth = self._ending(parts[-1:]), 1
        while len(found) > 1 and depth < len(parts):
            depth += 1
            if not (narrower := self._ending(parts[-depth:])):
                break
            found = narrower
        if len(found) > 1 and len(parts) == 1:
            hinted = {name for hint in hints for name in self._ending((_folded(hint), *parts))}
            found = sorted(hinted) or found
        if len(found) > FEW:
            return found
        found = [name for name in found if self._agrees(name, parts, is_foreign)]
        return _nearest(found, base, table[-1]) if len(found) > 1 else found

    def folders(self, cell: str) -> Sequence[Name]:
        """The folders that end in this path."""
        parts = _parts(cell.replace("\\", "/"), is_foreign=False)
        named = self._folders.get(parts[-1], ()) if parts else ()
        return [each for each in named if tuple(map(_folded, each[-len(parts) :])) == parts]

    def inside(self, folder: Name) -> list[Name]:
        return self._contents[folder]

    def _exactly(self, path: str) -> Name | None:
        name = tuple(path.split("/"))
        if name in self.known:
            return name
        if self.root is None:
            return name if name in self.listing else None
        whole = posixpath.join(self.root, path)
        spellings = (unicodedata.normalize(form, whole) for form in ("NFC", "NFD"))
        if not (file := next(filter(posixpath.isfile, dict.fromkeys([whole, *spellings])), None)):
            return None
        name = tuple(file.removeprefix(f"{self.root}/").split("/"))
        self.known.setdefault(name, Picture(file))
        return name

    def _ending(self, parts: Name) -> Sequence[Name]:
        """The images whose paths end so, whatever their extensions."""
        if not parts:
            return ()
        if (depth := len(parts)) not in self._indices:
            index = self._indices[depth] = defaultdict(list)
            for name in self._examples:
                index[(*map(_folded, name[-depth:-1]), _id(_folded(name[-1])))].append(name)
        return self._indices[depth].get((*parts[:-1], _id(parts[-1])), ())

    def _agrees(self, name: Name, parts: Name, is_foreign: bool) -> bool:
        """`cat/1.jpg` is not `dog/1.jpg`, but `/data/upload/1.jpg` may be `media/upload/1.jpg`."""
        if is_image(parts[-1]) and parts[-1] != _folded(name[-1]):
            return False
        above = zip(reversed(parts[:-1]), map(_folded, reversed(name[:-1])), strict=False)
        for level, (said, found) in enumerate(above):
            if said != found:
                return said not in self._folders and (level > 0 or is_foreign)
        return True

    @cached_property
    def _examples(self) -> list[Name]:
        hidden = masks(self.listing)
        return [name for name in self.listing if name not in hidden]

    @cached_property
    def _contents(self) -> dict[Name, list[Name]]:
        found = defaultdict(list)
        for name in self._examples:
            for level in range(1, len(name)):
                found[name[:level]].append(name)
        return found

    @cached_property
    def _folders(self) -> dict[str, list[Name]]:
        found = defaultdict(list)
        for folder in self._contents:
            found[_folded(folder[-1])].append(folder)
        return found


def _folded(name: str) -> str:
    """Tables that were written on Windows or macOS need not have a name's letter case."""
    return composed(name).casefold()


def _parts(path: str, is_foreign: bool) -> Name:
    if is_foreign:  # an annotation tool's address may have the path as its query
        path = unquote(path.replace("?d=", "").partition("?")[0])
    return tuple(part for part in _folded(path).split("/") if part not in ("", ".", ".."))


def _id(name: str) -> str:
    """Without its extension, or the zeros that a spreadsheet drops from the front of a number."""
    stem = posixpath.splitext(name)[0] if is_image(name) else name
    return stem.lstrip("0") if stem.isdecimal() else stem


def _nearest(namesakes: list[Name], base: Name, table: str) -> list[Name]:
    """Those below the table's own folder, and in the split that it is named after, if any are."""
    found = [name for name in namesakes if name[: len(base)] == base] or namesakes
    if not (split := words(table)[0]):
        return found
    return [name for name in found if any(words(f)[0] == split for f in name[:-1])] or found

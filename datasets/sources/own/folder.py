"""A user's own images: a folder, an archive or a table, as a stream or as episodes."""

import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from metatrail.datasets.files.archives import Files, Name, is_archive, list_files, some
from metatrail.datasets.files.duplicates import identified
from metatrail.datasets.files.images import holds_image
from metatrail.datasets.resolve import WAYS
from metatrail.datasets.sources.own.labelled_image import LabelledImage
from metatrail.datasets.sources.own.table import LabelTable, is_table, read_table, table_entries
from metatrail.datasets.sources.own.tree import LAYOUTS, read_tree
from metatrail.datasets.specs import DataError
from metatrail.datasets.splits import split_classes
from metatrail.datasets.types import ImageClass, Listing, Picture, Request

QUERIES = 5  # of a class, at most; more cost a CPU much and teach little

Classes = list[ImageClass[Picture]]


def folder(request: Request) -> Listing:
    if request.images is None:
        raise DataError("Say where your images are: images=PATH, a folder, an archive or a table.")
    entries, facts, from_table = _entries(request.images.expanduser().absolute(), request.cache)
    for column in ("label", "domain", "task"):
        names = sorted({getattr(entry, column) for entry in entries})
        spellings = Counter(_composed(name).casefold() for name in names)
        if alike := [name for name in names if spellings[_composed(name).casefold()] > 1]:
            facts.append(f"These {column}s look alike and are kept apart: {some(alike, 10)}.")
    if request.kind == "online":
        return _stream(request, entries, facts)
    return _episodes(request, entries, facts, from_table)


def labelled(root: Path, cache: Path) -> dict[str, list[Picture]]:
    """The images of each class, as episodes would read them, from all domains and splits."""
    entries, _, from_table = _entries(root.expanduser().absolute(), cache)
    if not from_table:
        _refuse_repeated(entries, "or give one domain's folder")
    classes = _classes(LabelledImage(entry.picture, entry.label) for entry in entries)
    return {each.name: list(each.train) for each in classes}


def _stream(request: Request, entries: list[LabelledImage], facts: list[str]) -> Listing:
    classes = _classes(entries)
    if unseen := [c.title for c in classes if not c.train and any(c.parts)]:
        raise DataError(
            f"No training images for {some(unseen)}. A stream trains and tests on the same "
            "classes.\nFor splits with classes of their own, use experiment=folder_few_shot."
        )
    tasks = list(dict.fromkeys(entry.task for entry in entries if entry.task))
    domains = Counter(task for task, _ in {(entry.task, entry.domain) for entry in entries})
    if mixed := [task for task in tasks if domains[task] > 1]:
        raise DataError(f"A task has one domain, but task {some(mixed)} has several. Rename them.")
    if tasks:
        with suppress(ValueError):  # names that are not all numbers keep the table's order
            tasks = sorted(tasks, key=float)
        position = {task: index for index, task in enumerate(tasks)}
        classes.sort(key=lambda each: position[each.task])
        facts.append(f"Tasks come in the order {some(tasks, 10)}.")
    if any(entry.part for entry in entries):
        facts.append("Your splits are kept. A class that lacks one gives it a fifth of its train.")
    classes, copies = identified(classes, request.cache, own=True)
    return Listing(classes, ordered=bool(tasks), own=True, facts=facts + copies)


def _refuse_repeated(entries: list[LabelledImage], otherwise: str) -> None:
    domains = Counter(label for label, _ in {(entry.label, entry.domain) for entry in entries})
    if repeated := sorted(label for label in domains if domains[label] > 1):
        raise DataError(
            f"{some(repeated)}: found in several domains, so either one class or several.\n"
            "Merge the domains' folders (one class), give the folders distinct names (several), "
            f"{otherwise}."
        )


def _episodes(
    request: Request, entries: list[LabelledImage], facts: list[str], merge: bool
) -> Listing:
    if not merge:
        _refuse_repeated(entries, "give images= one domain, or use experiment=folder_stream")
    if any(entry.domain or entry.task for entry in entries):
        facts.append("Episodes draw their classes from all domains and tasks.")
    classes = _classes(entry._replace(domain="", task="") for entry in entries)
    if shared := [each.name for each in classes if sum(map(bool, each.parts)) > 1]:
        if own := [each.name for each in classes if not each.train and any(each.parts)]:
            raise DataError(
                f"Your splits share some classes ({some(shared)}) and not others ({some(own)}).\n"
                "Keep each class in one split, or have all in train, to be split by class for you."
            )
        classes = [ImageClass(c.name, [*c.train, *c.validation, *c.test]) for c in classes]
        facts.append("Your splits share their classes, so they are merged and split by class.")
    classes, copies = identified(classes, request.cache, own=True)
    classes = split_classes(classes, WAYS)
    facts.append(f"Validation classes: {some((c.name for c in classes if c.validation), 20)}.")
    facts.append(f"Test classes: {some((c.name for c in classes if c.test), 20)}.")
    return Listing(classes, queries=QUERIES, own=True, facts=facts + copies)


def _classes(entries: Iterable[LabelledImage]) -> Classes:
    parts: dict[tuple[str, str, str], tuple[list[Picture], list[Picture], list[Picture]]]
    parts = defaultdict(lambda: ([], [], []))
    for entry in entries:
        members = parts[entry.domain, entry.task, entry.label][entry.part]
        if entry.picture:
            members.append(entry.picture)
    return [
        ImageClass(label, *parts[domain, task, label], domain, task)
        for domain, task, label in sorted(parts)
    ]


def _entries(root: Path, cache: Path) -> tuple[list[LabelledImage], list[str], bool]:
    """The labelled images, what was made of the files, and whether a table gave the labels."""
    if not root.exists():
        raise DataError(f"{root} does not exist. Give a folder, an archive or a table.")
    if root.is_file() and is_table(root.name):
        if (table := read_table(Picture(str(root)))) is None:
            raise DataError(f"{root} needs a header with the columns path and label.")
        return table_entries(table, lambda path: _on_disk(root.parent / path)), _about(table), True
    if root.is_file() and not is_archive(root.name):
        raise DataError(
            f"{root} is no folder, zip, tar, CSV or Parquet file. Unpack it, or save it as one."
        )
    files, folders = list_files(root, cache)
    images = {name: picture for name, picture in files.items() if holds_image(name[-1], picture)}
    if not images:
        return _entries(_only_candidate(root, files), cache)
    tables = _label_tables(files)
    facts = []
    if ignored := ["/".join(name) for name in files if name not in images and name not in tables]:
        facts.append(f"Ignored, as not images ({len(ignored):,}): {some(ignored, 10)}.")
    if not tables:
        entries, layout = read_tree(root, images, folders)
        return entries, [f"Layout: {layout} in {root.name}.", *facts], False
    if len(tables) > 1:
        raise DataError(
            f"{root} holds several label tables: {some('/'.join(name) for name in tables)}.\n"
            "Give one as images=, or join them into one with a column split (train, val, test)."
        )
    ((name, table),) = tables.items()
    by_path = {_composed("/".join(image)): picture for image, picture in images.items()}

    def find(path: str) -> Picture | None:
        inside = by_path.get(_composed(posixpath.normpath(posixpath.join(*name[:-1], path))))
        return inside or (_on_disk(root.joinpath(*name[:-1], path)) if root.is_dir() else None)

    entries = table_entries(table, find)
    listed = {entry.picture for entry in entries}
    if unlisted := [path for path, picture in by_path.items() if picture not in listed]:
        raise DataError(
            f"{table.source} does not list these images: {some(unlisted)}.\nGive the unpacked "
            "table as images= to use only its rows, or move it away to use the folders' names."
        )
    return entries, _about(table) + facts, True


def _label_tables(files: Files) -> dict[Name, LabelTable]:
    """Tables of other things, such as class names, are not among them."""
    tables = {name: read_table(file) for name, file in files.items() if is_table(name[-1])}
    return {name: table for name, table in tables.items() if table}


def _only_candidate(root: Path, files: Files) -> Path:
    """In a folder without images, the one archive or table that can be meant."""
    names = [name for name in files if is_archive(name[-1])] or list(_label_tables(files))
    if not names or not root.is_dir():
        others = f", only {some('/'.join(name) for name in files)}" if files else ""
        raise DataError(f"{root} holds no images{others}.\n{LAYOUTS}")
    if len(names) > 1:
        choices = some(f"images={root.joinpath(*name)}" for name in names)
        raise DataError(f"{root} holds several data sets. Choose one: {choices}. Or unpack them.")
    return root.joinpath(*names[0])


def _about(table: LabelTable) -> list[str]:
    unused = f" Columns not used: {some(table.unused, 10)}." if table.unused else ""
    return [f"Layout: a table of {len(table.rows):,} rows, {table.source}.{unused}"]


def _on_disk(path: Path) -> Picture | None:
    spellings = (unicodedata.normalize(form, str(path)) for form in ("NFC", "NFD"))
    return next((Picture(each) for each in (str(path), *spellings) if posixpath.isfile(each)), None)


def _composed(text: str) -> str:
    """macOS stores an accent as a character of its own, and keyboards do not."""
    return unicodedata.normalize("NFC", text)

"""A user's own images as the classes of a stream, of episodes, or of a model's support."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from metatrail.datasets.files import duplicates
from metatrail.datasets.sources.own.collection import read_collection
from metatrail.datasets.sources.own.labelled_image import LabelledImage, composed
from metatrail.datasets.specs import DataError, Reading, some
from metatrail.datasets.splits import pooled
from metatrail.datasets.types import ImageClass, LeftOut, Listing, Picture, Request

QUERIES = 5  # of a class, at most; more cost a CPU much and teach little

Classes = list[ImageClass[Picture]]


def folder(request: Request) -> Listing:
    if request.images is None:
        raise DataError("Say where your images are: images=PATH, a folder, an archive or a table.")
    spec, is_stream = request.spec, request.kind == "online"
    found = read_collection(request.images, spec, request.cache, is_stream)
    rows, splits_from = found.rows, found.splits_from
    facts, warnings = [], list(_lookalikes(rows))
    if is_stream:
        classes, tasks = _classes(rows), _tasks(rows, spec)
        if tasks:
            position = {task: index for index, task in enumerate(tasks)}
            classes.sort(key=lambda each: position[each.task])
            facts.append(f"Tasks come in the order {some(tasks, 10)}.")
    else:
        if any(row.domain or row.task for row in rows):
            facts.append("Episodes draw their classes from all domains and tasks.")
        classes, tasks = _classes(row._replace(domain="", task="") for row in rows), []
        if _share_classes(classes, spec):
            warnings.append(
                "Your splits share their classes, so they are merged and split by class."
            )
            classes, splits_from = pooled(classes), ""
    classes = duplicates.with_contents(classes, request.cache)
    classes, disputed = duplicates.with_one_label(classes, skip=spec.unmatched == "skip")
    classes, copies = duplicates.without_identical(classes)
    return Listing(
        classes,
        queries=QUERIES,
        ordered=bool(tasks),
        own=True,
        facts=facts,
        warnings=warnings,
        left_out=found.left_out + disputed + copies,
        labels_from=found.labels_from,
        splits_from=splits_from,
        groups_from=found.groups_from,
    )


def labelled(root: Path, reading: Reading, cache: Path) -> tuple[Classes, list[LeftOut]]:
    """The classes as episodes would read them, from all domains and splits."""
    found = read_collection(root, reading, cache, as_stream=False)
    return _classes(LabelledImage(row.picture, row.label) for row in found.rows), found.left_out


def _lookalikes(rows: list[LabelledImage]) -> Iterable[str]:
    for column in ("label", "domain", "task"):
        folded = {
            name: composed(name).casefold().strip() for name in {getattr(r, column) for r in rows}
        }
        spellings = Counter(folded.values())
        if alike := sorted(name for name in folded if spellings[folded[name]] > 1):
            yield f"These {column}s look alike and are kept apart: {some(alike, 10)}."


def _tasks(rows: list[LabelledImage], reading: Reading) -> list[str]:
    """In the stream's order, if the user has fixed them."""
    tasks = list(dict.fromkeys(row.task for row in rows if row.task))
    domains = Counter(task for task, _ in {(row.task, row.domain) for row in rows})
    if mixed := [task for task in tasks if domains[task] > 1]:
        raise DataError(
            f"A task has one domain, but task {some(mixed)} has several. Rename them.",
            [reading.dropping("domain"), reading.dropping("task")],
        )
    with suppress(ValueError):  # names that are not all numbers keep the table's order
        return sorted(tasks, key=float)
    return tasks


def _share_classes(classes: Classes, reading: Reading) -> bool:
    """Whether the user's splits are of images, while episodes need splits of classes."""
    shared = [each.name for each in classes if sum(map(bool, each.parts)) > 1]
    if shared and (own := [each.name for each in classes if not each.train and any(each.parts)]):
        raise DataError(
            f"Your splits share some classes ({some(shared)}) and not others ({some(own)}).\n"
            "Keep each class in one split.",
            [reading.dropping("split")],
        )
    return bool(shared)


def _classes(rows: Iterable[LabelledImage]) -> Classes:
    parts: dict[tuple[str, str, str], tuple[list[Picture], list[Picture], list[Picture]]]
    parts = defaultdict(lambda: ([], [], []))
    for row in rows:
        members = parts[row.domain, row.task, row.label][row.part]
        if row.picture:
            members.append(row.picture._replace(group=row.group) if row.group else row.picture)
    return [
        ImageClass(label, *parts[domain, task, label], domain, task)
        for domain, task, label in sorted(parts)
    ]

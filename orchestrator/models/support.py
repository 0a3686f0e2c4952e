"""The labelled images that a model adapts to, read as `images=` is."""

import logging
import os
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from metatrail.algorithms.core import Task
from metatrail.datasets.cache import default_cache
from metatrail.datasets.files import buckets, levels
from metatrail.datasets.files.archives import list_files
from metatrail.datasets.files.duplicates import with_contents, with_one_label
from metatrail.datasets.files.images import holds_image
from metatrail.datasets.sharding.decoding import read_inputs
from metatrail.datasets.sources.own.listing import labelled
from metatrail.datasets.specs import Choice, DataError, Reading, some
from metatrail.datasets.types import ImageClass, LeftOut, Picture
from metatrail.orchestrator.models.paths import PathLike

Support = PathLike | Mapping[str, Sequence[PathLike]] | Any
"""Labelled images in any form that `images=` takes, or image files by label."""

Classes = list[ImageClass[Picture]]


class Examples(NamedTuple):
    labels: list[str]
    task: Task
    preprocessing: dict[str, Any]


def read_support(
    support: Support, settings: Sequence[str], preprocessing: dict[str, Any]
) -> Examples:
    """`settings` are `data.KEY=VALUE`, as in a sweep."""
    reading = reading_from(settings)
    classes = labelled_images(support, reading)
    require_two(classes)
    pictures = [picture for each in classes for picture in each.train]
    preprocessing = with_levels(preprocessing, pictures, reading)
    rows = torch.from_numpy(read_inputs(pictures, preprocessing))
    numbers = np.repeat(np.arange(len(classes)), [len(each.train) for each in classes])
    task = Task(rows, np.arange(len(rows)), numbers, len(classes))
    return Examples([each.name for each in classes], task, preprocessing)


def reading_from(settings: Sequence[str]) -> Reading:
    if not settings:
        return Reading()
    from metatrail.orchestrator.config.keys import reading_of  # Hydra is slow to import

    return reading_of(settings)


def labelled_images(support: Support, reading: Reading) -> Classes:
    """Each image has its digest. What is left out is named in a warning."""
    classes, left_out = _classes(support, reading)
    # The order of the files stays, since a learner's minibatches follow it.
    known = {(p.path, p.member): p for c in with_contents(classes, None) for p in c.train}
    classes = [each.map(lambda part: [known[p.path, p.member] for p in part]) for each in classes]
    classes, disputed = with_one_label(classes, skip=reading.unmatched == "skip")
    small = [each.name for each in classes if len(each.train) < (reading.min_images or 0)]
    classes = [each for each in classes if len(each.train) >= (reading.min_images or 0)]
    if empty := [each.name for each in classes if not each.train]:
        raise DataError(
            f"No images for {some(empty)}. Add some, or remove these classes.",
            [Choice({"data.min_images": "1"}, "leave them out")],
        )
    for each in (*left_out, *disputed, *LeftOut.of("Classes that are too small", small)):
        logging.getLogger(__name__).warning(f"Left out. {each}")
    return classes


def with_lone_class(support: Support) -> Support:
    """One class's folder within a folder, which a sweep would refuse, as images by label."""
    if not (isinstance(support, str | os.PathLike) and Path(support).is_dir()):
        return support
    files, _ = list_files(Path(support), default_cache())
    folders = {name[:-1] for name in files}
    if len(folders) != 1 or () in folders or not all(holds_image(n[-1], files[n]) for n in files):
        return support
    return {folders.pop()[-1]: [file.path for file in files.values()]}


def require_two(classes: Sized) -> None:
    if len(classes) < 2:
        raise DataError(f"The support needs 2 or more classes, and it has {len(classes)}.")


def with_levels(
    preprocessing: dict[str, Any], pictures: Sequence[Picture], reading: Reading
) -> dict[str, Any]:
    """With the range of any images of over 8 bits."""
    ranges = levels.ranges_for(pictures, reading.levels, preprocessing.get("levels", {}))
    return preprocessing | {"levels": ranges} if ranges else preprocessing


def _classes(support: Support, reading: Reading) -> tuple[Classes, list[LeftOut]]:
    if isinstance(support, str | os.PathLike):
        root = buckets.on_disk(buckets.place_of(os.fspath(support)), default_cache())
        return labelled(root, reading, default_cache())
    from metatrail.datasets.sources.own import in_memory  # Arrow is slow to import

    if isinstance(support, Mapping) and not in_memory.is_data_set(support):
        labels = sorted(support, key=str)
        return [ImageClass(x, [Picture(str(path)) for path in support[x]]) for x in labels], []
    return labelled(in_memory.saved(support, default_cache()), reading, default_cache())

"""Pictures to rows, the same way for a shard and for a prediction."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets.files import images
from metatrail.datasets.files.similarity import THUMBNAIL, Thumbnails, blank, thumbnail
from metatrail.datasets.sharding import backbone, transforms
from metatrail.datasets.specs import DataError, some
from metatrail.datasets.types import Picture

BATCH = 32  # pictures that a backbone takes at once


class DecodeJob(NamedTuple):
    """A picture is decoded once and gives a row for each transform."""

    picture: Picture
    transforms: tuple[str, ...] = ("",)


class Decoded(NamedTuple):
    rows: NDArray[Any]
    marks: NDArray[np.uint64]  # for each row, a hash of its picture's pixels before the transform
    thumbnails: Thumbnails  # for each picture, if they were asked for
    problems: list[str]


def decode(jobs: Sequence[DecodeJob], preprocessing: images.Preprocessing) -> Decoded:
    """A job without transforms gives a thumbnail alone."""
    decoded = _frames(jobs, preprocessing)
    if preprocessing.get("backbone") and len(decoded.rows):
        return decoded._replace(rows=backbone.features(decoded.rows, preprocessing))
    return decoded


def _frames(jobs: Sequence[DecodeJob], preprocessing: images.Preprocessing) -> Decoded:
    prepare = backbone.fit if preprocessing.get("backbone") else images.fit
    side = images.smallest_side(preprocessing)
    rows, marks, thumbnails, problems = [], [], [], []
    for job in jobs:
        try:
            image = images.read_image(job.picture, side, preprocessing.get("levels"))
        except Exception as error:  # decoders raise errors of every type on damaged files
            problems.append(f"{job.picture} ({error})")
            continue
        if preprocessing.get("thumbnails"):
            thumbnails.append(thumbnail(image))
        if not job.transforms:
            continue
        image = prepare(image, preprocessing)
        mark = int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:8])
        rows += [
            images.to_array(transforms.apply(transform, image)) for transform in job.transforms
        ]
        marks += [mark] * len(job.transforms)
    small = np.frombuffer(b"".join(thumbnails), THUMBNAIL)
    return Decoded(np.array(rows, np.uint8), np.array(marks, np.uint64), small, problems)


def decode_for_shard(
    jobs: Sequence[DecodeJob], preprocessing: images.Preprocessing, device: str
) -> Decoded:
    """A backbone's rounding depends on the size of its batch, so the last one is filled up too.

    An image then has the same features whatever it was decoded with.
    """
    if not preprocessing.get("backbone"):
        return decode(jobs, preprocessing)
    frames, marks, thumbnails, problems = _frames(jobs, preprocessing)
    if problems or not len(frames):
        return Decoded(frames, marks, thumbnails, problems)
    batches = (np.arange(start, start + BATCH) for start in range(0, len(frames), BATCH))
    features = [
        backbone.features(frames.take(batch, 0, mode="clip"), preprocessing, device)
        for batch in batches
    ]
    return Decoded(np.concatenate(features)[: len(frames)], marks, thumbnails, [])


def read_inputs(
    files: Sequence[Picture | Path | str], preprocessing: images.Preprocessing
) -> NDArray[Any]:
    """Image files as a shard would hold them: uint8 pixels, or a backbone's features."""
    if not files:
        raise DataError("No image files were given.")
    jobs = [DecodeJob(file if isinstance(file, Picture) else Picture(str(file))) for file in files]
    preprocessing = {**preprocessing, "thumbnails": True}
    batches = [decode(jobs[i : i + BATCH], preprocessing) for i in range(0, len(jobs), BATCH)]
    if problems := [problem for batch in batches for problem in batch.problems]:
        raise images.unreadable(problems)
    if flat := blank(np.concatenate([batch.thumbnails for batch in batches])).tolist():
        logging.getLogger(__name__).warning(f"Blank images: {some(jobs[i].picture for i in flat)}.")
    return np.concatenate([batch.rows for batch in batches])

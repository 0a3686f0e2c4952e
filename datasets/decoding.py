"""The work of one Ray task: a batch of pictures to rows of a shard."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets import images, looks
from metatrail.datasets.near_copies import THUMBNAIL, Thumbnails, thumbnail
from metatrail.datasets.records import Picture

BATCH = 32  # pictures that a backbone takes at once


class Job(NamedTuple):
    """A picture is decoded once and gives a row for each look."""

    picture: Picture
    looks: tuple[str, ...] = ("",)


class Decoded(NamedTuple):
    rows: NDArray[Any]
    marks: NDArray[np.uint64]  # for each row, a hash of its picture's pixels before the look
    thumbnails: Thumbnails  # for each picture, if they were asked for
    problems: list[str]


def decode(jobs: Sequence[Job], preprocessing: images.Preprocessing) -> Decoded:
    """A job without looks gives a thumbnail alone."""
    prepare, finish = images.fit, None
    if preprocessing.get("backbone"):
        from metatrail.datasets import backbone

        prepare, finish = backbone.fit, backbone.features
    side = images.smallest_side(preprocessing)
    rows, marks, thumbnails, problems = [], [], [], []
    for job in jobs:
        try:
            image = images.read_image(job.picture, side)
        except Exception as error:  # decoders raise errors of every type on damaged files
            problems.append(f"{job.picture} ({error})")
            continue
        if preprocessing.get("thumbnails"):
            thumbnails.append(thumbnail(image))
        if not job.looks:
            continue
        image = prepare(image, preprocessing)
        mark = int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:8])
        rows += [images.to_array(looks.apply(look, image)) for look in job.looks]
        marks += [mark] * len(job.looks)
    pixels = np.array(rows, np.uint8)
    inputs = finish(pixels, preprocessing) if finish and rows else pixels
    return Decoded(inputs, np.array(marks, np.uint64), np.array(thumbnails, THUMBNAIL), problems)

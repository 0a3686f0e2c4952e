"""What a classifier keeps of the images that it was fitted to. Pixels are no part of it."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from metatrail.datasets.files.similarity import THUMBNAIL, blank, edges_of
from metatrail.datasets.specs import some
from metatrail.datasets.types import Picture
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models.fitted.encoder import Array, Encoder

MOST_VALUES = 2**28  # in all rows of a support: 350,000 images of 768 features
BITS = 256
COPY_BITS = 12  # in which a resized or recompressed copy's sketch may differ: a cosine of 0.99


class Seen(NamedTuple):
    """A row for each image."""

    labels: Array  # indices
    digests: Array  # of the files, `[n, 32]` characters
    groups: Array  # a hash of its patient, say, or else of itself
    sketches: Array  # `[n, BITS / 8]`
    features: Array  # what the head is fitted to; no columns if that was the images themselves

    def take(self, rows: Array) -> "Seen":
        return Seen(*(column[rows] for column in self))

    def digest_texts(self) -> list[str]:
        return [row.tobytes().decode() for row in self.digests]


def read(encoder: Encoder, pictures: Sequence[Picture], verb: str, total: int = 0) -> Seen:
    """With labels of 0. `total` counts these and any that they will join."""
    features, thumbnails = np.empty(0), []
    for n, (_, ((row, *_), thumbnail)) in enumerate(encoder.all(pictures, verb)):
        if n == 0:
            if total > (most := MOST_VALUES // row.size):
                raise Refusal(f"This model takes up to {most:,} support images, not {total:,}.")
            features = np.empty((len(pictures), *row.shape[1:]), row.dtype)
        features[n] = row[0]
        thumbnails.append(thumbnail)
    if flat := blank(np.frombuffer(b"".join(thumbnails), THUMBNAIL)).tolist():
        logging.getLogger(__name__).warning(f"Blank images: {some(pictures[n] for n in flat)}.")
    digests = np.array([each.digest for each in pictures], "S32")[:, None].view(np.uint8)
    groups = (
        hashes(each.group or each.digest or str(each) for each in pictures)
        .view(np.int64)[:, 0]
        .copy()
    )
    sketches = sketches_of(pictures, thumbnails)
    return Seen(np.zeros(len(pictures), np.int64), digests, groups, sketches, features)


def sketches_of(pictures: Sequence[Picture], thumbnails: Sequence[bytes]) -> Array:
    """The sides of random planes on which an image's edges lie. A blank one is nobody's copy."""
    found = []
    for part in batched(zip(pictures, thumbnails, strict=True), 1024, strict=False):
        small = np.frombuffer(b"".join(each for _, each in part), THUMBNAIL)
        edges = edges_of(small)
        # Unlike a random generator's, these bytes are the same in every version of NumPy.
        noise = hashlib.shake_128(b"planes").digest(edges.shape[1] * BITS)
        planes = np.frombuffer(noise, np.uint8).reshape(-1, BITS) - np.float32(127.5)
        found.append(np.packbits(edges @ planes > 0, axis=1))
        found[-1][blank(small)] = hashes(part[row][0].digest for row in blank(small))
    return np.concatenate(found)


def are_copies(sketch: Array, others: Array) -> Array:
    return np.asarray(np.bitwise_count(others ^ sketch).sum(1) <= COPY_BITS)


def hashes(texts: Iterable[str]) -> Array:
    digests = (hashlib.sha256(text.encode(errors="surrogateescape")).digest() for text in texts)
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 32)

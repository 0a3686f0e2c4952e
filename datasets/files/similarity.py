"""Finds recompressed, resized and slightly retouched copies among a user's own images.

Two images are copies if the edges of their thumbnails correlate. How closely they must depends on
how much there is to see: two plain strokes can agree by chance, and two photographs cannot.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 32
THUMBNAIL = np.dtype([("grey", "u1", (SIDE, SIDE)), ("colour", "u1", 48), ("side", "u4")])
"""`colour` is 4 x 4 pixels, and `side` is the shorter one of the image as it was decoded."""

FREQUENCY = np.hypot(*np.mgrid[:SIDE, :SIDE]).astype(np.float32)
# Edges count for more than shading. The finest ones fade out, as they do when an image is resized.
EMPHASIS = FREQUENCY * np.clip((26 - FREQUENCY) / 8, 0, 1)
COARSE = FREQUENCY[EMPHASIS > 0] <= 8

# Copies correlate to within a tolerance of 1. It grows with detail, and lies below the distance of
# distinct drawings of equal detail in Omniglot and in MNIST's test file.
TIGHTEST, LOOSEST = 0.008, 0.2
RICH_DETAIL = 28_000  # that of a busy photograph, from which on the tolerance is the loosest
SAME_COLOUR = 16  # levels of 255
TREES, LEAF = 16, 64
AT_ONCE = 2048  # thumbnails in one transform

Thumbnails = NDArray[Any]
Indices = NDArray[np.intp]


def thumbnail(image: Image.Image) -> tuple[NDArray[np.uint8], NDArray[np.uint8], int]:
    """The fields of `THUMBNAIL`."""
    grey = image.convert("L").resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    colour = image.reduce((-(-image.width // 4), -(-image.height // 4))).convert("RGB")
    return np.asarray(grey), np.asarray(colour.resize((4, 4))).ravel(), min(image.size)


def copy_groups(thumbnails: Thumbnails, labels: Indices) -> Indices:
    """A number for each image, which it shares with its copies and with theirs.

    Images of different labels must also agree in colour, which may be all that parts two classes.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges, tolerance = _edges(thumbnails["grey"])
    coarse, count = edges[:, COARSE], len(edges)
    groups = np.arange(count)
    random = np.random.default_rng(0)
    for _ in range(TREES if count > LEAF else 1):
        pairs = []
        for leaf in _leaves(coarse, np.arange(count), random):
            own = edges[leaf]
            alike = 1 - own @ own.T < np.minimum.outer(tolerance[leaf], tolerance[leaf])
            pairs.append(leaf[np.argwhere(alike & (groups[leaf, None] < groups[leaf]))])
        first, second = np.concatenate(pairs).T
        colours = thumbnails["colour"]
        tint = np.abs(colours[first].astype(np.int16) - colours[second]).max(1, initial=0)
        joined = (labels[first] == labels[second]) | (tint <= SAME_COLOUR)
        links = np.ones(joined.sum(), bool), (groups[first[joined]], groups[second[joined]])
        groups = connected_components(coo_array(links, shape=(count, count)), False)[1][groups]
    return groups


def _edges(grey: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """For each image a unit vector, and how far below 1 a copy's product with it may be."""
    from scipy.fft import dctn, idctn

    vectors = np.empty((len(grey), len(COARSE)), np.float32)
    detail = np.empty(len(grey), np.float32)
    for start in range(0, len(grey), AT_ONCE):
        part = slice(start, start + AT_ONCE)
        spectra = dctn(grey[part].astype(np.float32), axes=(1, 2), norm="ortho") * EMPHASIS
        # A blank image keeps a vector of about zero, and so is nobody's copy.
        spectra /= np.linalg.norm(spectra, axis=(1, 2), keepdims=True) + 0.1
        vectors[part] = spectra[:, EMPHASIS > 0]
        pixels = idctn(spectra, axes=(1, 2), norm="ortho")
        detail[part] = _spread(vectors[part]) * _spread(pixels.reshape(len(pixels), -1))
    return vectors, np.clip(LOOSEST * (detail / RICH_DETAIL) ** 1.5, TIGHTEST, LOOSEST)


def _spread(unit: NDArray[np.float32]) -> NDArray[np.float32]:
    """Over how many entries each row's energy is spread: its participation ratio."""
    energy = unit * unit
    spread: NDArray[np.float32] = 1 / (np.einsum("ij,ij->i", energy, energy) + 1e-9)
    return spread


def _leaves(
    points: NDArray[np.float32], among: Indices, random: np.random.Generator
) -> Iterator[Indices]:
    """A random projection tree. Near points mostly share a leaf, so few pairs are compared."""
    if len(among) <= LEAF:
        yield among
        return
    heights = points[among] @ random.standard_normal(points.shape[1], np.float32)
    cut = len(among) // 2
    order = among[np.argpartition(heights, cut)]
    yield from _leaves(points, order[:cut], random)
    yield from _leaves(points, order[cut:], random)

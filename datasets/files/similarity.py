"""Finds recompressed, resized, mirrored and slightly retouched copies among a user's own images.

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

DOWN, ACROSS = np.mgrid[:SIDE, :SIDE]
FREQUENCY = np.hypot(DOWN, ACROSS).astype(np.float32)
# Edges count for more than shading. The finest ones fade out, as they do when an image is resized.
EMPHASIS = FREQUENCY * np.clip((26 - FREQUENCY) / 8, 0, 1)
# An edge vector lists first the frequencies that a mirror leaves alone, then those that it negates.
EVEN, ODD = ((EMPHASIS > 0) & (parity == ACROSS % 2) for parity in (0, 1))
COARSE = np.flatnonzero(FREQUENCY[EVEN] <= 10)

# Copies correlate to within a tolerance of 1. It grows with detail, and lies below the distance of
# distinct drawings of equal detail in Omniglot and in MNIST's test file.
TIGHTEST, LOOSEST = 0.008, 0.2
RICH_DETAIL = 28_000  # that of a busy photograph, from which on the tolerance is the loosest
PHOTO_TOLERANCE = 0.06  # from which on an image's mirror and its middle are looked for too
CROP = 0.035  # of each side; that matches crops of 2% to 5%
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

    count, grey = len(thumbnails), thumbnails["grey"]
    edges, tolerance = (
        np.empty((2 * count, EVEN.sum() + ODD.sum()), np.float32),
        np.empty(2 * count),
    )
    _find_edges(grey, np.arange(count), 0, edges, tolerance)
    photos = np.flatnonzero(tolerance[:count] >= PHOTO_TOLERANCE)
    _find_edges(grey, photos, CROP, edges[count:], tolerance[count:])
    images = np.concatenate([np.arange(count), photos])  # behind each row of `edges`
    coarse, groups, random = (
        edges[: len(images), COARSE],
        np.arange(count),
        np.random.default_rng(0),
    )
    for _ in range(TREES if len(images) > LEAF else 1):
        pairs = []
        for leaf in _leaves(coarse, np.arange(len(images)), random):
            own = images[leaf]
            alike = _alike(edges[leaf], tolerance[own], labels[own])
            pairs.append(own[np.argwhere(alike & (groups[own, None] < groups[own]))])
        first, second = np.concatenate(pairs).T
        colours = thumbnails["colour"]
        tint = np.abs(colours[first].astype(np.int16) - colours[second]).max(1, initial=0)
        joined = (labels[first] == labels[second]) | (tint <= SAME_COLOUR)
        links = np.ones(joined.sum(), bool), (groups[first[joined]], groups[second[joined]])
        groups = connected_components(coo_array(links, shape=(count, count)), False)[1][groups]
    return groups


def _alike(edges: NDArray[np.float32], tolerance: NDArray[Any], labels: Indices) -> NDArray[Any]:
    """For every pair. A mirror image under another label is no copy: think of b and d."""
    even, odd = (part @ part.T for part in np.split(edges, [EVEN.sum()], 1))
    allowed = np.minimum.outer(tolerance, tolerance)
    may_mirror = (allowed >= PHOTO_TOLERANCE) & (labels[:, None] == labels)
    alike: NDArray[Any] = 1 - even - np.where(may_mirror, np.abs(odd), odd) < allowed
    return alike


def _find_edges(
    grey: NDArray[np.uint8],
    which: Indices,
    crop: float,
    edges: NDArray[Any],
    tolerance: NDArray[Any],
) -> None:
    """Fills in a unit vector for each image, and how far below 1 its product with a copy may be."""
    # The cosine transform, and the same of the middle: the image's series, sampled more closely.
    whole, middle = (_cosines(np.arange(0.5, SIDE) / SIDE * (1 - 2 * x) + x) for x in (0, crop))
    transform = whole @ middle.T @ whole
    for start in range(0, len(which), AT_ONCE):
        images = grey[which[start : start + AT_ONCE]].astype(np.float32)
        spectra = transform @ images @ transform.T * EMPHASIS
        # A blank image keeps a vector of about zero, and so is nobody's copy.
        spectra /= np.linalg.norm(spectra, axis=(1, 2), keepdims=True) + 0.1
        part, pixels = slice(start, start + len(images)), whole.T @ spectra @ whole
        edges[part] = np.hstack([spectra[:, EVEN], spectra[:, ODD]])
        detail = _spread(edges[part]) * _spread(pixels.reshape(len(pixels), -1))
        tolerance[part] = np.clip(LOOSEST * (detail / RICH_DETAIL) ** 1.5, TIGHTEST, LOOSEST)


def _cosines(places: NDArray[Any]) -> NDArray[np.float32]:
    """The orthonormal basis, `[frequencies, places]`, at places from 0 to 1."""
    basis = np.cos(np.pi * np.arange(SIDE)[:, None] * places) * (2 / SIDE) ** 0.5
    basis[0] /= 2**0.5
    return np.asarray(basis, np.float32)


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

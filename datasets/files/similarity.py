"""Finds recompressed, resized, mirrored and slightly retouched copies among a user's own images.

Two images are copies if the edges of their thumbnails correlate. How closely they must depends on
how much there is to see: two plain strokes can agree by chance, and two photographs cannot.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from threadpoolctl import threadpool_limits

from metatrail.datasets.files.inventory import make_room

SIDE = 32
THUMBNAIL = np.dtype([("grey", "u1", (SIDE, SIDE)), ("colour", "u1", 48), ("side", "<u4")])
"""`colour` is 4 x 4 pixels, and `side` is the shorter one of the image as it was decoded."""

DOWN, ACROSS = np.mgrid[:SIDE, :SIDE]
FREQUENCY = np.hypot(DOWN, ACROSS).astype(np.float32)
# Edges count for more than shading. The finest ones fade out, as they do when an image is resized.
EMPHASIS = FREQUENCY * np.clip((26 - FREQUENCY) / 8, 0, 1)
# An edge vector lists first the frequencies that a mirror leaves alone, then those that it negates.
EVEN, ODD = ((EMPHASIS > 0) & (parity == ACROSS % 2) for parity in (0, 1))
ORDER = np.concatenate([np.flatnonzero(EVEN), np.flatnonzero(ODD)])
COARSE = np.flatnonzero(FREQUENCY[EVEN] <= 10)

# Copies correlate to within a tolerance of 1. It grows with detail, and lies below the distance of
# distinct drawings of equal detail in Omniglot and in MNIST's test file.
TIGHTEST, LOOSEST = 0.008, 0.2
RICH_DETAIL = 28_000  # that of a busy photograph, from which on the tolerance is the loosest
PHOTO_TOLERANCE = 0.06  # from which on an image's mirror and its middle are looked for too
CROP = 0.035  # of each side; that matches crops of 2% to 5%
SAME_COLOUR = 16  # levels of 255
TREES, LEAF_BITS = 12, 5  # a leaf holds up to 32 images
AT_ONCE = 1024  # images in one array operation
MOST_IN_MEMORY = 2**28  # bytes of edge vectors

Thumbnails = NDArray[Any]
Floats = NDArray[np.float32]
Indices = NDArray[np.intp]


def thumbnail(image: Image.Image) -> bytes:
    """One `THUMBNAIL`."""
    grey = image.convert("L").resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    colour = image.reduce((-(-image.width // 4), -(-image.height // 4))).convert("RGB")
    return grey.tobytes() + colour.resize((4, 4)).tobytes() + min(image.size).to_bytes(4, "little")


def blank(thumbnails: Thumbnails) -> Indices:
    """The images that are one flat colour."""
    return np.flatnonzero(np.ptp(thumbnails["grey"], axis=(1, 2)) <= 1)


def edges_of(thumbnails: Thumbnails) -> Floats:
    """Unit vectors, which copies nearly share."""
    return _spectra(thumbnails["grey"], crop=0)[:, ORDER]


def linked(groups: Indices, pairs: Indices) -> Indices:
    """The groups, merged wherever a pair of images links two."""
    return _components(groups[pairs[:, 0]], groups[pairs[:, 1]], len(groups))[groups]


def copy_groups(thumbnails: Thumbnails, labels: Indices, cache: Path | None = None) -> Indices:
    """A number for each image, which it shares with its copies and with theirs.

    Images of different labels must also agree in colour, which may be all that parts two classes.
    """
    count, grey, colours = len(thumbnails), thumbnails["grey"], thumbnails["colour"]
    edges, tolerance = _room_for(2 * count, cache), np.empty(count, np.float32)

    def find_whole(part: Indices) -> None:
        spectra = _spectra(grey[part], crop=0)
        edges[part], tolerance[part] = spectra[:, ORDER], _tolerance(spectra)

    def find_middle(part: Indices) -> None:
        edges[part] = _spectra(grey[images[part]], CROP)[:, ORDER]

    def search(tree: int) -> Indices:
        leaves, pairs = _leaves(coarse, np.random.default_rng(tree)), []
        for rows in np.array_split(leaves, -(-leaves.size // AT_ONCE)):
            own = images[rows]
            leaf, one, other = _alike(edges[rows], tolerance[own], labels[own]).nonzero()
            pairs.append([own[leaf, one], own[leaf, other]])
        first, second = np.hstack(pairs)
        tint = np.abs(colours[first].astype(np.int16) - colours[second]).max(1, initial=0)
        joined = (labels[first] == labels[second]) | (tint <= SAME_COLOUR)
        return _components(first[joined], second[joined], count)

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool, threadpool_limits(1):
        list(pool.map(find_whole, _parts(0, count)))
        # The image behind each row of `edges`.
        images = np.concatenate([np.arange(count), np.flatnonzero(tolerance >= PHOTO_TOLERANCE)])
        list(pool.map(find_middle, _parts(count, len(images))))
        coarse, groups = edges[: len(images), COARSE], np.arange(count)
        for found in pool.map(search, range(TREES)):
            groups = _components(groups, count + found, 2 * count)[groups]
            groups = np.unique(groups, return_inverse=True)[1]
    return groups


def _room_for(vectors: int, cache: Path | None) -> Floats:
    """Many edge vectors lie in a file without a name, whose pages the system can drop."""
    shape = (vectors, len(ORDER))
    if (size := 4 * vectors * len(ORDER)) <= MOST_IN_MEMORY or cache is None:
        return np.empty(shape, np.float32)
    make_room(cache, size, "The search for near-copies")
    with tempfile.TemporaryFile(dir=cache) as file:
        return np.asarray(np.memmap(file, np.float32, "w+", shape=shape))


def _parts(start: int, stop: int) -> list[Indices]:
    return [np.arange(at, min(at + AT_ONCE, stop)) for at in range(start, stop, AT_ONCE)]


def _components(first: Indices, second: Indices, count: int) -> Indices:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    found: Indices = connected_components(links, directed=False)[1]
    return found


def _leaves(points: Floats, random: np.random.Generator) -> Indices:
    """Of a random projection tree, `[leaves, points]`. Near points mostly share one, so only the
    pairs within a leaf are compared."""
    depth = max((len(points) - 1).bit_length() - LEAF_BITS, 0)
    nodes = np.resize(np.arange(len(points)), (1, -(-len(points) // 2**depth) * 2**depth))
    for heights in random.standard_normal((depth, points.shape[1]), np.float32) @ points.T:
        order = heights[nodes].argpartition(nodes.shape[1] // 2)
        nodes = np.take_along_axis(nodes, order, 1).reshape(2 * len(nodes), -1)
    return nodes


def _alike(edges: Floats, tolerance: Floats, labels: Indices) -> NDArray[np.bool_]:
    """For every pair in each leaf. A mirror image under another label is no copy, as b and d."""
    even, odd = (x @ x.swapaxes(1, 2) for x in np.split(edges, [EVEN.sum()], 2))
    allowed = np.minimum(tolerance[:, :, None], tolerance[:, None])
    may_mirror = (allowed >= PHOTO_TOLERANCE) & (labels[:, :, None] == labels[:, None])
    return np.triu(1 - even - np.where(may_mirror, np.abs(odd), odd) < allowed, 1)


def _spectra(grey: NDArray[np.uint8], crop: float) -> Floats:
    """Cosine transforms with their edges stressed, as flat unit vectors."""
    whole = _cosines(0)
    transform = whole @ _cosines(crop).T @ whole  # the image's series, sampled more closely
    spectra = (transform @ grey.astype(np.float32) @ transform.T * EMPHASIS).reshape(len(grey), -1)
    # A blank image keeps a vector of about zero, and so is nobody's copy.
    unit: Floats = spectra / (np.sqrt(np.einsum("ij,ij->i", spectra, spectra))[:, None] + 0.1)
    return unit


def _cosines(crop: float) -> Floats:
    """The orthonormal basis, `[frequencies, pixels]`, over the middle of an axis."""
    places = crop + (1 - 2 * crop) * np.arange(0.5, SIDE) / SIDE
    basis = np.cos(np.pi * np.arange(SIDE)[:, None] * places) * (2 / SIDE) ** 0.5
    basis[0] /= 2**0.5
    return np.asarray(basis, np.float32)


def _tolerance(spectra: Floats) -> Floats:
    """Detail is over how many frequencies, times over how many pixels, the edges are spread."""
    pixels = _cosines(0).T @ spectra.reshape(-1, SIDE, SIDE) @ _cosines(0)
    energies = (np.square(each.reshape(len(each), -1)) for each in (spectra, pixels))
    frequencies, places = (1 / (np.einsum("ij,ij->i", x, x) + 1e-9) for x in energies)
    detail = np.minimum(frequencies * places / RICH_DETAIL, 1)
    return np.asarray(np.maximum(LOOSEST * detail**1.5, TIGHTEST), np.float32)

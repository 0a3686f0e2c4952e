"""Rainbow streams (Finn et al., 2019): ten digits a task, in one colour, scale and rotation."""

import gzip
import hashlib
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets.files.downloads import Remote, fetch
from metatrail.datasets.sharding.transforms import COLOURS, SCALES, TURNS
from metatrail.datasets.specs import DataError
from metatrail.datasets.splits import split_images
from metatrail.datasets.types import ImageClass, Listing, Picture, Request

MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
MNIST = [
    Remote(f"{name}-ubyte.gz", f"sha256:{checksum}", MIRRORS)
    for name, checksum in {
        "train-images-idx3": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "t10k-images-idx3": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "train-labels-idx1": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-labels-idx1": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    }.items()
]


def mnist(request: Request) -> Listing:
    """56 tasks of 900 + 100 images. MNIST's two parts are pooled: neither has 5,600 fives."""
    contents = [_unpacked(request, remote) for remote in MNIST]
    images = np.concatenate([np.frombuffer(c, np.uint8, offset=16) for c in contents[:2]])
    labels = np.concatenate([np.frombuffer(c, np.uint8, offset=8) for c in contents[2:]])
    styles = product(COLOURS, SCALES, TURNS)
    return Listing(_dealt(images.reshape(-1, 784), labels, styles, train=90, test=10), size=28)


def digits(request: Request) -> Listing:
    """12 tasks of 100 + 40 images, from the 8x8 digits that come with scikit-learn."""
    package = find_spec("sklearn")  # importing it would take a second
    assert package is not None and package.origin is not None
    path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = np.loadtxt(path, delimiter=",")
    images = (table[:, :-1] * 255 / 16).round().astype(np.uint8)
    styles = product(("red", "green", "blue"), SCALES, TURNS[:2])
    classes = _dealt(images, table[:, -1].astype(np.uint8), styles, train=10, test=4)
    note = "A small stand-in for Rainbow MNIST, made of scikit-learn's 8x8 digits."
    return Listing(classes, size=16, notes=[note])


def _unpacked(request: Request, remote: Remote) -> bytes:
    path = fetch(request, "mnist", remote)
    packed = path.read_bytes()
    if f"sha256:{hashlib.sha256(packed).hexdigest()}" != remote.checksum:
        raise DataError(
            f"{path} is damaged or is not MNIST's (wrong checksum). "
            "Delete it, and it is downloaded again."
        )
    return gzip.decompress(packed)


def _dealt(
    images: NDArray[np.uint8],
    labels: NDArray[np.uint8],
    styles: Iterable[tuple[str, ...]],
    train: int,
    test: int,
) -> list[ImageClass[Picture]]:
    """Deal each digit's images out to the tasks, so that no image is in two."""
    found: dict[str, tuple[int, Picture]] = {}
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        pixels = image.tobytes()
        digest = hashlib.sha256(pixels).hexdigest()[:32]
        found[digest] = label, Picture(f"digit {index}", "", digest, (), pixels)
    decks: list[list[Picture]] = [[] for _ in range(10)]
    for digest in sorted(found):
        label, picture = found[digest]
        decks[label].append(picture)
    classes, each = [], train + test
    for task, style in enumerate(styles):
        transform = "/".join(style)
        for digit, deck in enumerate(decks):
            hand = deck[task * each : (task + 1) * each]
            whole = ImageClass(
                str(digit), hand, domain=style[1], task=transform, transform=transform
            )
            classes.append(split_images(whole, test))
    return classes

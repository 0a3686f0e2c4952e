"""Small made-up image sets, and ways to load them without Ray."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from metatrail.datasets.catalog import load, screened, survey
from metatrail.datasets.specs import DataSpec
from metatrail.datasets.types import Data, ImageClass


def noise(name, size=(8, 8)):
    """An image that depends on `name` alone and equals no other."""
    random = np.random.default_rng(list(str(name).encode()))
    return Image.fromarray(random.integers(0, 256, (size[1], size[0], 3), np.uint8))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write(path, content):
    """Write text, bytes or an image, making the folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content = encoded(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_classes(root, counts, make=noise):
    """A folder of so many distinct images for each name, such as {"train/cat": 5}."""
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            write(root / name / f"{index}.png", make(f"{name}/{index}"))
    return root


def pack(folder, archive, format):
    """Archive a folder's content, as `shutil.make_archive` names it, and remove the folder."""
    path = Path(shutil.make_archive(str(archive), format, folder))
    shutil.rmtree(folder)
    return path


def survey_folder(images, kind, cache, **settings):
    spec = DataSpec(source="folder", **{"size": 8, **settings})
    return screened(survey(spec, kind, None, images, cache), cache)


def load_without_ray(surveyed, cache):
    """With the inputs as one array."""
    data = load(surveyed, cache)
    return replace(data, inputs=np.asarray(data.inputs))


def numbered_classes(counts):
    """Few-shot data whose every row holds (row, class). `counts` has a list for each split."""
    classes, inputs = [], []
    for part, sizes in zip(("train", "validation", "test"), counts, strict=True):
        for size in sizes:
            rows = list(range(len(inputs), len(inputs) + size))
            inputs += [(row, len(classes)) for row in rows]
            classes.append(ImageClass(str(len(classes)), **{part: rows}))
    array = np.array(inputs, np.float32)
    array.flags.writeable = False
    return Data(array, classes)


def by_ray(workers=2, alone=True, gpu_share=0):
    """The decoder of a sweep. Ray must be up."""
    from metatrail.datasets.sharding.pipeline import Workers, decoded

    return lambda work: decoded(work, Workers(workers, gpu_share, alone), tick=lambda: None)

"""Images of over 8 bits keep their content, and their brightness against each other."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from sample_data import encoded, load_without_ray, noise, survey_folder, write

from metatrail.datasets.sharding.decoding import read_inputs
from metatrail.orchestrator.models.support import read_support

PLAIN = {"size": 8, "grey": False, "invert": False}


def tiff(values, dtype):
    return encoded(Image.fromarray(values.astype(dtype)), "TIFF")


def colour_png(values):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    lines = b"".join(b"\0" + line.tobytes() for line in np.dstack([values] * 3).astype(">u2"))
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(lines)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


DEEP = {
    "12 bits in 16": lambda grey: tiff(grey * 16, np.uint16),
    "10 bits on a pedestal": lambda grey: encoded(
        Image.fromarray((grey * 4 + 30_000).astype("u2"))
    ),
    "signed": lambda grey: tiff(grey * 8 - 1024, np.int32),
    "floats to 255": lambda grey: tiff(grey, np.float32),
    "tiny floats": lambda grey: tiff(grey * 1e-6 - 1e-4, np.float32),
    "10 bits of colour": lambda grey: colour_png(grey * 4),
    "full 16 bits": lambda grey: tiff(grey * 257, np.uint16),
    "full 16 bits of colour": lambda grey: colour_png(grey * 257),
    "floats to 1": lambda grey: tiff(grey / 255, np.float32),
}


def greys():
    """A bright class that has both black and white, and one that is half as bright."""
    found = {}
    for label, most in (("bright", 255), ("dim", 127)):
        for number in range(3):
            grey = np.asarray(noise(f"{label}{number}"))[..., 0] / 255 * most
            grey[0, :4] = 0, 0, most, most
            found[f"{label}/{number}.tif"] = grey.round()
    return found


def collection(root, save):
    return {write(root / name, save(grey)): grey for name, grey in greys().items()}


@pytest.mark.parametrize("kind", DEEP)
def test_a_deep_collection_equals_its_8_bit_form_in_shards_and_in_predictions(kind, root, cache):
    files = collection(root, DEEP[kind])
    surveyed = survey_folder(root, "online", cache)
    right = np.array([files[root / job.picture.path] for job in surveyed.shards.jobs])[..., None]
    assert np.abs(load_without_ray(surveyed, cache).inputs - right).max() <= 1
    dim = root / "dim/0.tif"
    assert np.abs(read_inputs([dim], surveyed.preprocessing)[0, ..., 0] - files[dim]).max() <= 1
    is_usual = kind.startswith("full") or kind == "floats to 1"
    assert any("are scaled from" in line for line in surveyed.account) != is_usual


def test_a_hot_pixel_and_a_missing_value_do_not_set_the_range(root, cache):
    for name, grey in greys().items():
        values = np.kron(grey, np.ones((8, 8)))
        values[40, 40], values[50, 50] = 1e6, np.nan
        write(root / name, tiff(values, np.float32))
    assert survey_folder(root, "online", cache).preprocessing["levels"] == {"float": [0, 255]}


def test_another_range_gives_other_trials(root, cache):
    collection(root, DEEP["12 bits in 16"])
    ranges = (None, [0, 4080], [0, 2000], "each")
    prints = [survey_folder(root, "online", cache, levels=each).fingerprint for each in ranges]
    assert len(set(prints)) == 3


@pytest.mark.parametrize(
    ("stored", "used"),
    [({}, [0, 4080]), ({"integer": [0, 8160]}, [0, 8160]), ({"integer": [3e4, 4e4]}, [0, 4080])],
)
def test_a_support_keeps_the_models_range_unless_that_would_blank_it(stored, used, root):
    collection(root, DEEP["12 bits in 16"])
    found = read_support(root, [], PLAIN | {"levels": stored})
    assert found.preprocessing["levels"] == {"integer": used}
    assert found.task.pool.max() == round(255 * 4080 / used[1])


def test_a_deep_image_stays_visible_to_a_model_that_has_seen_none(root):
    files = collection(root, DEEP["floats to 255"])
    bright = root / "bright/0.tif"
    assert np.abs(read_inputs([bright], PLAIN)[0, ..., 0] - files[bright]).max() <= 1


def test_blank_images_are_named(root, cache, caplog):
    collection(root, DEEP["12 bits in 16"])
    blank = write(root / "dim/cap on.tif", tiff(np.full((8, 8), 65535), np.uint16))
    surveyed = survey_folder(root, "online", cache)
    assert f"Blank images, which are used (1): {blank}." in surveyed.account
    assert surveyed.preprocessing["levels"] == {"integer": [0, 4080]}
    read_inputs([root / "dim/0.tif", blank], surveyed.preprocessing)
    assert caplog.messages == [f"Blank images: {blank}."]

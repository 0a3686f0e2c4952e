import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from sample_data import encoded, noise, write, write_classes

from metatrail.datasets.files.images import list_images, read_image
from metatrail.datasets.sharding import transforms
from metatrail.datasets.sharding.decoding import read_inputs
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Picture

PLAIN = {"size": 8, "grey": False, "invert": False}
ORANGE, GREY, WHITE = (200, 100, 50), (128, 128, 128), (255, 255, 255)


def flat(mode, colour):
    return Image.new(mode, (24, 16), colour)


def palette(**options):
    image = flat("P", 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return encoded(image, **options)


ORDINARY = {
    "grey": (encoded(flat("L", 128), "JPEG"), GREY),
    "one bit": (encoded(flat("1", 1)), WHITE),
    "palette": (palette(), ORANGE),
    "transparent palette": (palette(transparency=1), WHITE),
    "gif": (palette(format="GIF"), ORANGE),
    "clear": (encoded(flat("RGBA", (0, 0, 0, 0))), WHITE),
    "half clear": (encoded(flat("LA", (0, 127))), GREY),
    "cmyk": (encoded(flat("CMYK", (55, 155, 205, 0)), "JPEG"), ORANGE),
    "16-bit png": (encoded(flat("I;16", 128 * 257)), GREY),
    "16-bit tiff": (encoded(flat("I;16B", 128 * 257), "TIFF"), GREY),
    "16-bit pgm": (encoded(flat("I;16", 128 * 257), "PPM"), GREY),
    "float tiff": (encoded(flat("F", 0.5), "TIFF"), GREY),
    "webp": (encoded(flat("RGB", ORANGE), "WEBP", lossless=True), ORANGE),
    "heic": (encoded(flat("RGB", ORANGE), "HEIF", quality=95), ORANGE),
    "bmp": (encoded(flat("RGB", ORANGE), "BMP"), ORANGE),
    "broken profile": (encoded(flat("RGB", ORANGE), icc_profile=b"nonsense"), ORANGE),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_image_reads_as_a_viewer_shows_it_whatever_its_name(kind, root):
    content, colour = ORDINARY[kind]
    inputs = read_inputs([write(root / "photo.JPG", content)], PLAIN)
    assert inputs.shape == (1, 8, 8, 3) and inputs.dtype == np.uint8
    assert np.abs(inputs.astype(int) - colour).max() <= 2


def test_a_colour_profile_is_applied(root):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    path = write(root / "a.png", encoded(flat("RGB", ORANGE), icc_profile=swapped))
    assert np.abs(read_inputs([path], PLAIN).astype(int) - ORANGE[::-1]).max() <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "HEIF"])
def test_a_photo_taken_sideways_is_upright(format, root):
    stored = Image.new("RGB", (64, 32), "black")
    stored.paste("white", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # the stored left side is the top
    image = read_inputs(
        [write(root / "a.jpg", encoded(stored, format, exif=exif.tobytes()))], PLAIN
    )[0]
    assert image[:3].min() > 230 and image[5:].max() < 25


def test_a_large_jpeg_is_decoded_small_and_looks_the_same(root):
    photo = noise("photo", (12, 9)).resize((1600, 1200), Image.Resampling.BICUBIC)
    path = write(root / "a.jpg", encoded(photo, "JPEG"))
    assert 168 <= min(read_image(Picture(str(path)), 84).size) <= 336
    plain = np.asarray(Image.open(path).resize((84, 84), Image.Resampling.LANCZOS), float)
    assert np.abs(read_inputs([path], PLAIN | {"size": 84})[0] - plain).mean() < 1.5


def test_every_unreadable_file_is_named(root):
    whole = encoded(noise("a", (64, 64)), "JPEG")
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0)
    small = encoded(flat("L", 0))
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    files = {"good.jpg": whole, "cut.jpg": whole[:-900], "page.jpg": "<html>", "huge.png": huge}
    paths = [write(root / name, content) for name, content in files.items()]
    with pytest.raises(DataError) as error, pytest.warns(Image.DecompressionBombWarning):
        read_inputs([*paths, root / "gone.jpg"], PLAIN)
    for words in ("cut.jpg", "page.jpg", "gone.jpg", "huge.png (over the limit of 250 mega"):
        assert words in str(error.value)
    assert "good.jpg" not in str(error.value)


def test_images_are_listed_by_content_and_without_clutter(root):
    write_classes(root, {"007": 2, "蝶": 1, "__MACOSX/007": 1, ".ipynb_checkpoints": 1})
    for name in (".DS_Store", "007/._0.png", "007/Thumbs.db", "007/notes.txt", "007/README"):
        write(root / name, "P1 clutter")
    write(root / "007/upload", encoded(noise("upload"), "JPEG"))
    found = ["007/0.png", "007/1.png", "007/upload", "蝶/0.png"]
    assert list_images(root) == [root / name for name in found]


def test_rainbow_looks_follow_their_formula():
    ink = np.asarray(noise("digit", (28, 28)).convert("L"))
    digit = Image.fromarray(ink).convert("RGB")
    grey = np.rot90(ink)[..., None] / 255
    expected = np.array((75, 0, 130)) * (1 - grey) + 255 * grey
    assert np.abs(np.asarray(transforms.apply("indigo/full/90", digit)) - expected).max() <= 1
    half = np.array(transforms.apply("red/half/0", digit))
    assert np.abs(half[7:21, 7:21, 1] - ink.reshape(14, 2, 14, 2).mean((1, 3))).max() <= 1
    half[7:21, 7:21] = (255, 0, 0)
    assert (half == (255, 0, 0)).all()


def test_filters_follow_their_formulas():
    from scipy.ndimage import gaussian_filter

    image = noise("scene", (21, 21)).resize((84, 84))
    x = np.asarray(image) / 255
    grey = x @ (0.299, 0.587, 0.114)
    expected = {
        "blur": gaussian_filter(x, (1.5, 1.5, 0), mode="nearest"),
        "night": x**1.8 * (0.45, 0.55, 0.85),
        "pencil": (grey / (gaussian_filter(grey, 3, mode="nearest") + 1e-3)).clip(0, 1)[..., None],
    }
    for look, values in expected.items():
        assert np.abs(np.asarray(transforms.apply(look, image)) / 255 - values).mean() < 0.005, look

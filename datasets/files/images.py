"""Image files to network inputs, the same way for a shard and for a prediction."""

import io
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from metatrail.datasets.files.archives import is_image, list_files, opened, read_bytes, some
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Picture

MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below a 200-megapixel phone's
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")

Preprocessing = Mapping[str, Any]
"""JSON: `size`, `grey` and `invert`, or else `backbone`."""


def holds_image(name: str, file: Picture) -> bool:
    """By its name or else its content, since downloads and uploads often lose their extension."""
    if is_image(name):
        return True
    try:
        with opened(file) as content, Image.open(content, formats=FORMATS):
            return True
    except Exception:  # decoders raise errors of every type on other files
        return False


def open_image(content: bytes) -> Image.Image:
    """Read an image's header. Its format is told by content, whatever the file is called."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        raise OSError("not a JPEG, PNG or other ordinary image") from None
    if image.width * image.height > MAX_PIXELS:
        raise OSError(f"over the limit of {MAX_PIXELS // 10**6} megapixels")
    return image


def read_image(picture: Picture, at_least: int) -> Image.Image:
    """An image as a viewer shows it: upright, on white, in 8-bit grey or sRGB.

    A large one may come back reduced, though never to a side below `at_least`.
    """
    if picture.pixels:
        side = math.isqrt(len(picture.pixels))
        return Image.frombytes("L", (side, side), picture.pixels)
    image = open_image(read_bytes(picture))
    profile = image.info.get("icc_profile")
    margin = 2 * at_least  # leaves the final resize enough pixels to filter properly
    if picture.box:
        image = image.crop(picture.box)  # type: ignore[arg-type]
    else:
        image.draft(None, (margin, margin))  # a JPEG then skips its fine detail while decoding
        ImageOps.exif_transpose(image, in_place=True)
    image = _eight_bit(image)
    if (factor := min(image.size) // margin) > 1:
        image = image.reduce(factor)
    if profile and image.mode != "L" and (to_srgb := _to_srgb(profile, image.mode)):
        return to_srgb.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


def unreadable(problems: Sequence[str]) -> DataError:
    return DataError(
        f"Unreadable image files ({len(problems):,}): {some(sorted(problems), 20)}.\n"
        "Remove them, or save them again as JPEG or PNG."
    )


def smallest_side(preprocessing: Preprocessing) -> int:
    """How far an image may be reduced on reading."""
    backbone = preprocessing.get("backbone")
    return int(max(backbone["resize"]) if backbone else preprocessing["size"])


def fit(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """The whole frame, stretched to a square."""
    size, mode = preprocessing["size"], "L" if preprocessing["grey"] else "RGB"
    image = image.resize((size, size), Image.Resampling.LANCZOS).convert(mode)
    return ImageOps.invert(image) if preprocessing["invert"] else image


def to_array(image: Image.Image) -> NDArray[np.uint8]:
    return np.atleast_3d(np.asarray(image))


def list_images(folder: Path) -> list[Path]:
    """The image files in and below a folder, in order of name."""
    files, _ = list_files(folder, cache=folder)  # only an archive uses the cache
    return [folder.joinpath(*name) for name, file in files.items() if holds_image(name[-1], file)]


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these at 255
        white = 1 if image.mode == "F" else 65535
        levels = np.asarray(image, np.float32) * (255 / white)
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")
    if image.mode in ("L", "RGB", "CMYK"):
        image.load()
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:  # viewers ignore a profile that is broken or of another mode
        return None

"""Image files to network inputs, the same way for a shard and for a prediction."""

import io
import math
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from metatrail.datasets.files import levels
from metatrail.datasets.files.archives import is_image, list_files, opened, read_bytes
from metatrail.datasets.specs import DataError, some
from metatrail.datasets.types import Picture, Span

MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below a 200-megapixel phone's
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow keeps the high byte of 16-bit colour. Told of the other byte order, it gives the low one.
OTHER_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}

Preprocessing = Mapping[str, Any]
"""JSON: `size`, `grey` and `invert`, or else `backbone`. Images of over 8 bits add `levels`."""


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


def read_image(picture: Picture, at_least: int, ranges: levels.Ranges | None = None) -> Image.Image:
    """An image as a viewer shows it: upright, on white, in 8-bit grey or sRGB.

    A large one may come back reduced, though never to a side below `at_least`.
    """
    if picture.pixels:
        side = math.isqrt(len(picture.pixels))
        return Image.frombytes("L", (side, side), picture.pixels)
    return decoded(read_bytes(picture), at_least, ranges, picture.box)


def decoded(
    content: bytes, at_least: int, ranges: levels.Ranges | None, box: tuple[int, ...] = ()
) -> Image.Image:
    """`read_image` for a file's content."""
    image = open_image(content)
    profile = image.info.get("icc_profile")
    if _is_deep(image):
        image = _scaled(image, content, ranges or {})
    margin = 2 * at_least  # leaves the final resize enough pixels to filter properly
    if box:
        image = image.crop(box)  # type: ignore[arg-type]
    else:
        image.draft(None, (margin, margin))  # a JPEG then skips its fine detail while decoding
        ImageOps.exif_transpose(image, in_place=True)
    image = _eight_bit(image)
    if (factor := min(image.size) // margin) > 1:
        image = image.reduce(factor)
    if profile and image.mode != "L" and (to_srgb := _to_srgb(profile, image.mode)):
        return to_srgb.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


def deep_span(image: Image.Image, content: bytes) -> Span | None:
    """The values in an image that has just been opened, if it has over 8 bits."""
    return levels.span_of(_samples(image, content)) if _is_deep(image) else None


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


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F" or _is_deep_colour(image)


def _is_deep_colour(image: Image.Image) -> bool:
    return image.mode == "RGB" and any(";16" in str(tile.args) for tile in _tiles(image))


def _tiles(image: Image.Image) -> list[Any]:
    """How Pillow means to decode a file."""
    return list(getattr(image, "tile", [])) if image.format in ("PNG", "TIFF") else []


def _samples(image: Image.Image, content: bytes) -> NDArray[Any]:
    """Upright, with all their bits."""
    if not _is_deep_colour(image):
        return np.asarray(ImageOps.exif_transpose(image))
    low: Any = open_image(content)
    low.tile = [tile._replace(args=_in_other_order(tile.args)) for tile in low.tile]
    high_bytes, low_bytes = (np.asarray(ImageOps.exif_transpose(each)) for each in (image, low))
    return np.asarray(high_bytes.astype(np.uint16) << 8 | low_bytes)


def _in_other_order(arguments: str | tuple[Any, ...]) -> str | tuple[Any, ...]:
    if isinstance(arguments, tuple):
        return (_in_other_order(arguments[0]), *arguments[1:])
    bands, order = arguments.split(";")
    return f"{bands};{OTHER_ORDER[order]}"


def _scaled(image: Image.Image, content: bytes, ranges: levels.Ranges) -> Image.Image:
    """Where no range is given, the image has its own."""
    if _is_deep_colour(image) and ranges.get("integer") == levels.FULL["integer"]:
        return image
    samples = _samples(image, content)
    span = levels.span_of(samples)
    black_and_white = ranges.get(span.kind) or levels.range_of([span])
    return Image.fromarray(levels.eight_bits(samples, black_and_white))


def _eight_bit(image: Image.Image) -> Image.Image:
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

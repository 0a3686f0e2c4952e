"""The changes that make several tasks or classes of one image. Each has a name."""

from functools import cache

import numpy as np
from PIL import Image, ImageColor, ImageFilter

COLOURS = ("red", "orange", "yellow", "green", "blue", "indigo", "violet")
SCALES = ("full", "half")
TURNS = ("0", "90", "180", "270")
FILTERS = ("blur", "night", "pencil")
REFERENCE_SIDE = 84  # the filters' widths are given for this size, and scale with the image


def apply(transform: str, image: Image.Image) -> Image.Image:
    """Nothing, a turn such as `90`, a filter, or a Rainbow style such as `red/half/90`."""
    match transform.split("/"):
        case [""]:
            return image
        case ["blur"]:
            return _blurred(image, 1.5)
        case ["night"]:
            return image.point(_night())
        case ["pencil"]:
            return _pencil(image)
        case [colour, scale, turn]:
            return _rainbow(image, colour, scale).rotate(int(turn))
        case _:
            return image.rotate(int(transform), expand=True)


def _blurred(image: Image.Image, sigma: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(sigma * min(image.size) / REFERENCE_SIDE))


@cache
def _night() -> list[int]:
    return [round(255 * tint * (x / 255) ** 1.8) for tint in (0.45, 0.55, 0.85) for x in range(256)]


def _pencil(image: Image.Image) -> Image.Image:
    """Luminance over its local mean: flat areas turn white and edges stay dark."""
    grey = image.convert("L")
    ratio = np.asarray(grey) / (np.asarray(_blurred(grey, 3), np.float32) + 0.255)
    return Image.fromarray((255 * ratio.clip(0, 1)).round().astype(np.uint8)).convert("RGB")


def _rainbow(image: Image.Image, colour: str, scale: str) -> Image.Image:
    """A white digit on a coloured ground."""
    ink = image.convert("L")
    if scale == "half":
        ink = ink.reduce(2)
    ground = Image.new("RGB", image.size, ImageColor.getrgb(colour))
    ground.paste("white", ((image.width - ink.width) // 2, (image.height - ink.height) // 2), ink)
    return ground

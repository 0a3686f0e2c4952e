"""A backbone's own preprocessor as plain settings, which a stored model can follow without it."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from metatrail.datasets.specs import DataError

MOST_ERROR = 0.03  # of the inputs' deviation. Resizing in one step or two rounds differently


def settings(name: str, folder: Path) -> dict[str, Any]:
    """They are tried against the preprocessor, and one that does anything more is refused."""
    import transformers

    transformers.logging.set_verbosity_error()
    own = transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False
    )
    found = _read(own.to_dict())
    blobs = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
    probe = Image.fromarray(blobs).resize((400, 300), Image.Resampling.BICUBIC)
    theirs = np.moveaxis(own(probe, return_tensors="np")["pixel_values"][0], 0, -1)
    pixels = np.asarray(framed(probe, found))[..., :: -1 if found["bgr"] else 1]
    ours = (pixels * found["scale"] - found["mean"]) / found["std"]
    if ours.shape != theirs.shape or abs(ours - theirs).mean() > MOST_ERROR * theirs.std():
        raise DataError(
            f"The preprocessor of {name} does more than resize, crop and normalise.\n"
            "Choose another backbone, such as facebook/dinov2-small."
        )
    return found


def framed(image: Image.Image, model: dict[str, Any]) -> Image.Image:
    """Resized and cropped."""
    if len(model["resize"]) == 1:  # the shorter side
        width, height = (model["resize"][0] * side // min(image.size) for side in image.size)
    else:
        height, width = model["resize"]
    rows, columns = model["crop"]
    # Only the part that is kept is resized, so that a thin strip cannot grow huge.
    left, top = max(0, (width - columns) // 2), max(0, (height - rows) // 2)
    right, bottom = min(width, left + columns), min(height, top + rows)
    box = (
        left * image.width / width,
        top * image.height / height,
        right * image.width / width,
        bottom * image.height / height,
    )
    return image.convert("RGB").resize((columns, rows), model["resample"], box)


def _read(config: dict[str, Any]) -> dict[str, Any]:
    def sides(size: dict[str, int]) -> list[int]:
        return [size["height"], size["width"]] if "height" in size else [size["shortest_edge"]]

    resize = sides(config["size"])
    crop = (resize * 2)[:2]
    if config.get("do_center_crop") and config.get("crop_size"):
        crop = (sides(config["crop_size"]) * 2)[:2]
    elif config.get("crop_pct") and crop[0] < 384:  # the rule of ResNet's and ConvNeXt's processor
        resize = [int(crop[0] / config["crop_pct"])]
    else:
        resize = crop
    normalise = config.get("do_normalize")
    return {
        "resize": resize,
        "crop": crop,
        "resample": int(config["resample"]),
        "bgr": bool(config.get("do_flip_channel_order")),
        "scale": config["rescale_factor"] if config.get("do_rescale") else 1.0,
        "mean": np.asarray(config["image_mean"], float).tolist() if normalise else 0.0,
        "std": np.asarray(config["image_std"], float).tolist() if normalise else 1.0,
    }

"""Frozen features of a pretrained Hugging Face vision model, in place of pixels."""

import hashlib
import json
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metatrail.datasets.cache import locked, replacing
from metatrail.datasets.files.archives import short_hash, stamp
from metatrail.datasets.files.images import Preprocessing
from metatrail.datasets.source_hash import source_hash
from metatrail.datasets.specs import DataError

SETTINGS = ("config.json", "preprocessor_config.json")


def describe(name: str, cache: Path, size: int | None = None) -> dict[str, Any]:
    """JSON that says which model this is and how it takes its images. It is tried once.

    With `size`, it takes whole frames of that many pixels rather than its own crop.
    """
    folder = _folder(name)
    local = Path(name).expanduser().is_dir()
    where = {"name": str(folder) if local else name, "revision": None if local else folder.name}
    stamps = [f"{path}:{stamp(path)}" for path in _files(folder)]
    memo = cache / "backbones" / f"{short_hash(str([stamps, size, source_hash([__name__])]))}.json"
    with suppress(OSError, ValueError):
        return where | dict(json.loads(memo.read_text()))
    try:
        model = _input_settings(json.loads((folder / "preprocessor_config.json").read_text()))
        if size:
            model["resize"] = model["crop"] = [size, size]
        model["weights"] = _digest(folder)
        blank = np.zeros((1, *model["crop"], 3), np.uint8)
        model["features"] = features(blank, {"backbone": where | model}).shape[1]
    except DataError:
        raise
    except Exception as error:  # transformers raises errors of every type on a model it lacks
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise DataError(
            f"Cannot use {name} as a backbone ({cause}).\nChoose a vision model that "
            "transformers runs without custom code, such as microsoft/resnet-18."
        ) from error
    with locked(memo), replacing(memo) as draft:
        draft.write_text(json.dumps(model))
    return where | model


def on_this_machine(model: dict[str, Any]) -> dict[str, Any]:
    """The model by its folder, for Ray's workers, whose home and hub cache may be another."""
    return model | {"name": str(_folder(model["name"], model["revision"]))}


def fit(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Resize and crop as the model's own preprocessor does."""
    model = preprocessing["backbone"]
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


def features(pixels: NDArray[np.uint8], preprocessing: Preprocessing) -> NDArray[np.float32]:
    """The mean of two views, the frame and its mirrored middle, at a mean square of 1.

    The second view gained 1.7 points of 1-shot accuracy on butterflies; more views gained nothing.
    """
    import torch
    from torch.nn.functional import interpolate, normalize

    model = preprocessing["backbone"]
    network, pooled = _network(model["name"], model["revision"], model["weights"])
    scaled = torch.from_numpy(pixels) * model["scale"]
    standard = (scaled - torch.tensor(model["mean"])) / torch.tensor(model["std"])
    frames = standard.permute(0, 3, 1, 2).float()
    height, width = frames.shape[2:]
    middles = frames[..., height // 8 : height - height // 8, width // 8 : width - width // 8]
    resizing = {"interpolate_pos_encoding": True}  # lets a ViT take another size than its own
    options = resizing if resizing.keys() <= signature(network.forward).parameters.keys() else {}
    views = []
    for view in (frames, interpolate(middles.flip(3), (height, width), mode="bilinear")):
        with torch.inference_mode():
            output = network(pixel_values=view, **options)
        summary = getattr(output, "pooler_output", None) if pooled else None
        vectors = output.last_hidden_state[:, 0] if summary is None else summary
        views.append(normalize(vectors.flatten(1)))
    unit = normalize(views[0] + views[1])
    return np.asarray(unit.numpy() * unit.shape[1] ** 0.5, np.float32)


def _input_settings(config: dict[str, Any]) -> dict[str, Any]:
    def sides(size: int | dict[str, int]) -> list[int]:
        if isinstance(size, int):
            return [size]
        return [size["height"], size["width"]] if "height" in size else [size["shortest_edge"]]

    resize = sides(config["size"])
    crop = (resize * 2)[:2]
    if config.get("do_center_crop") and config.get("crop_size"):
        crop = (sides(config["crop_size"]) * 2)[:2]
    elif config.get("crop_pct") and crop[0] < 384:  # the rule of ResNet's and ConvNeXt's processor
        resize = [int(crop[0] / config["crop_pct"])]
    else:
        resize = crop
    normalise = config.get("do_normalize", True)
    return {
        "resize": resize,
        "crop": crop,
        "resample": config.get("resample", int(Image.Resampling.BILINEAR)),
        "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0,
        "mean": config["image_mean"] if normalise else 0.0,
        "std": config["image_std"] if normalise else 1.0,
    }


def _folder(name: str, revision: str | None = None) -> Path:
    """A local folder, or the hub's copy, which needs the network only the first time."""
    if find_spec("transformers") is None:
        raise DataError("backbone= needs one more library: pip install transformers")
    folder = Path(name).expanduser().absolute()
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        wanted = [*SETTINGS, "*.safetensors", "*.safetensors.index.json"]
        cause = ""
        for offline in (True, False):
            try:
                found = snapshot_download(
                    name, revision=revision, allow_patterns=wanted, local_files_only=offline
                )
                folder, cause = Path(found), ""
                if _is_whole(folder):
                    break
            except Exception as error:  # the hub's client has many types of its own
                cause = type(error).__name__
        if cause:
            raise DataError(
                f"The backbone {name} is no folder, and Hugging Face did not give it ({cause}).\n"
                "Check its name and the network, or download it and give its folder."
            )
    if not _is_whole(folder):
        raise DataError(
            f"The backbone {name} needs {', '.join(SETTINGS)} and weights as safetensors. "
            "Pickled weights are not read, as they can run code."
        )
    return folder


def _is_whole(folder: Path) -> bool:
    return len(files := _files(folder)) > len(SETTINGS) and all(path.exists() for path in files)


def _files(folder: Path) -> list[Path]:
    return [folder / name for name in SETTINGS] + sorted(folder.glob("*.safetensors"))


def _digest(folder: Path) -> str:
    digests = []
    for path in _files(folder):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return short_hash(str(digests))


@lru_cache(maxsize=1)
def _network(name: str, revision: str | None, weights: str) -> tuple[Any, bool]:
    """The model, and whether its pooling layer has trained weights."""
    folder = _folder(name, revision)
    if _digest(folder) != weights:
        raise DataError(f"The backbone {name} has changed since this model was made. Restore it.")
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network, report = transformers.AutoModel.from_pretrained(
        folder,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
    )
    # A classifier's checkpoint may lack the pooler, which would then be random.
    random = [key for key in report["missing_keys"] if "num_batches_tracked" not in key]
    if needed := sorted(key for key in random if "pooler" not in key):
        raise DataError(f"The backbone {name} lacks weights such as {needed[0]}. Get it again.")
    return getattr(network, "vision_model", network).eval(), not random

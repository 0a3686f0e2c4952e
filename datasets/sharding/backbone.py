"""Frozen features of a pretrained Hugging Face vision model, in place of pixels."""

import hashlib
import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metatrail.datasets.cache import locked, replacing
from metatrail.datasets.files.archives import short_hash, stamp
from metatrail.datasets.files.images import Preprocessing
from metatrail.datasets.sharding import preprocessor
from metatrail.datasets.source_hash import source_hash
from metatrail.datasets.specs import DataError

if TYPE_CHECKING:
    from torch import Tensor

SETTINGS = ("config.json", "preprocessor_config.json")

Edit = Callable[[Any], None]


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
        model: dict[str, Any] = {**preprocessor.settings(name, folder), "views": 1}
        if size:
            model["resize"] = model["crop"] = [size, size]
        model["weights"] = _digest(folder)
        rows, columns = model["crop"]
        noise = np.random.default_rng(0).integers(256, size=(rows, columns, 3), dtype=np.uint8)
        once, again = features(np.stack([noise, noise]), {"backbone": where | model})
        if not np.allclose(once, again, atol=1e-3):
            raise ValueError("it gives one image different features each time")
        model["features"] = len(once)
    except DataError:
        raise
    except Exception as error:  # transformers raises errors of every type on a model it lacks
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise DataError(
            f"Cannot use {name} as a backbone ({cause}).\nChoose a vision model that "
            "transformers runs without custom code, such as facebook/dinov2-small."
        ) from error
    with locked(memo), replacing(memo) as draft:
        draft.write_text(json.dumps(model))
    return where | model


def on_this_machine(model: dict[str, Any]) -> dict[str, Any]:
    """The model by its folder, for Ray's workers, whose home and hub cache may be another."""
    return model | {"name": str(_folder(model["name"], model["revision"]))}


def family(model: dict[str, Any]) -> str:
    """Its architecture, as transformers names it."""
    config = _folder(model["name"], model["revision"]) / "config.json"
    return str(json.loads(config.read_bytes())["model_type"])


def unload() -> None:
    _network.cache_clear()


def fit(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Resize and crop as the model's own preprocessor does."""
    return preprocessor.framed(image, preprocessing["backbone"])


def features(
    pixels: NDArray[np.uint8],
    preprocessing: Preprocessing,
    device: str = "cpu",
    edit: Edit | None = None,
) -> NDArray[np.float32]:
    """Of `[n, height, width, 3]`. Each row has a mean square of 1."""
    import torch

    embed = embedder(preprocessing["backbone"], device, edit)
    # A GPU's convolutions would round to TF32, and features would then depend on the device.
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return np.asarray(embed(torch.from_numpy(pixels).to(device)).cpu().numpy(), np.float32)


def embedder(
    model: dict[str, Any], device: str = "cpu", edit: Edit | None = None
) -> "Callable[[Tensor], Tensor]":
    """`features` for tensors on the device. `edit` changes the network once it is loaded."""
    import torch
    from torch.nn.functional import interpolate, normalize

    network, pooled = _network(model["name"], model["revision"], model["weights"], device, edit)
    mean, std = (torch.tensor(model[name], device=device) for name in ("mean", "std"))
    accepted = signature(network.forward).parameters
    options: dict[str, Any] = {}
    if "interpolate_pos_encoding" in accepted:  # lets a ViT take another size than its own
        options["interpolate_pos_encoding"] = True

    def direction(frames: "Tensor") -> "Tensor":
        if "noise" in accepted:  # by which a masked autoencoder would shuffle its patches
            patches = frames.shape[2:].numel() // network.config.patch_size**2
            options["noise"] = torch.arange(patches, device=device).expand(len(frames), -1)
        output = network(pixel_values=frames, **options)
        summary = getattr(output, "pooler_output", None) if pooled else None
        if summary is None:
            last = output.last_hidden_state
            summary = last.mean((2, 3)) if last.dim() == 4 else last[:, 0]
        return normalize(summary.flatten(1))

    def embed(pixels: "Tensor") -> "Tensor":
        colours = pixels.flip(3) if model.get("bgr") else pixels
        frames = ((colours.float() * model["scale"] - mean) / std).permute(0, 3, 1, 2)
        unit = direction(frames)
        if "views" not in model:  # a model of format 1 also sees the mirrored middle
            rows, columns = frames.shape[2:]
            middle = frames[
                ..., rows // 8 : rows - rows // 8, columns // 8 : columns - columns // 8
            ]
            second = interpolate(middle.flip(3), (rows, columns), mode="bilinear")
            unit = normalize(unit + direction(second))
        return unit * math.sqrt(unit.shape[1])

    return embed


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
    if (config := folder / "config.json").is_file() and b'"pretrained_cfg"' in config.read_bytes():
        raise DataError(
            f"The backbone {name} is a timm model, which needs torchvision.\nChoose the same "
            "network in transformers' format, such as microsoft/resnet-18 or facebook/dinov2-small."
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
def _network(
    name: str, revision: str | None, weights: str, device: str, edit: Edit | None
) -> tuple[Any, bool]:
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
    if hasattr(network.config, "mask_ratio"):  # a masked autoencoder hides patches at random
        network.config.mask_ratio = 0.0
    vision = getattr(network, "vision_model", network)
    if edit:
        edit(vision)
    return vision.eval().requires_grad_(False).to(device), not random

"""What would make a user's module give wrong results without any error."""

import hashlib

import torch
from torch import Tensor

from metatrail.algorithms.bodies.module import Module
from metatrail.algorithms.core import Key, Weights, seeded
from metatrail.algorithms.weights import per_task, uniform


def verify(body: Module) -> None:
    """Raises a ValueError that names the fault."""
    if len(shape := body.shapes[-1]) not in (3, 5) or shape[-2] != 2:
        raise ValueError(
            "its outputs should be maps [n, channels, height, width] or features [n, size], "
            f"and for 2 images they are {list(shape[1:])}."
        )
    key, before = Key(("verify",)), frozen_hash(body)
    images = uniform(key, 1, 4, *body.input_shape).to(body.device)
    images = (images / images.abs().max()).abs()
    images[:, 2:] *= 0.3
    weights = [per_task(layer.weights(), 1) for layer in body.instance.layers]
    own = [Weights() for _ in weights]

    def run(inputs: Tensor, given: list[Weights], key: Key) -> tuple[Tensor, list[Weights]]:
        maps, used = body.prepare(inputs), []
        with seeded(key):
            for layer, known in enumerate(given):
                maps, statistics = body.layer(layer, weights[layer], maps, known)
                used.append(statistics)
        return maps, used

    with torch.enable_grad():
        first, second = (run(images, own, key)[0] for _ in range(2))
    if frozen_hash(body) != before:
        raise ValueError(
            "it changes its own buffers as it runs, which no checkpoint would hold. Leave that "
            "layer in eval mode, or take it out."
        )
    if not is_close(first, second):
        raise ValueError(
            "two calls with one seed give different outputs. Draw all its random numbers "
            "from torch, and not from NumPy or random."
        )
    with torch.no_grad():
        together, statistics = run(images, own, key / 1)
        alone, _ = run(images[:, :2], statistics, key / 2)
    if not is_close(together[..., :2, :], alone):
        raise ValueError(
            "an image's outputs depend on the other images of its batch, or on chance, so a test "
            "image's would. Normalise with nn.BatchNorm2d, and use nn.Dropout."
        )


def is_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() <= 1e-3 * second.norm())


def frozen_hash(body: Module) -> str:
    """Of the weights that a model does not store, since `build` gives them again."""
    module, digest = body.instance.module, hashlib.sha256()
    for value in (*(x for x in module.parameters() if not x.requires_grad), *module.buffers()):
        digest.update(value.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]

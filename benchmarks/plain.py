"""The network as the peers' users write it: one task at a time, on PyTorch's own layers."""

import torch
from torch import Tensor
from torch.nn import functional

Parameters = dict[str, Tensor]


def planes(images: Tensor, channels_last: bool = False) -> Tensor:
    """`[..., height, width, channels]` in PyTorch's usual order and, by default, layout."""
    if channels_last:
        return images.movedim(-1, -3)
    return images.movedim(-1, -3).clone(memory_format=torch.contiguous_format)


def parameters(weights: Parameters) -> Parameters:
    return {name: torch.nn.Parameter(value.clone()) for name, value in weights.items()}


def block(weights: Parameters, layer: int, maps: Tensor) -> Tensor:
    maps = functional.conv2d(maps, weights[f"{layer}.weight"], padding=1)
    scale, shift = weights[f"{layer}.scale"], weights[f"{layer}.shift"]
    if torch._C._are_functorch_transforms_active():
        # Under vmap, PyTorch's own affine batch norm gives a wrong second-order gradient.
        maps = functional.batch_norm(maps, None, None, training=True)
        maps = maps * scale[:, None, None] + shift[:, None, None]
    else:
        maps = functional.batch_norm(maps, None, None, scale, shift, training=True)
    return functional.max_pool2d(maps.relu(), 2)


def head(weights: Parameters, maps: Tensor, prefix: str = "") -> Tensor:
    features = maps.permute(0, 2, 3, 1).flatten(1)
    weight, bias = weights[f"{prefix}head.weight"], weights[f"{prefix}head.bias"]
    return functional.linear(features, weight, bias)


def loss(
    weights: Parameters, images: Tensor, labels: Tensor, prefix: str = "", omega: bool = False
) -> Tensor:
    maps = images
    for layer in range(sum(name.endswith(".scale") for name in weights)):
        maps = block(weights, layer, maps)
    if omega:
        kernel = weights["omega.weight"][..., None, None]
        maps = functional.conv2d(maps, kernel, weights["omega.bias"])
    return functional.cross_entropy(head(weights, maps, prefix), labels)

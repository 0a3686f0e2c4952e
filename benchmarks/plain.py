"""The network as the peers' users write it: one task at a time, on PyTorch's own layers."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Parameters = dict[str, Tensor]
Body = Callable[[Parameters, Tensor], Tensor]


def planes(images: Tensor, channels_last: bool = False) -> Tensor:
    """`[..., height, width, channels]` in PyTorch's usual order and, by default, layout."""
    if channels_last:
        return images.movedim(-1, -3)
    return images.movedim(-1, -3).clone(memory_format=torch.contiguous_format)


def parameters(weights: Parameters) -> Parameters:
    return {name: torch.nn.Parameter(value.clone()) for name, value in weights.items()}


def normalised(weights: Parameters, name: str, maps: Tensor) -> Tensor:
    """A convolution and its batch norm."""
    kernel, scale, shift = (weights[name + part] for part in ("weight", "scale", "shift"))
    maps = functional.conv2d(maps, kernel, padding=kernel.shape[-1] // 2)
    if not torch._C._are_functorch_transforms_active():
        return functional.batch_norm(maps, None, None, scale, shift, training=True)
    # Under vmap, PyTorch's own affine batch norm gives a wrong second-order gradient.
    maps = functional.batch_norm(maps, None, None, training=True)
    return maps * scale[:, None, None] + shift[:, None, None]


def block(weights: Parameters, layer: int, maps: Tensor) -> Tensor:
    """The ReLU comes last, where it has a quarter of the work."""
    return functional.max_pool2d(normalised(weights, f"{layer}.", maps), 2).relu()


def depth(weights: Parameters) -> int:
    return len({name.partition(".")[0] for name in weights if name[0].isdigit()})


def conv(weights: Parameters, maps: Tensor) -> Tensor:
    for layer in range(depth(weights)):
        maps = block(weights, layer, maps)
    return maps


def resnet12(weights: Parameters, maps: Tensor) -> Tensor:
    for layer in range(depth(weights)):
        hidden = functional.leaky_relu(normalised(weights, f"{layer}.conv1.", maps), 0.1)
        hidden = functional.leaky_relu(normalised(weights, f"{layer}.conv2.", hidden), 0.1)
        summed = normalised(weights, f"{layer}.conv3.", hidden)
        summed = summed + normalised(weights, f"{layer}.shortcut.", maps)
        maps = functional.leaky_relu(functional.max_pool2d(summed, 2), 0.1)
    return maps.mean((2, 3), keepdim=True)


def of_module(module: torch.nn.Module) -> Body:
    """Its parameters are the body's weights, in order."""
    torch.func.replace_all_batch_norm_modules_(module)
    names = [name for name, _ in module.named_parameters()]

    def body(weights: Parameters, maps: Tensor) -> Tensor:
        own = dict(zip(names, weights.values(), strict=False))
        outputs: Tensor = torch.func.functional_call(module, own, (maps,))
        return outputs

    return body


def head(weights: Parameters, maps: Tensor, prefix: str = "") -> Tensor:
    features = maps.permute(0, 2, 3, 1).flatten(1)
    weight, bias = weights[f"{prefix}head.weight"], weights[f"{prefix}head.bias"]
    return functional.linear(features, weight, bias)


def loss(
    weights: Parameters,
    images: Tensor,
    labels: Tensor,
    prefix: str = "",
    omega: bool = False,
    body: Body = conv,
) -> Tensor:
    maps = body(weights, images)
    if omega:
        kernel = weights["omega.weight"][..., None, None]
        maps = functional.conv2d(maps, kernel, weights["omega.bias"])
    return functional.cross_entropy(head(weights, maps, prefix), labels)

"""A user's `nn.Module` as a body. See docs/own-network.md.

One instance lends its code and its frozen weights to every task, and is never trained.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from metatrail.algorithms.bodies.body import Body, Layered, one_by_one
from metatrail.algorithms.bodies.module_substitutes import Substitutes
from metatrail.algorithms.core import Key, Weights, seeded

Builder = Callable[[int, int], nn.Module]
"""From the images' channels and side."""

NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
OF_NORMS = {"weight": "scale", "bias": "shift"}


class Layer:
    """Children of the module, with the weights that they train under our names."""

    def __init__(self, children: list[nn.Module]) -> None:
        self.module = nn.Sequential(*children)
        self.training = [each for each in self.module.modules() if each.training]
        self.parameters = {n: x for n, x in self.module.named_parameters() if x.requires_grad}
        self.paths: dict[str, str] = {}
        for path in self.parameters:
            owner, _, name = path.rpartition(".")
            is_norm = isinstance(self.module.get_submodule(owner), NORMS)
            self.paths[f"{owner}.{OF_NORMS.get(name, name) if is_norm else name}"] = path
        for each in self.training:
            if isinstance(each, nn.modules.batchnorm._BatchNorm):  # so it always uses a batch
                each.track_running_stats = False
                each.running_mean = each.running_var = each.num_batches_tracked = None

    def weights(self) -> Weights:
        """Each with an axis along which parallel blocks can lie."""
        found = {name: self.parameters[path].detach() for name, path in self.paths.items()}
        return {name: torch.atleast_1d(x).contiguous().clone() for name, x in found.items()}

    def __call__(self, maps: Tensor, weights: Weights, given: Weights) -> Layered:
        """One task after another. Maps have the layout of the other bodies'."""
        for each in self.training:  # dropout is for training alone
            each.training = torch.is_grad_enabled()
        # Unlike indexing, this has a gradient that is not padded with zeros for other tasks.
        by_task = {path: weights[name].unbind() for name, path in self.paths.items()}
        outputs, used = [], []
        for task, inputs in enumerate(maps.unbind()):
            own = {n: x[task].reshape(self.parameters[n].shape) for n, x in by_task.items()}
            planes = inputs.permute(2, 3, 0, 1) if inputs.dim() == 4 else inputs
            with Substitutes({name: value[task] for name, value in given.items()}) as mode:
                found = functional_call(self.module, own, (planes.clone(),))  # it may work in place
            if not isinstance(found, Tensor):
                raise TypeError(
                    f"{type(self.module[-1]).__name__} returns a {type(found).__name__}. Wrap it "
                    "in a module that returns one tensor."
                )
            outputs.append(found.permute(2, 3, 0, 1) if found.dim() == 4 else found)
            used.append(mode.used)
        stacked = outputs[0][None] if len(outputs) == 1 else torch.stack(outputs)
        return stacked, {n: torch.stack([x[n] for x in used]) for n in used[0]}


def is_trained(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def is_constant(module: nn.Module) -> bool:
    """Whether it gives an image the same outputs in every batch and at every step."""
    return not any(each.training for each in module.modules()) and not is_trained(module)


def cut(module: nn.Module) -> tuple[nn.Sequential, list[Layer]]:
    """A constant start, and the layers. A child with nothing to train joins a neighbour."""
    is_chain = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
    children = list(module) if isinstance(module, nn.Sequential) and is_chain else [module]
    firsts = [n for n, child in enumerate(children) if is_trained(child)]
    if not firsts:
        raise ValueError("it has no weights to train. For frozen features, use backbone=.")
    firsts[0] = next(n for n, child in enumerate(children) if not is_constant(child))
    ends = [*firsts[1:], len(children)]
    layers = [Layer(children[first:end]) for first, end in zip(firsts, ends, strict=True)]
    if sum(len(x.paths) for x in layers) > sum(x.requires_grad for x in module.parameters()):
        raise ValueError("two of its children share a weight. Put both in one child.")
    return nn.Sequential(*children[: firsts[0]]), layers


class Instance:
    """One call of `build`."""

    def __init__(self, build: Builder, shape: tuple[int, ...], key: Key) -> None:
        side, _, channels = shape
        with seeded(key), torch.enable_grad():
            self.module = build(channels, side)
            if not isinstance(self.module, nn.Module):
                raise TypeError(f"build returns a {type(self.module).__name__}, not an nn.Module.")
            self.module.to("cpu", torch.get_default_dtype())
            if any(map(nn.parameter.is_lazy, self.module.parameters())):
                self.module(torch.zeros(2, channels, side, side))
        self.start, self.layers = cut(self.module)


@dataclass(frozen=True)
class Module(Body):
    """The module sets its own sizes, so `width`, `depth` and `unpooled` are not read."""

    build: Builder
    device: str

    @cached_property
    def instance(self) -> Instance:
        instance = Instance(self.build, self.input_shape, Key(("module",)))
        instance.module.to(self.device)
        return instance

    @cached_property
    def shapes(self) -> list[torch.Size]:
        """Of each layer's outputs, for one task of two images."""
        maps = self.prepare(torch.zeros(1, 2, *self.input_shape, device=self.device))
        shapes = []
        for layer in self.instance.layers:
            weights = {name: x[None].to(self.device) for name, x in layer.weights().items()}
            with torch.no_grad():
                maps, _ = layer(maps, weights, {})
            shapes.append(maps.shape)
        return shapes

    @cached_property
    def pretrained(self) -> list[bool]:
        """By layer."""
        other = Instance(self.build, self.input_shape, Key(("another module",)))
        return [
            all(torch.equal(x.cpu(), theirs.parameters[n]) for n, x in ours.parameters.items())
            for ours, theirs in zip(self.instance.layers, other.layers, strict=True)
        ]

    @property
    def is_pretrained(self) -> bool:
        layers = zip(self.pretrained, self.instance.layers, strict=True)
        # Batch norm alone starts the same under every key too.
        return any(same and any(x.dim() > 1 for x in y.parameters.values()) for same, y in layers)

    @property
    def output_shape(self) -> tuple[int, ...]:
        shape = self.shapes[-1]
        return *shape[1:-2], shape[-1]

    def channels(self, layer: int) -> int:
        return self.shapes[layer][-1]

    def new_block(self, key: Key, layer: int) -> Weights:
        if self.pretrained[layer]:  # spares reading its weights again
            return self.instance.layers[layer].weights()
        return Instance(self.build, self.input_shape, key).layers[layer].weights()

    def prepare(self, inputs: Tensor) -> Tensor:
        planes = inputs.flatten(0, 1).permute(0, 3, 1, 2)
        if self.instance.start:
            with torch.no_grad():
                planes = self.instance.start(planes.clone(memory_format=torch.contiguous_format))
        maps = torch.unflatten(planes, 0, inputs.shape[:2])
        return maps.permute(0, 3, 4, 1, 2) if maps.dim() == 5 else maps

    def layer(self, layer: int, weights: Weights, maps: Any, given: Weights) -> Layered:
        own = self.instance.layers[layer]
        name, path = next(iter(own.paths.items()))
        count = weights[name].shape[1:].numel() // own.parameters[path].numel()
        return one_by_one(partial(own, maps), weights, given, count)

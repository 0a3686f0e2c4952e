"""A network is a description; its weights are passed in, with a leading task axis.

It is a body (see bodies/), then any omega, then a linear head.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from metatrail.algorithms.augmentation import Augmentation
from metatrail.algorithms.bodies.adapter import Adapter
from metatrail.algorithms.bodies.body import Body
from metatrail.algorithms.bodies.conv import Conv
from metatrail.algorithms.bodies.mlp import MLP
from metatrail.algorithms.bodies.module import Builder, Module
from metatrail.algorithms.bodies.resnet import ResNet12
from metatrail.algorithms.core import Batch, Key, Predictor, Weights
from metatrail.algorithms.engine.blocks import linear as linear
from metatrail.algorithms.engine.chunks import joined, piece_size, pieces, room
from metatrail.algorithms.engine.metering import meter
from metatrail.algorithms.gradients import Objective, Step, descend
from metatrail.algorithms.optimisers import Optimiser, Rates, Trainable
from metatrail.algorithms.weights import (
    as_ensemble,
    is_ensemble,
    is_matrix,
    members_of,
    named,
    select,
    side_by_side,
    statistics_in,
    under,
    uniform,
)
from metatrail.algorithms.weights import per_task as per_task  # learners import it from here

HeadStart = Literal["zero", "random"]

BODIES: dict[str, type[Conv]] = {"conv": Conv, "resnet12": ResNet12}


@lru_cache(maxsize=4)
def module_body(build: Builder, shape: tuple[int, ...], device: str, dtype: torch.dtype) -> Module:
    """One for all networks of a process, since it may take seconds to build."""
    return Module(shape, 0, 0, 0, build, device)


@dataclass(frozen=True)
class Network:
    """On images the body is the one named. Regression has linear layers, and a pretrained
    backbone's features have adapters."""

    input_shape: tuple[int, ...]  # (height, width, channels) or (features,)
    width: int = 32
    depth: int = 4
    regression: bool = False
    smoothing: float = 0.0
    transductive: bool = False  # normalise test images by their own batch, as MAML's code does
    blocks: tuple[int, ...] = ()  # parallel blocks in each layer, averaged: the -Large forms
    device: str = "cpu"
    pretrained: Weights | None = field(default=None, compare=False, repr=False)
    unpooled: int = 0  # the last so many blocks keep the size of their maps
    augment: Augmentation = field(default_factory=Augmentation)
    optimiser: Optimiser = "adam"
    running_statistics: bool = False  # see episodic/fixed_statistics.py
    most_values: int | None = None  # in one task's first map; a larger batch is taken in parts
    body: str | Builder = "conv"
    members: int = 1  # see episodic/ensemble.py

    def __post_init__(self) -> None:
        if isinstance(self.layers, Module):
            object.__setattr__(self, "depth", len(self.layers.instance.layers))

    @cached_property
    def layers(self) -> Body:
        sizes = self.input_shape, self.width, self.depth, self.unpooled
        if not self.convolutional:
            return MLP(*sizes) if self.regression else Adapter(*sizes)
        if isinstance(self.body, str):
            return BODIES[self.body](*sizes)
        return module_body(self.body, self.input_shape, self.device, torch.get_default_dtype())

    @property
    def convolutional(self) -> bool:
        """Whether it takes images."""
        return len(self.input_shape) == 3

    @property
    def channels(self) -> int:
        """Of the last feature map."""
        return self.layers.output_shape[-1]

    @property
    def feature_size(self) -> int:
        return math.prod(self.layers.output_shape)

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained is not None or self.layers.is_pretrained

    def parts(self, inputs: Tensor) -> int:
        """Into how many parts to cut each task's images. Batch norm then sees one at a time."""
        if self.most_values is None or not self.convolutional:
            return room.parts(inputs)
        values = inputs.shape[1:-1].numel() * self.width * max(self.blocks, default=1)
        return min(math.ceil(values / self.most_values), inputs.shape[1])

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.get_default_dtype(), device=self.device)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.device)

    def uniform(self, key: Key, *shape: int) -> Tensor:
        """PyTorch's default start for a weight of shape `[out, in, ...]`."""
        return uniform(key, *shape).to(self.device)

    def new_block(self, key: Key, layer: int) -> Weights:
        """One block: the pretrained one if the experiment has pre-training, else a random one."""
        if self.pretrained is not None:
            return select(self.pretrained, f"{layer}.")
        block = self.layers.new_block(key, layer)
        return {f"{layer}.{name}": value.to(self.device) for name, value in block.items()}

    def new_blocks(self, key: Key, layer: int) -> list[Weights]:
        """A layer's parallel blocks."""
        count = self.blocks[layer] if self.blocks else 1
        blocks = [self.new_block(key / layer / n, layer) for n in range(count)]
        if self.is_pretrained:
            blocks[1:] = [self.nudged(blocks[n], key / layer / n) for n in range(1, count)]
        return blocks

    def nudged(self, block: Weights, key: Key) -> Weights:
        """A copy with noise. An exact one would get the same gradients, and stay a copy."""
        matrices = {name: x for name, x in block.items() if is_matrix(name) and x.dim() > 1}
        return block | {name: x + self.uniform(key, *x.shape) / 5 for name, x in matrices.items()}

    def new_body(self, key: Key) -> Weights:
        body: Weights = {}
        for layer in range(self.depth):
            body |= side_by_side(self.new_blocks(key, layer))
        return body

    def new_head(self, key: Key, outputs: int, start: HeadStart = "zero") -> Weights:
        shape = (outputs, self.feature_size)
        weight = self.zeros(*shape) if start == "zero" else self.uniform(key / "head", *shape)
        return {"head.weight": weight, "head.bias": self.zeros(outputs)}

    def new_omega(self) -> Weights:
        """The identity. On a backbone's thousands of features, only its diagonal is a weight."""
        ones = self.zeros(self.channels) + 1
        return {
            "omega.weight": ones if isinstance(self.layers, Adapter) else ones.diag(),
            "omega.bias": ones * 0,
        }

    def features(
        self, weights: Weights, inputs: Tensor, statistics: Weights | None = None
    ) -> Tensor:
        """What the head sees, `[tasks, n, features]`; by the batch's statistics unless given."""
        return self._forward(weights, inputs, statistics or {})[0]

    def __call__(
        self, weights: Weights, inputs: Tensor, statistics: Weights | None = None
    ) -> Tensor:
        features = self.features(weights, inputs, statistics)
        return linear(features, weights["head.weight"], weights["head.bias"])

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Mean squared error or mean cross-entropy of each task, `[tasks]`."""
        if self.regression:
            return (outputs - targets).square().mean((1, 2))
        if self.smoothing:
            targets = targets * (1 - self.smoothing) + self.smoothing / targets.shape[-1]
        return (outputs.log_softmax(-1) * targets).sum((1, 2)) / -targets.shape[1]

    def loss(self, weights: Weights, batch: Batch) -> Tensor:
        return self.error(self(weights, batch.inputs), batch.targets)

    def descend(self, objective: Objective, state: Trainable, rate: Rates, *inputs: object) -> Step:
        """One step of the experiment's optimiser on the objective's mean over tasks."""
        return descend(objective, state, rate, *inputs, by=self.optimiser)

    def loss_on(self, batch: Batch) -> Callable[[Weights], Tensor]:
        """`loss` for many weights on one batch, which is prepared only once."""
        maps = self.layers.prepare(batch.inputs)

        def loss(weights: Weights) -> Tensor:
            features = self._through(weights, maps, {})[0]
            outputs = linear(features, weights["head.weight"], weights["head.bias"])
            return self.error(outputs, batch.targets)

        return loss

    @torch.no_grad()
    def statistics(self, weights: Weights, images: Tensor) -> Weights:
        """Batch norm's for one batch, and its `features.mean`. Nothing here has a task axis."""
        features, found = self._forward(per_task(weights, 1), images[None], {})
        return {name: x[0] for name, x in (found | {"features.mean": features.mean(1)}).items()}

    @torch.no_grad()
    def embedder(self, weights: Weights, training_inputs: Tensor) -> Predictor:
        """Features of test inputs, by the weights' statistics or else the training inputs'."""
        statistics: Weights = {}
        if not self.transductive:
            statistics = statistics_in(weights) or self._forward(weights, training_inputs, {})[1]

        @torch.no_grad()
        def embed(inputs: Tensor) -> Tensor:
            count = self.augment.views if self.convolutional else 1
            views = (self.augment.view(inputs, number) for number in range(count))
            return torch.stack([self.features(weights, x, statistics) for x in views]).mean(0)

        return embed

    @torch.no_grad()
    def viewed(self, weights: Weights, training_inputs: Tensor) -> Tensor:
        """Features for prototypes: found in the same way as those of the test inputs."""
        if self.augment.views == 1 and not statistics_in(weights):
            return self.features(weights, training_inputs)
        return self.embedder(weights, training_inputs)(training_inputs)

    def predictor(self, weights: Weights, training_inputs: Tensor) -> Predictor:
        embed = self.embedder(weights, training_inputs)
        weight, bias = weights["head.weight"].detach(), weights["head.bias"].detach()
        return lambda inputs: linear(embed(inputs), weight, bias)

    def _forward(self, weights: Weights, inputs: Tensor, given: Weights) -> tuple[Tensor, Weights]:
        """In pieces, unless a backward pass would keep them all alive anyway."""
        if self.members > 1 and is_ensemble(weights):
            return self._of_members(weights, inputs, given)
        prepare = self.layers.prepare
        if torch.is_grad_enabled() and (count := room.parts(inputs)) > 1:
            return self._recomputed(weights, inputs, given, count), {}
        if torch.is_grad_enabled():
            return self._through(weights, prepare(inputs), given)
        if not given and (stride := self.parts(inputs)) > 1:
            given = self._through(weights, prepare(inputs[:, ::stride]), {})[1]
        tasks, results = len(inputs), []
        size = piece_size(tasks, inputs, weights=weights)
        for own, images, statistics in pieces((weights, inputs, given), tasks, size):
            count = images.shape[1]  # images are independent only under given statistics
            parts = images.split(piece_size(count, images) if given else count, 1)
            found = [self._through(own, prepare(x), statistics) for x in parts]
            results.append((torch.cat([features for features, _ in found], 1), found[0][1]))
        return joined(results)

    def _of_members(
        self, weights: Weights, inputs: Tensor, given: Weights
    ) -> tuple[Tensor, Weights]:
        """Their features side by side, scaled so that distances stay those of one member."""
        members = zip(*(members_of(x, self.members) for x in (weights, given)), strict=True)
        found = [self._forward(own, inputs, statistics) for own, statistics in members]
        features, used = zip(*found, strict=True)
        return torch.cat(features, -1) / math.sqrt(self.members), as_ensemble(used)

    def _recomputed(self, weights: Weights, inputs: Tensor, given: Weights, count: int) -> Tensor:
        """Features of `count` parts, whose maps a backward pass makes again, one at a time."""

        def of_part(images: Tensor) -> Tensor:
            return self._through(weights, self.layers.prepare(images), given)[0]

        features = inputs.new_zeros(*inputs.shape[:2], self.feature_size)
        for n in range(count):  # with a stride, so that each part has the same mix of classes
            features[:, n::count] = checkpoint(of_part, inputs[:, n::count], use_reentrant=False)
        return features

    def _through(self, weights: Weights, maps: Any, given: Weights) -> tuple[Tensor, Weights]:
        """The features of prepared inputs, and the statistics that batch norm used."""
        used: Weights = {}
        for layer in range(self.depth):
            prefix, channels = f"{layer}.", self.layers.channels(layer)
            own = under(weights, prefix)
            logits = own.pop("mix", None)
            maps, statistics = self.layers.layer(layer, own, maps, under(given, prefix))
            used |= named(prefix, statistics)
            if maps.shape[-1] > channels:
                maps = mixed(maps.unflatten(-1, (-1, channels)), logits)
        maps = self.layers.finish(maps)
        if "omega.weight" in weights and weights["omega.weight"].dim() == 2:  # a diagonal
            maps = maps * weights["omega.weight"][:, None] + weights["omega.bias"][:, None]
        elif "omega.weight" in weights:
            positions = maps.reshape(len(maps), -1, self.channels)
            moved = linear(positions, weights["omega.weight"], weights["omega.bias"])
            maps = moved.view(maps.shape)
        features = maps.movedim(-2, 1).flatten(2)
        meter.follow(features)
        return features, used


def mixed(blocks: Tensor, logits: Tensor | None) -> Tensor:
    """The outputs `[tasks, ..., blocks, channels]` of parallel blocks: by softmax, or evenly."""
    if logits is None:
        return blocks.mean(-2)
    shares = logits.softmax(-1).view(len(blocks), *[1] * (blocks.dim() - 3), -1, 1)
    return (blocks * shares).sum(-2)

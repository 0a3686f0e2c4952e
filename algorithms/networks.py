"""A network is a description; its weights are passed in, with a leading task axis.

Names: `L.weight`, `L.scale` and `L.shift` for layer L (a linear block has `L.bias` instead, and an
adapter `L.out` too); `head.weight` and `head.bias`; optionally `L.mix`, logits over a layer's
parallel blocks, and `omega.weight` and `omega.bias`, a 1x1 convolution in front of the head, and
`L.mean` and `L.variance`, batch-norm statistics for test time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from metatrail.algorithms.augmentation import Augmentation
from metatrail.algorithms.core import Batch, Key, Predictor, Weights
from metatrail.algorithms.engine.blocks import (
    Patches,
    Statistics,
    adapter_block,
    conv_block,
    first_maps,
)
from metatrail.algorithms.engine.blocks import linear as linear
from metatrail.algorithms.engine.chunks import joined, piece_size, pieces
from metatrail.algorithms.engine.metering import meter
from metatrail.algorithms.gradients import Objective, Step, descend
from metatrail.algorithms.optimisers import Optimiser, Rates, Trainable
from metatrail.algorithms.weights import per_task as per_task  # learners import it from here
from metatrail.algorithms.weights import select, side_by_side

HeadStart = Literal["zero", "random"]


@dataclass(frozen=True)
class Network:
    """`depth` blocks and a linear head: conv blocks on images, linear blocks in regression,
    and adapters on a pretrained backbone's features."""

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
    running_statistics: bool = False  # see episodic/running_statistics.py
    most_values: int | None = None  # in one task's first map; a larger batch is taken in parts

    @property
    def convolutional(self) -> bool:
        return len(self.input_shape) == 3

    @property
    def adapts_features(self) -> bool:
        return not (self.convolutional or self.regression)

    @property
    def channels(self) -> int:
        """Channels of the last feature map."""
        return self.width if self.depth and not self.adapts_features else self.input_shape[-1]

    @property
    def pools(self) -> int:
        return max(self.depth - self.unpooled, 0)

    @property
    def feature_size(self) -> int:
        return self.channels * math.prod(side >> self.pools for side in self.input_shape[:-1])

    def parts(self, inputs: Tensor) -> int:
        """Into how many parts to cut each task's images. Batch norm then sees one at a time."""
        if self.most_values is None or not self.convolutional:
            return 1
        values = inputs.shape[1:-1].numel() * self.width * max(self.blocks, default=1)
        return min(math.ceil(values / self.most_values), inputs.shape[1])

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.get_default_dtype(), device=self.device)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.device)

    def uniform(self, key: Key, *shape: int) -> Tensor:
        """PyTorch's default start for a weight of shape `[out, in, ...]`."""
        bound = math.prod(shape[1:]) ** -0.5
        return self.tensor(key.generator().uniform(-bound, bound, shape))

    def new_block(self, key: Key, layer: int) -> Weights:
        """One block: the pretrained one if the experiment has pre-training, else a random one."""
        if self.pretrained is not None:
            return select(self.pretrained, f"{layer}.")
        inputs = self.channels if layer else self.input_shape[-1]
        if self.adapts_features:
            return {
                f"{layer}.weight": self.uniform(key, self.width, inputs),
                f"{layer}.out": self.zeros(self.width, inputs),
                f"{layer}.scale": self.zeros(inputs) + 1,
                f"{layer}.shift": self.zeros(inputs),
            }
        if self.regression and not self.convolutional:
            weight = self.uniform(key, self.width, inputs)
            return {f"{layer}.weight": weight, f"{layer}.bias": self.zeros(self.width)}
        return {
            f"{layer}.weight": self.uniform(key, self.width, inputs, 3, 3),
            f"{layer}.scale": self.zeros(self.width) + 1,
            f"{layer}.shift": self.zeros(self.width),
        }

    def new_blocks(self, key: Key, layer: int) -> list[Weights]:
        """A layer's parallel blocks."""
        count = self.blocks[layer] if self.blocks else 1
        blocks = [self.new_block(key / layer / n, layer) for n in range(count)]
        if self.pretrained is not None:
            blocks[1:] = [self.nudged(blocks[n], key / layer / n, layer) for n in range(1, count)]
        return blocks

    def nudged(self, block: Weights, key: Key, layer: int) -> Weights:
        """A copy with noise. An exact one would get the same gradients, and stay a copy."""
        name = f"{layer}.weight"
        return block | {name: block[name] + self.uniform(key, *block[name].shape) / 5}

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
            "omega.weight": ones if self.adapts_features else ones.diag(),
            "omega.bias": ones * 0,
        }

    def features(
        self, weights: Weights, inputs: Tensor, statistics: Sequence[Statistics] = ()
    ) -> Tensor:
        """What the head sees, `[tasks, n, features]`; by the batch's statistics unless given."""
        return self._forward(weights, inputs, statistics)[0]

    def __call__(
        self, weights: Weights, inputs: Tensor, statistics: Sequence[Statistics] = ()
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
        maps = self._prepare(batch.inputs, own_statistics=True)

        def loss(weights: Weights) -> Tensor:
            features = self._layers(weights, maps, ())[0]
            outputs = linear(features, weights["head.weight"], weights["head.bias"])
            return self.error(outputs, batch.targets)

        return loss

    @torch.no_grad()
    def statistics(self, weights: Weights, images: Tensor) -> Weights:
        """Batch norm's, for one batch. Nothing here has a task axis."""
        layers = enumerate(self._forward(per_task(weights, 1), images[None], ())[1])
        return {f"{n}.{name}": x[0] for n, own in layers for name, x in own._asdict().items()}

    @torch.no_grad()
    def embedder(self, weights: Weights, training_inputs: Tensor) -> Predictor:
        """Features of test inputs, by the weights' statistics or else the training inputs'."""
        if self.transductive:
            statistics = []
        elif "0.mean" in weights:
            layers = range(self.depth)
            statistics = [
                Statistics(weights[f"{n}.mean"], weights[f"{n}.variance"]) for n in layers
            ]
        else:
            statistics = self._forward(weights, training_inputs, ())[1]

        @torch.no_grad()
        def embed(inputs: Tensor) -> Tensor:
            count = self.augment.views if self.convolutional else 1
            views = (self.augment.view(inputs, number) for number in range(count))
            return torch.stack([self.features(weights, x, statistics) for x in views]).mean(0)

        return embed

    @torch.no_grad()
    def viewed(self, weights: Weights, training_inputs: Tensor) -> Tensor:
        """Features for prototypes: found in the same way as those of the test inputs."""
        if self.augment.views == 1 and "0.mean" not in weights:
            return self.features(weights, training_inputs)
        return self.embedder(weights, training_inputs)(training_inputs)

    def predictor(self, weights: Weights, training_inputs: Tensor) -> Predictor:
        embed = self.embedder(weights, training_inputs)
        weight, bias = weights["head.weight"].detach(), weights["head.bias"].detach()
        return lambda inputs: linear(embed(inputs), weight, bias)

    def _forward(
        self, weights: Weights, inputs: Tensor, given: Sequence[Statistics]
    ) -> tuple[Tensor, list[Statistics]]:
        """In pieces, unless a backward pass would keep them all alive anyway."""
        if torch.is_grad_enabled():
            return self._layers(weights, self._prepare(inputs, not given), given)
        if not given and (stride := self.parts(inputs)) > 1:
            sample = self._prepare(inputs[:, ::stride], own_statistics=True)
            given = self._layers(weights, sample, ())[1]
        tasks, results = len(inputs), []
        size = piece_size(tasks, inputs)
        for own, images, statistics in pieces((weights, inputs, given), tasks, size):
            count = images.shape[1]  # images are independent only under given statistics
            parts = images.split(piece_size(count, images) if given else count, 1)
            found = [self._layers(own, self._prepare(x, not given), statistics) for x in parts]
            results.append((torch.cat([features for features, _ in found], 1), found[0][1]))
        return joined(results)

    def _prepare(self, inputs: Tensor, own_statistics: bool) -> Tensor | Patches:
        if not self.convolutional:
            return inputs
        return first_maps(inputs, own_statistics) if self.depth else inputs.movedim(1, -2)

    def _layers(
        self, weights: Weights, maps: Tensor | Patches, given: Sequence[Statistics]
    ) -> tuple[Tensor, list[Statistics]]:
        used = []
        for layer in range(self.depth):
            weight = weights[f"{layer}.weight"]
            if self.convolutional:
                scale, shift = weights[f"{layer}.scale"], weights[f"{layer}.shift"]
                statistics = given[layer] if given else None
                window = 2 if layer < self.pools else 1
                maps, statistics = conv_block(maps, weight, scale, shift, statistics, window)
                used += [statistics] if statistics else []
            elif self.adapts_features:
                assert isinstance(maps, Tensor)
                rest = (weights[f"{layer}.{name}"] for name in ("out", "scale", "shift"))
                maps = adapter_block(maps, weight, *rest)
            else:
                assert isinstance(maps, Tensor)
                maps = linear(maps, weight, weights[f"{layer}.bias"]).relu()
            if maps.shape[-1] > self.channels:
                maps = self._mix(maps, weights.get(f"{layer}.mix"))
        assert isinstance(maps, Tensor)
        if "omega.weight" in weights and weights["omega.weight"].dim() == 2:  # a diagonal
            maps = maps * weights["omega.weight"][:, None] + weights["omega.bias"][:, None]
        elif "omega.weight" in weights:
            positions = maps.reshape(len(maps), -1, self.channels)
            moved = linear(positions, weights["omega.weight"], weights["omega.bias"])
            maps = moved.view(maps.shape)
        features = maps.movedim(-2, 1).flatten(2)
        meter.follow(features)
        return features, used

    def _mix(self, maps: Tensor, logits: Tensor | None) -> Tensor:
        blocks = torch.unflatten(maps, -1, (-1, self.channels))
        if logits is None:
            return blocks.mean(-2)
        shares = logits.softmax(-1).view(len(maps), *[1] * (maps.dim() - 2), -1, 1)
        return (blocks * shares).sum(-2)

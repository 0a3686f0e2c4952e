"""The papers' body: blocks of a 3x3 convolution, batch norm, a ReLU and a 2x2 max-pool."""

from dataclasses import dataclass

import torch
from torch import Tensor

from metatrail.algorithms.bodies.body import Body, Layered
from metatrail.algorithms.core import Key, Weights
from metatrail.algorithms.engine.blocks import Statistics, conv_block, first_maps
from metatrail.algorithms.engine.patches import Patches
from metatrail.algorithms.weights import uniform


@dataclass(frozen=True)
class Conv(Body):
    @property
    def output_shape(self) -> tuple[int, ...]:
        pools = max(self.depth - self.unpooled, 0)
        return *(side >> pools for side in self.input_shape[:-1]), self.width

    def window(self, layer: int) -> int:
        return 2 if layer < self.depth - self.unpooled else 1

    def new_block(self, key: Key, layer: int) -> Weights:
        return new_unit(key, self.width, self.width if layer else self.input_shape[-1])

    def prepare(self, inputs: Tensor) -> Tensor | Patches:
        return first_maps(inputs)

    def layer(
        self, layer: int, weights: Weights, maps: Tensor | Patches, given: Weights
    ) -> Layered:
        return unit(weights, maps, given, self.window(layer))


def new_unit(key: Key, filters: int, inputs: int, side: int = 3) -> Weights:
    weight = uniform(key, filters, inputs, side, side)
    return {"weight": weight, "scale": torch.ones(filters), "shift": torch.zeros(filters)}


def unit(
    weights: Weights, maps: Tensor | Patches, given: Weights, window: int, slope: float = 0.0
) -> Layered:
    """A convolution with all that follows it. `slope` is the activation's, below zero."""
    statistics = Statistics(given["mean"], given["variance"]) if given else None
    weight, scale, shift = weights["weight"], weights["scale"], weights["shift"]
    outputs, used = conv_block(maps, weight, scale, shift, statistics, window, slope)
    return outputs, used._asdict() if used else {}

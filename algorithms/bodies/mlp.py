"""Linear layers with ReLUs, for regression. With no layers, the inputs are the features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from metatrail.algorithms.bodies.body import Body, Layered
from metatrail.algorithms.core import Key, Weights
from metatrail.algorithms.engine.blocks import linear
from metatrail.algorithms.weights import uniform


@dataclass(frozen=True)
class MLP(Body):
    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.width,) if self.depth else self.input_shape

    def new_block(self, key: Key, layer: int) -> Weights:
        inputs = self.width if layer else self.input_shape[-1]
        return {"weight": uniform(key, self.width, inputs), "bias": torch.zeros(self.width)}

    def layer(self, layer: int, weights: Weights, maps: Tensor, given: Weights) -> Layered:
        return linear(maps, weights["weight"], weights["bias"]).relu(), {}

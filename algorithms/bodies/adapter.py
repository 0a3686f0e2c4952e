"""Residual adapters on a pretrained backbone's features.

Each starts as the identity. A random layer would throw away most of what a backbone knows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from metatrail.algorithms.bodies.body import Body, Layered
from metatrail.algorithms.core import Key, Weights
from metatrail.algorithms.engine.normalisation import EPSILON
from metatrail.algorithms.weights import uniform


@dataclass(frozen=True)
class Adapter(Body):
    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.input_shape

    def channels(self, layer: int) -> int:
        return self.input_shape[-1]

    def new_block(self, key: Key, layer: int) -> Weights:
        size = self.input_shape[-1]
        return {
            "weight": uniform(key, self.width, size),
            "out": torch.zeros(self.width, size),
            "scale": torch.ones(size),
            "shift": torch.zeros(size),
        }

    def layer(self, layer: int, weights: Weights, maps: Tensor, given: Weights) -> Layered:
        """`scale x + shift + out relu(weight x)`, at a mean square of 1, for each block."""
        tasks, _, size = maps.shape
        blocks = weights["scale"].shape[-1] // size
        hidden = maps.bmm(weights["weight"].mT).relu().unflatten(-1, (blocks, -1)).transpose(1, 2)
        residual = (hidden @ weights["out"].unflatten(1, (blocks, -1))).transpose(1, 2)
        scale, shift = (weights[x].reshape(tasks, 1, blocks, size) for x in ("scale", "shift"))
        mixed: Tensor = maps[:, :, None] * scale + shift + residual
        return (mixed * (mixed.square().mean(-1, keepdim=True) + EPSILON).rsqrt()).flatten(2), {}

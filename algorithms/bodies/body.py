"""What a network asks of its body.

A body is a chain of layers. It holds no weights: a layer is given its own, without the prefix
`L.` that they have elsewhere, and with a leading task axis. A layer may have parallel blocks,
whose weights lie side by side along their first axis. weights.py says what names stand for.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from metatrail.algorithms.core import Key, Weights

Layered = tuple[Tensor, Weights]
"""A layer's outputs, with those of parallel blocks side by side on the last axis, and, when
gradients are off, the statistics that its batch norms used."""


@dataclass(frozen=True)
class Body(ABC):
    input_shape: tuple[int, ...]
    width: int
    depth: int
    unpooled: int

    @property
    @abstractmethod
    def output_shape(self) -> tuple[int, ...]:
        """`(height, width, channels)` or `(features,)`."""

    @property
    def is_pretrained(self) -> bool:
        """Whether some new block is the same under every key."""
        return False

    def channels(self, layer: int) -> int:
        """The length of the last axis of one block's outputs."""
        return self.width

    @abstractmethod
    def new_block(self, key: Key, layer: int) -> Weights: ...

    def prepare(self, inputs: Tensor) -> Any:
        """What the first layer takes. It is made once for all inner steps on a batch."""
        return inputs

    @abstractmethod
    def layer(self, layer: int, weights: Weights, maps: Any, given: Weights) -> Layered:
        """Batch norm uses the `given` statistics or, if there are none, each task's own."""

    def finish(self, maps: Tensor) -> Tensor:
        """From the last layer's outputs to `[tasks, height, width, n, channels]` or features."""
        return maps


def one_by_one(
    block: Callable[[Weights, Weights], Layered], weights: Weights, given: Weights, count: int
) -> Layered:
    """`Body.layer` from `block(weights, given)`, where parallel blocks cannot run as a wide one."""
    if count == 1:
        return block(weights, given)

    def part(wide: Weights, n: int) -> Weights:
        return {name: value.chunk(count, 1)[n] for name, value in wide.items()}

    outputs, used = zip(
        *(block(part(weights, n), part(given, n)) for n in range(count)), strict=True
    )
    statistics = {name: torch.cat([each[name] for each in used], 1) for name in used[0]}
    return torch.cat(outputs, -1), statistics

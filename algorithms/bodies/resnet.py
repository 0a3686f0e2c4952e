"""ResNet-12, as in Lee, Maji, Ravichandran and Soatto (2019), arXiv:1904.03758, less DropBlock.

A layer is a residual stage: three 3x3 convolutions beside a 1x1 one, then a 2x2 max-pool. The
features are the last map's mean.
"""

from dataclasses import dataclass

from torch import Tensor

from metatrail.algorithms.bodies.body import Layered, one_by_one
from metatrail.algorithms.bodies.conv import Conv, new_unit, unit
from metatrail.algorithms.core import Key, Weights
from metatrail.algorithms.engine.normalisation import activated
from metatrail.algorithms.engine.patches import Patches
from metatrail.algorithms.engine.pooling import max_pool
from metatrail.algorithms.weights import named, under

STAGES = (1, 2.5, 5, 10)  # filters, as multiples of the width: 64 gives 64, 160, 320 and 640
SLOPE = 0.1  # of the leaky ReLU


@dataclass(frozen=True)
class ResNet12(Conv):
    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.channels(self.depth - 1),)

    def channels(self, layer: int) -> int:
        return int(self.width * STAGES[layer])

    def new_block(self, key: Key, layer: int) -> Weights:
        filters = self.channels(layer)
        inputs = self.channels(layer - 1) if layer else self.input_shape[-1]
        return (
            named("conv1.", new_unit(key / 1, filters, inputs))
            | named("conv2.", new_unit(key / 2, filters, filters))
            | named("conv3.", new_unit(key / 3, filters, filters))
            | named("shortcut.", new_unit(key / "shortcut", filters, inputs, side=1))
        )

    def layer(
        self, layer: int, weights: Weights, maps: Tensor | Patches, given: Weights
    ) -> Layered:
        count = weights["conv1.scale"].shape[1] // self.channels(layer)
        window = self.window(layer)
        return one_by_one(lambda own, known: stage(own, maps, known, window), weights, given, count)

    def finish(self, maps: Tensor) -> Tensor:
        return maps.mean((1, 2))


def stage(weights: Weights, maps: Tensor | Patches, given: Weights, window: int) -> Layered:
    used: Weights = {}

    def through(name: str, inputs: Tensor | Patches, slope: float) -> Tensor:
        outputs, statistics = unit(under(weights, name), inputs, under(given, name), 1, slope)
        used.update(named(name, statistics))
        return outputs

    hidden = through("conv2.", through("conv1.", maps, SLOPE), SLOPE)
    summed = through("conv3.", hidden, slope=1) + through("shortcut.", maps, slope=1)
    return activated(max_pool(summed, window), SLOPE), used  # the same as pooling afterwards

"""The two kinds of block, as functions of weights with a leading task axis."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

EPSILON = 1e-5


class Statistics(NamedTuple):
    """Batch-norm statistics of one layer, each `[tasks, channels]`."""

    mean: Tensor
    variance: Tensor


def conv_block(
    images: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, statistics: Statistics | None
) -> tuple[Tensor, Statistics]:
    """3x3 convolution, batch norm, 2x2 max-pool and ReLU on `[tasks, n, height, width, channels]`.

    Without `statistics`, each task is normalised by its own batch.
    """
    tasks = images.shape[0]
    grouped = images.permute(1, 0, 4, 2, 3).flatten(1, 2)
    maps = functional.conv2d(grouped, weight.flatten(0, 1), padding=1, groups=tasks)
    if statistics is None:
        variance, mean = torch.var_mean(maps, (0, 2, 3), correction=0)
        statistics = Statistics(mean.view(tasks, -1), variance.view(tasks, -1))
    gain = scale * (statistics.variance + EPSILON).rsqrt()
    offset = shift - gain * statistics.mean
    pooled = functional.max_pool2d(maps * gain.reshape(-1, 1, 1) + offset.reshape(-1, 1, 1), 2)
    return pooled.relu().unflatten(1, (tasks, -1)).permute(1, 0, 3, 4, 2), statistics


def linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`[tasks, n, in]` through `[tasks, out, in]`."""
    return torch.baddbmm(bias[:, None], inputs, weight.mT)

"""Every 3x3 patch of some images, which makes the first block one matrix product.

The output is linear in the patch, so its batch statistics follow from the patches' own, whatever
the weights: batch norm never has to touch the largest map of the network.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from metatrail.algorithms.engine.compiled import first_block
from metatrail.algorithms.engine.compiled.calls import can_compile
from metatrail.algorithms.engine.multilinear import Linear, product
from metatrail.algorithms.engine.pooling import max_pool


@dataclass(frozen=True, eq=False)
class Patches:
    """Each form of them is made when first needed, and serves all inner steps."""

    images: Tensor  # [tasks, n, height, width, channels]

    def pooled_product(self, kernels: Tensor, window: int) -> Tensor:
        """Maps from `[tasks, 9 * channels + 1, filters]`, whose last row is a bias."""
        tasks, n, height, width, _ = self.images.shape
        if window == 2 and can_compile(kernels):
            pooled: Tensor = _PooledProduct.apply(kernels, self.padded)
            return pooled
        by_line = kernels.mT[:, None].expand(-1, height, -1, -1).flatten(0, 1)
        return max_pool(product(self.columns.mT, by_line).view(tasks, height, width, n, -1), window)

    @cached_property
    def padded(self) -> Tensor:
        return functional.pad(self.images, (0, 0, 1, 1, 1, 1)).contiguous()

    @cached_property
    def planes(self) -> Tensor:
        """Padded, `[tasks, height + 2, channels, width + 2, n]`."""
        lines = self.images.permute(0, 2, 4, 3, 1)
        return functional.pad(lines, (0, 0, 1, 1, 0, 0, 1, 1)).contiguous()

    @cached_property
    def columns(self) -> Tensor:
        """`[tasks * height, 9 * channels + 1, width * n]`: each patch, and then a one.

        A GPU gives few of its cores to one product with a small result, hence one for each line.
        """
        tasks, n, height, width, channels = self.images.shape
        windows = self.planes.unfold(1, 3, 1).unfold(3, 3, 1).permute(0, 1, 5, 6, 2, 3, 4)
        columns = self.images.new_empty(tasks * height, 9 * channels + 1, width * n)
        columns[:, -1].fill_(1)
        columns[:, :-1].view(windows.shape).copy_(windows)
        return columns

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The patches' mean `[tasks, 1, 9 * channels]`, and their covariance."""
        tasks, n, height, width, channels = self.images.shape
        count = n * height * width
        by_column = self.planes.sum(-1).mT
        mean = by_column.unfold(1, height, 1).unfold(2, width, 1).sum((-2, -1)) / count
        centre = mean[:, 1:2, 1:2]  # which keeps the subtraction below from losing digits
        # A patch is three lines of three pixels, so each line's products serve three times.
        by_line = _line_products(self.planes - centre.view(tasks, 1, channels, 1, 1))
        blocks = by_line.unfold(1, height, 1).sum(-1) / count
        shifts = range(0, 9 * channels, 3 * channels)
        rows = [functional.pad(blocks[:, row], (by, -by)) for row, by in enumerate(shifts)]
        upper, rest = torch.cat(rows, 1).triu(), (mean - centre).view(tasks, 1, -1)
        return mean.view(tasks, 1, -1), upper + upper.triu(1).mT - rest.mT * rest


def _line_products(planes: Tensor) -> Tensor:
    """Each line's 1x3 patches times their own and those of the next two lines, summed along it.

    That is `[tasks, lines, 3 * channels, 9 * channels]`. Entries past the last line mean nothing.
    """
    if can_compile(planes):
        return first_block.line_products(planes)
    tasks, count, channels, *_ = planes.shape
    patches = planes.unfold(3, 3, 1).permute(0, 1, 5, 2, 3, 4)
    lines = patches.reshape(tasks * count, 3 * channels, -1)
    padded = functional.pad(lines, (0, 0, 0, 0, 0, 2))
    threes = padded.as_strided((len(lines), 9 * channels, lines.shape[2]), padded.stride())
    return lines.bmm(threes.mT).view(tasks, count, 3 * channels, -1)


class _PooledProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Tensor, images: Tensor) -> Tensor:
        pooled, places = first_block.contest(images, kernels)
        ctx.save_for_backward(images, places)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        known = ctx.saved_tensors
        gather = Linear(partial(first_block.gather, *known), partial(first_block.pick, *known))
        return gather(grad), None

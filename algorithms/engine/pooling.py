"""The max-pool of maps `[tasks, height, width, n, channels]`. Of equal values, one wins.

Its window has a side of 2, or of 1 in a block that keeps its map's size.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from metatrail.algorithms.engine.compiled import pools
from metatrail.algorithms.engine.compiled.calls import can_compile
from metatrail.algorithms.engine.multilinear import Linear


class Winners(NamedTuple):
    """Where a max-pool found its values. With that known, pooling is linear."""

    places: Tensor | None  # none for a window of 1
    shape: torch.Size  # of the maps before pooling
    window: int

    def pick(self, maps: Tensor) -> Tensor:
        if self.places is None:
            return maps
        tasks, height, width, n, channels = self.shape
        if can_compile(maps):
            return torch.unflatten(pools.pick(maps.flatten(3), self.places), 3, (n, channels))
        row = n * channels
        starts = torch.arange(tasks, device=maps.device).view(-1, 1, 1, 1) * (height * width * row)
        starts = starts + torch.arange(row, device=maps.device)
        flat = torch.add(starts, self.places.permute(0, 2, 3, 1), alpha=row)
        picked = maps.reshape(-1).index_select(0, flat.reshape(-1))
        return picked.view(*flat.shape[:3], n, channels)

    def spread(self, pooled: Tensor, like: Tensor | None = None) -> Tensor:
        """The transpose of `pick`. Of `like`, only the shape and layout are read."""
        if self.places is None:
            return pooled
        if can_compile(pooled):
            rows = *self.shape[:3], self.places.shape[3]
            return pools.spread(pooled.flatten(3), self.places, rows).view(self.shape)
        like = pooled.new_empty(self.shape) if like is None else like
        window = (self.window, self.window)
        planes: Tensor = torch.ops.aten.max_pool2d_with_indices_backward.default(
            _planes(pooled), _planes(like), window, window, (0, 0), (1, 1), False, self.places
        )
        return planes.permute(0, 2, 3, 1).view(self.shape)


def max_pool(maps: Tensor, window: int) -> Tensor:
    """Differentiable to any order; unlike PyTorch's own, it does not keep its input alive."""
    pooled: Tensor = maps if window == 1 else _Pool.apply(maps, window)
    return pooled


def contest(maps: Tensor, window: int) -> tuple[Tensor, Winners]:
    """The pooled maps, and where they came from."""
    tasks, height, width, n, channels = shape = maps.shape
    if window == 1:
        return maps, Winners(None, shape, window)
    if can_compile(maps):
        pooled, places = pools.contest(maps.flatten(3))
        return pooled.unflatten(3, (n, channels)), Winners(places, shape, window)
    planes, places = torch._C._nn.max_pool2d_with_indices(_planes(maps), window)
    pooled = planes.permute(0, 2, 3, 1).view(tasks, height // window, width // window, n, channels)
    return pooled, Winners(places, shape, window)


def _planes(maps: Tensor) -> Tensor:
    """Maps as PyTorch's channels-last images, with `n * channels` channels."""
    return maps.flatten(3).permute(0, 3, 1, 2)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, window: int) -> Tensor:
        pooled, (places, *ctx.sizes) = contest(maps, window)
        ctx.save_for_backward(places)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        winners = Winners(*ctx.saved_tensors, *ctx.sizes)
        return Linear(winners.spread, winners.pick)(grad), None

"""The two kinds of block, as functions of weights with a leading task axis.

A conv block is a 3x3 convolution, batch norm, a 2x2 max-pool and a ReLU, on maps of shape
`[tasks, height, width, n, channels]`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from metatrail.algorithms.convolution import by_offset, convolve
from metatrail.algorithms.multilinear import linear_map, product

EPSILON = 1e-5
FEW_CHANNELS = 4  # up to which patches are cheaper than a convolution and its batch norm


class Statistics(NamedTuple):
    """Batch-norm statistics of one layer, each `[tasks, channels]`."""

    mean: Tensor
    variance: Tensor


class Patches(NamedTuple):
    """Every 3x3 patch of some images, which makes the first block one matrix product.

    The output is linear in the patch, so its batch statistics follow from the patches' own,
    whatever the weights: batch norm never has to touch the largest map of the network.
    """

    rows: Tensor  # [tasks, height * width * n, 9 * channels + 1]: less `mean`, and then a one
    shape: tuple[int, ...]  # (tasks, height, width, n)
    mean: Tensor | None  # [tasks, 1, 9 * channels]
    covariance: Tensor | None


def first_maps(images: Tensor, own_statistics: bool) -> Tensor | Patches:
    """What the first block takes, from `[tasks, n, height, width, channels]`."""
    tasks, n, height, width, channels = images.shape
    if channels > FEW_CHANNELS or images.requires_grad or not images.is_cpu:
        return images.permute(0, 2, 3, 1, 4)
    padded = functional.pad(images.permute(0, 4, 2, 3, 1), (0, 0, 1, 1, 1, 1)).contiguous()
    windows = padded.unfold(2, height, 1).unfold(3, width, 1).permute(0, 2, 3, 1, 5, 6, 4)
    columns = images.new_empty(tasks, 9 * channels + 1, height * width * n)
    pixels = columns[:, :-1]
    pixels.view(windows.shape).copy_(windows)
    columns[:, -1] = 1
    if not own_statistics:
        return Patches(columns.mT, (tasks, height, width, n), None, None)
    mean = pixels.mean(2, keepdim=True)
    pixels -= mean
    covariance = columns.bmm(columns.mT)[:, :-1, :-1] / columns.shape[2]
    return Patches(columns.mT, (tasks, height, width, n), mean.mT, covariance)


def conv_block(
    maps: Tensor | Patches, weight: Tensor, scale: Tensor, shift: Tensor, given: Statistics | None
) -> tuple[Tensor, Statistics]:
    """Without `given` statistics, each task is normalised by its own batch."""
    if isinstance(maps, Patches):
        return _patch_block(maps, weight, scale, shift, given)
    if given is None:
        outputs, mean, variance = _NormaliseAndPool.apply(convolve(maps, weight), scale, shift)
        return outputs, Statistics(mean, variance)
    gain = scale * (given.variance + EPSILON).rsqrt()
    pooled = _Pool.apply(convolve(maps, weight * gain[..., None, None, None]))
    return (pooled + (shift - gain * given.mean)[:, None, None, None]).relu_(), given


def linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`[tasks, n, in]` through `[tasks, out, in]`."""
    return torch.baddbmm(bias[:, None], inputs, weight.mT)


def _patch_block(
    patches: Patches, weight: Tensor, scale: Tensor, shift: Tensor, given: Statistics | None
) -> tuple[Tensor, Statistics]:
    kernels = by_offset(weight).flatten(1, 3)
    if given is None:
        assert patches.mean is not None and patches.covariance is not None
        variance = (patches.covariance.bmm(kernels) * kernels).sum(1)
        statistics = Statistics(patches.mean.bmm(kernels.detach())[:, 0], variance)
    else:
        statistics = given
    gain = scale * (statistics.variance + EPSILON).rsqrt()
    offset = shift if given is None else shift - gain * given.mean
    normalised = product(patches.rows, torch.cat([kernels * gain[:, None], offset[:, None]], 1))
    return _Pool.apply(normalised.view(*patches.shape, -1)).relu(), statistics


class _Winners(NamedTuple):
    """Where a max-pool found its values. With that known, pooling is linear."""

    places: Tensor
    shape: torch.Size  # of the maps before pooling

    def pick(self, maps: Tensor) -> Tensor:
        tasks, height, width, n, channels = self.shape
        row = n * channels
        starts = torch.arange(tasks, device=maps.device).view(-1, 1, 1, 1) * (height * width * row)
        starts = starts + torch.arange(row, device=maps.device)
        flat = torch.add(starts, self.places.permute(0, 2, 3, 1), alpha=row)
        picked = maps.reshape(-1).index_select(0, flat.reshape(-1))
        return picked.view(*flat.shape[:3], n, channels)

    def spread(self, pooled: Tensor) -> Tensor:
        """The transpose of `pick`."""
        like = _planes(pooled.new_empty(self.shape))  # read only for its shape and layout
        planes = torch.ops.aten.max_pool2d_with_indices_backward.default(
            _planes(pooled), like, (2, 2), (2, 2), (0, 0), (1, 1), False, self.places
        )
        return planes.permute(0, 2, 3, 1).reshape(self.shape)


def _planes(maps: Tensor) -> Tensor:
    """Maps as PyTorch's channels-last images, with `n * channels` channels."""
    return maps.flatten(3).permute(0, 3, 1, 2)


def _max_pool(maps: Tensor) -> tuple[Tensor, _Winners]:
    planes, places = torch._C._nn.max_pool2d_with_indices(_planes(maps), 2)
    pooled = planes.permute(0, 2, 3, 1).unflatten(3, maps.shape[3:])
    return pooled, _Winners(places, maps.shape)


class _Pool(torch.autograd.Function):
    """A max-pool that does not keep its input alive."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        pooled, ctx.winners = _max_pool(maps)
        return pooled

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        return linear_map(slope, ctx.winners.spread, ctx.winners.pick)


class _Normalised(NamedTuple):
    """What the derivatives of `_NormaliseAndPool` need. Per-channel values are broadcastable."""

    unit: Tensor  # u = r (y - mean y)
    pooled: Tensor  # max-pool of u
    winners: _Winners
    sign: Tensor  # of the scale
    size: Tensor  # |scale|
    factor: Tensor  # r = sign / deviation

    @property
    def count(self) -> int:
        return self.unit.shape[1:4].numel()

    def through_norm(self, pooled: Tensor, total: Tensor, aligned: Tensor, by: Tensor) -> Tensor:
        """`by * P(g)` for `g = spread(pooled)`, given `total = sum g` and `aligned = sum g u`."""
        share = by / -self.count
        slope = self.winners.spread(pooled * by)
        return slope.addcmul_(self.unit, aligned * share).add_(total * share)


def _total(maps: Tensor) -> Tensor:
    return maps.sum((1, 2, 3), keepdim=True)


class _NormaliseAndPool(torch.autograd.Function):
    """Batch norm, max-pool and ReLU as `relu(|scale| pool(u) + shift)`.

    With the scale's sign inside u, the pool commutes with all that follows it, which then works
    on a quarter of the values. The Jacobian of u in y is `r P`, with the symmetric
    `P(v) = v - mean v - u mean(u v)`.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        count, signed = maps.shape[1:4].numel(), scale[:, None, None, None]
        mean = _total(maps).div_(count)
        centred = maps - mean
        variance = _total(centred * centred).div_(count)
        factor = (variance + EPSILON).rsqrt_().copysign_(signed)
        unit, size = centred.mul_(factor), signed.abs()
        pooled, winners = _max_pool(unit)
        outputs = torch.addcmul(shift[:, None, None, None], pooled, size).relu_()
        ctx.normalised = _Normalised(unit, pooled, winners, factor.sign(), size, factor)
        ctx.save_for_backward(maps, scale, outputs)
        statistics = mean.flatten(1), variance.flatten(1)
        ctx.mark_non_differentiable(*statistics)
        return outputs, *statistics

    @staticmethod
    def backward(ctx: Any, slope: Tensor, *_: Tensor) -> Any:
        maps, scale, outputs = ctx.saved_tensors
        slope = torch.ops.aten.threshold_backward.default(slope, outputs.detach(), 0)
        return _NormaliseAndPoolSlopes.apply(slope, maps, scale, ctx.normalised)


class _NormaliseAndPoolSlopes(torch.autograd.Function):
    """With g the slope spread over the winners: `|scale| r P(g)`, `sign sum(g u)` and `sum g`."""

    @staticmethod
    def forward(
        ctx: Any, slope: Tensor, maps: Tensor, scale: Tensor, at: _Normalised
    ) -> tuple[Tensor, ...]:
        total, aligned = _total(slope), _total(slope * at.pooled)
        ctx.normalised = at
        ctx.save_for_backward(slope, total, aligned)
        of_maps = at.through_norm(slope, total, aligned, at.size * at.factor)
        return of_maps, (aligned * at.sign).flatten(1), total.flatten(1).clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, v: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of `S = |scale| <t, g> + a <u, g> + b sum g`, where `t = r P(v)`.

        In y, S depends on r, whose gradient is `-r^2 u / count`, and on u, with the gradient
        `-k mean(g u) v + (a - k mean(u v)) g` for `k = |scale| r`, which `r P` carries back.
        """
        at: _Normalised = ctx.normalised
        slope, total, aligned = ctx.saved_tensors
        a, b = a[:, None, None, None] * at.sign, b[:, None, None, None]
        gain, along = at.size * at.factor, _total(v * at.unit) / at.count
        tangent = (v - _total(v) / at.count).addcmul_(at.unit, along, value=-1).mul_(at.factor)
        picked = at.winners.pick(tangent)
        of_size = _total(picked * slope)
        of_slope = torch.addcmul(b, picked, at.size).addcmul_(at.pooled, a)
        of_maps = at.through_norm(slope, total, aligned, (a - gain * along) * at.factor)
        of_maps.addcmul_(tangent, gain * aligned, value=-1 / at.count)
        of_maps.addcmul_(at.unit, gain * of_size, value=-1 / at.count)
        return of_slope, of_maps, (of_size * at.sign).flatten(1), None

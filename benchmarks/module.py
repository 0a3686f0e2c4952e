"""A user's `nn.Module`, with layers that the engine has no faster form of among the others."""

from torch import nn


def build(channels: int, size: int) -> nn.Sequential:
    def block(inputs: int, filters: int, side: int, stride: int, *pool: nn.Module) -> nn.Module:
        convolve = nn.Conv2d(inputs, filters, side, stride, side // 2, bias=False)
        return nn.Sequential(convolve, nn.BatchNorm2d(filters), *pool, nn.GELU())

    return nn.Sequential(
        block(channels, 32, 5, 2),
        block(32, 64, 3, 1, nn.MaxPool2d(2)),
        block(64, 64, 3, 1, nn.MaxPool2d(2)),
        block(64, 128, 3, 2, nn.AdaptiveAvgPool2d(1)),
    )

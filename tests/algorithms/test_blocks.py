import pytest
import torch
from torch.nn import functional

from metatrail.algorithms.engine import blocks, convolution
from metatrail.algorithms.engine.blocks import Statistics, conv_block, first_maps
from metatrail.algorithms.engine.process import choose_matrix_products

pytestmark = pytest.mark.usefixtures("float64")


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def plain_convolution(maps, weight):
    outputs = [
        functional.conv2d(own.permute(2, 3, 0, 1), kernels, padding=1).permute(2, 3, 0, 1)
        for own, kernels in zip(maps, weight, strict=True)
    ]
    return torch.stack(outputs)


@pytest.mark.parametrize("tile", convolution.TILES)
@pytest.mark.parametrize("sides", [(1, 1), (2, 3), (7, 7), (5, 14)])
def test_every_tile_size_convolves(tile, sides, monkeypatch):
    monkeypatch.setattr(convolution, "TILES", (tile,))
    maps, weight = normal(0, 2, *sides, 3, 4), normal(1, 2, 5, 4, 3, 3)
    convolve = convolution.winograd.__wrapped__(maps.shape, 5, maps.dtype, maps.device)
    torch.testing.assert_close(convolve(maps, weight), plain_convolution(maps, weight))


@pytest.mark.parametrize("sides", [(1, 1), (7, 7), (5, 14)])
def test_a_gpus_dense_transforms_convolve_and_have_their_transposes(sides, monkeypatch):
    monkeypatch.setattr(convolution, "prefers_dense", lambda device: True)
    monkeypatch.setattr(convolution, "_transforms", convolution._transforms.__wrapped__)
    inputs = [normal(0, 2, *sides, 3, 4), normal(1, 2, 5, 4, 3, 3)]
    maps, _ = inputs = [each.requires_grad_() for each in inputs]
    convolve = convolution.winograd.__wrapped__(maps.shape, 5, maps.dtype, maps.device)
    found, expected = (
        torch.autograd.grad(each(*inputs).square().sum(), inputs)
        for each in (convolve, plain_convolution)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("side", [3, 7, 14, 42])
def test_float32_convolution_is_accurate(side):
    maps, weight = normal(0, 1, side, side, 4, 32).relu(), normal(1, 1, 32, 32, 3, 3)
    found = convolution.convolution_for(maps.float(), weight)(maps.float(), weight.float())
    exact = plain_convolution(maps, weight)
    assert (found - exact).norm() / exact.norm() < 4e-6


@pytest.mark.parametrize("route", ["winograd", "patches"])
@pytest.mark.parametrize("given", [False, True])
def test_derivatives_match_finite_differences(route, given):
    images = normal(0, 2, 2, 5, 4, 2).requires_grad_(route != "patches")
    weights = normal(1, 2, 3, 2, 3, 3), normal(2, 2, 3), normal(3, 2, 3)
    assert (weights[1] < 0).any() and (weights[1] > 0).any()
    statistics = Statistics(normal(4, 2, 3), normal(5, 2, 3).exp()) if given else None
    assert isinstance(first_maps(images, True), blocks.Patches) == (route == "patches")

    def block(images, *weights):
        return conv_block(first_maps(images, not given), *weights, statistics)[0]

    inputs = (images, *(value.requires_grad_() for value in weights))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(block, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(block, inputs, fast_mode=True)


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_statistics_are_those_of_the_convolution(channels):
    images, weight = normal(0, 2, 3, 7, 6, channels) + 2, normal(1, 2, 4, channels, 3, 3)
    with torch.no_grad():
        maps = first_maps(images, True)
        _, found = conv_block(maps, weight, normal(2, 2, 4), normal(3, 2, 4), None)
    convolved = plain_convolution(images.permute(0, 2, 3, 1, 4), weight)
    variance, mean = torch.var_mean(convolved, (1, 2, 3), correction=0)
    torch.testing.assert_close(found, Statistics(mean, variance))


def test_a_trials_matrix_products_keep_the_precision_of_float32():
    first, second = normal(0, 36, 200, 64).float(), normal(1, 36, 64, 64).float()
    choose_matrix_products(large=True)
    try:
        found = first.bmm(second)
    finally:
        choose_matrix_products(large=False)
    exact = first.double().bmm(second.double())
    assert (found - exact).norm() < 1e-6 * exact.norm()

import pytest
import torch
from torch.nn import functional

from metatrail.algorithms.engine import blocks, convolution
from metatrail.algorithms.engine.blocks import Statistics, conv_block, first_maps
from metatrail.algorithms.engine.compiled import calls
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


@pytest.fixture(params=["compiled", "as on a GPU"])
def either_kernels(request, monkeypatch):
    monkeypatch.setattr(calls, "HAS_COMPILER", request.param == "compiled")


def with_gradients(function, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    outputs = function(*inputs)
    return outputs, torch.autograd.grad(outputs.sin().sum(), inputs)


@pytest.mark.usefixtures("either_kernels")
@pytest.mark.parametrize("tile", convolution.TILES)
@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 3, 3), (7, 7, 3), (5, 14, 3), (6, 9, 131)])
def test_every_tile_size_convolves(tile, shape, monkeypatch):
    monkeypatch.setattr(convolution, "TILES", (tile,))
    monkeypatch.setattr(convolution, "winograd", convolution.winograd.__wrapped__)
    inputs = normal(0, 2, *shape, 4), normal(1, 2, 5, 4, 3, 3)
    found = with_gradients(convolution.convolution_for(*inputs), *inputs)
    torch.testing.assert_close(found, with_gradients(plain_convolution, *inputs))


@pytest.mark.parametrize("side", [3, 7, 14, 42])
def test_float32_convolution_is_accurate(side):
    maps, weight = normal(0, 1, side, side, 4, 32).relu(), normal(1, 1, 32, 32, 3, 3)
    found = convolution.convolution_for(maps.float(), weight)(maps.float(), weight.float())
    exact = plain_convolution(maps, weight)
    assert (found - exact).norm() / exact.norm() < 4e-6


@pytest.mark.usefixtures("either_kernels")
@pytest.mark.parametrize("route", ["winograd", "patches"])
@pytest.mark.parametrize("given", [False, True])
def test_derivatives_match_finite_differences(route, given):
    images = normal(0, 2, 2, 5, 4, 2).requires_grad_(route != "patches")
    weights = normal(1, 2, 3, 2, 3, 3), normal(2, 2, 3), normal(3, 2, 3)
    assert (weights[1] < 0).any() and (weights[1] > 0).any()
    statistics = Statistics(normal(4, 2, 3), normal(5, 2, 3).exp()) if given else None
    assert isinstance(first_maps(images), blocks.Patches) == (route == "patches")

    def block(images, *weights):
        return conv_block(first_maps(images), *weights, statistics)[0]

    inputs = (images, *(value.requires_grad_() for value in weights))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(block, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(block, inputs, fast_mode=True)


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_statistics_are_those_of_the_convolution(channels):
    images, weight = normal(0, 2, 3, 7, 6, channels) + 2, normal(1, 2, 4, channels, 3, 3)
    with torch.no_grad():
        maps = first_maps(images)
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

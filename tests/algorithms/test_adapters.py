"""The blocks that stand on pretrained weights: adapters on features, and copies of blocks."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from metatrail.algorithms.core import Key
from metatrail.algorithms.networks import Network
from metatrail.algorithms.weights import per_task, separate

pytestmark = pytest.mark.usefixtures("float64")
KEY = Key((0,))


def test_a_new_adapter_keeps_the_backbones_features():
    network, features = Network((12,), width=4, depth=2), torch.randn(2, 5, 12)
    features = functional.rms_norm(features, [12])
    found = network.features(per_task(network.new_body(KEY), 2), features)
    torch.testing.assert_close(found, features, atol=1e-4, rtol=1e-4)


def test_mixed_adapters_match_their_formula():
    network, x = Network((12,), width=4, depth=1, blocks=(3,)), torch.randn(5, 12)
    body = {name: torch.randn_like(value) for name, value in network.new_body(KEY).items()}
    mix, expected = torch.randn(3), 0
    for share, block in zip(mix.softmax(0), separate(body, 3), strict=True):
        residual = (x @ block["0.weight"].T).relu() @ block["0.out"]
        mixed = x * block["0.scale"] + block["0.shift"] + residual
        expected += share * functional.rms_norm(mixed, [12], eps=1e-5)
    found = network.features(per_task(body | {"0.mix": mix}, 1), x[None])
    torch.testing.assert_close(found[0], expected)


def test_parallel_copies_of_a_pretrained_block_differ_a_little():
    plain = Network((8, 8, 3), width=4, depth=1)
    pretrained = plain.new_body(KEY)
    large = replace(plain, blocks=(3,), pretrained=pretrained).new_body(KEY / "other")
    first, second, third = large["0.weight"].chunk(3)
    assert torch.equal(first, pretrained["0.weight"])
    for one, other in [(first, second), (second, third)]:
        assert 0 < (one - other).norm() < first.norm() / 2


def test_a_diagonal_omega_equals_its_matrix():
    network, x = Network((12,), width=4, depth=1), torch.randn(1, 5, 12)
    omega = {name: torch.randn_like(value) for name, value in network.new_omega().items()}
    diagonal = network.new_body(KEY) | omega
    matrix = diagonal | {"omega.weight": omega["omega.weight"].diag()}
    torch.testing.assert_close(*(network.features(per_task(w, 1), x) for w in (diagonal, matrix)))

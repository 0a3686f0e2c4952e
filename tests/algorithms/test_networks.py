from dataclasses import replace

import pytest
import torch
from reference import plain_loss, plain_outputs, random_batch, random_weights

from metatrail.algorithms.engine import chunks
from metatrail.algorithms.networks import Network
from metatrail.algorithms.weights import per_task, separate, side_by_side, stack

NETWORKS = {
    "grey": Network((12, 12, 1), 4, 3),
    "odd sides": Network((11, 15, 3), 3, 2, smoothing=0.1),
    "many channels": Network((6, 6, 7), 4, 2),
    "parallel blocks": Network((9, 9, 3), 3, 3, blocks=(2, 1, 3)),
    "unpooled": Network((6, 7, 3), 3, 3, unpooled=2),
    "never pooled": Network((3, 3, 1), 3, 2, unpooled=5),
    "vectors": Network((5,), 6, 2, regression=True, blocks=(2, 1)),
    "head alone": Network((5,), depth=0),
}
each_network = pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)

pytestmark = pytest.mark.usefixtures("float64")


def own_weights(network, tasks):
    omega = torch.arange(network.channels**2).view(network.channels, -1).sin()
    extra = {"omega.weight": omega, "omega.bias": omega[0]}
    return [random_weights(network, task, 3) | extra for task in range(tasks)]


@each_network
@pytest.mark.parametrize("gradients", [False, True])
def test_batched_tasks_match_a_loop_over_plain_layers(network, gradients):
    own, batch = own_weights(network, 3), random_batch(network, 0, 3, 4, 3)
    expected = [plain_loss(network, *task) for task in zip(own, *batch, strict=True)]
    with torch.set_grad_enabled(gradients):
        torch.testing.assert_close(network.loss(stack(own), batch), torch.stack(expected))
        torch.testing.assert_close(network.loss_on(batch)(stack(own)), torch.stack(expected))


@each_network
@pytest.mark.parametrize("positions", [1, 300, 10**6])
def test_predictions_use_the_training_statistics_in_any_pieces(network, positions, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_POSITIONS", positions)
    own = own_weights(network, 3)
    known, tests = (random_batch(network, n, 3, n, 3).inputs for n in (4, 5))
    expected = [plain_outputs(network, *task) for task in zip(own, tests, known, strict=True)]
    torch.testing.assert_close(network.predictor(stack(own), known)(tests), torch.stack(expected))


def test_only_transductive_predictions_depend_on_other_test_images():
    network = NETWORKS["grey"]
    weights = per_task(random_weights(network, 0, 3), 1)
    known, query = (random_batch(network, n, 1, n, 3).inputs for n in (5, 1))
    crowd = torch.cat([query, torch.ones(1, 14, *network.input_shape)], 1)
    predict = network.predictor(weights, known)
    torch.testing.assert_close(predict(crowd)[:, :1], predict(query))
    predict = replace(network, transductive=True).predictor(weights, known)
    assert not torch.allclose(predict(crowd)[:, :1], predict(query))


def test_blank_images_give_finite_outputs_in_float32():
    network = NETWORKS["odd sides"]
    weights = {n: x.float() for n, x in per_task(random_weights(network, 0, 3), 2).items()}
    blank = torch.stack([torch.zeros(4, 11, 15, 3), torch.ones(4, 11, 15, 3)]).float()
    assert network(weights, blank).isfinite().all()


def test_separate_undoes_side_by_side():
    own = own_weights(NETWORKS["grey"], 3)
    torch.testing.assert_close(separate(side_by_side(own), 3), own)

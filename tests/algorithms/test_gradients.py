import gc

import pytest
import torch
from reference import plain_meta_gradient, random_batch, random_weights

from metatrail.algorithms.core import Batch, Episodes
from metatrail.algorithms.engine import chunks
from metatrail.algorithms.engine.compiled import calls
from metatrail.algorithms.gradients import (
    Losses,
    descend,
    gradient,
    inner_loop,
    meter,
    trainable,
)
from metatrail.algorithms.networks import Network
from metatrail.algorithms.optimisers import updated
from metatrail.algorithms.weights import per_task, select, without

SMALL = Network((8, 8, 1), 3, 2)
NETWORKS = {
    "grey": Network((16, 16, 1), 4, 4),
    "odd sides": Network((11, 15, 3), 3, 3, smoothing=0.1),
    "many channels": Network((6, 6, 7), 4, 2),
    "mixed": Network((9, 9, 3), 3, 3, blocks=(2, 1, 3)),
    "unpooled": Network((6, 7, 3), 3, 3, unpooled=2),
    "vectors": Network((5,), 6, 2, regression=True),
}

pytestmark = pytest.mark.usefixtures("float64")


def random_episodes(network, tasks, flat=False):
    return Episodes(*(random_batch(network, n, tasks, n, 3, flat) for n in (3, 4)))


def maml(network, steps=2, second_order=True, fixed=()):
    def objective(weights, episodes):
        held, free = select(weights, *fixed), without(weights, *fixed)
        adapted = inner_loop(
            network, free, episodes.support, 0.1, steps, second_order=second_order, fixed=held
        )
        return Losses(network.loss(adapted, episodes.query), kept=select(adapted, "head."))

    return objective


def assert_matches_plain_layers(network, second_order, flat):
    weights, episodes = random_weights(network, 0, 3), random_episodes(network, 3, flat)
    mix = {f"{n}.mix": torch.arange(count).cos() for n, count in enumerate(network.blocks)}
    mix = {name: logits for name, logits in mix.items() if len(logits) > 1}
    found = gradient(maml(network, 2, second_order, mix), weights | mix, episodes)[:2]
    expected = plain_meta_gradient(network, weights | mix, episodes, 0.1, 2, second_order, mix)
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-10)
    assert all(slope.any() for slope in found[1].values())


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("ties", [False, True])
def test_meta_gradient_matches_plain_layers(network, second_order, ties):
    assert_matches_plain_layers(network, second_order, ties and network.convolutional)


@pytest.mark.parametrize("second_order", [False, True])
def test_a_gpus_kernels_match_plain_layers(second_order, monkeypatch):
    monkeypatch.setattr(calls, "HAS_COMPILER", False)
    assert_matches_plain_layers(NETWORKS["mixed"], second_order, True)


def test_meta_gradient_matches_finite_differences_in_weights_and_learned_rates():
    theta, episodes = random_weights(SMALL, 0, 3), random_episodes(SMALL, 2)
    weights = theta | {f"rate.{name}": 0.1 * value.cos() for name, value in theta.items()}

    def objective(weights, episodes):
        rates = {name: weights[f"rate.{name}"] for name in theta}
        free = without(weights, "rate.")
        adapted = inner_loop(SMALL, free, episodes.support, rates, 2, second_order=True)
        return SMALL.loss(adapted, episodes.query)

    slopes = gradient(objective, weights, episodes)[1]
    for name, value in weights.items():
        nudge = 1e-7 * (value * 100).sin()
        up, down = (
            objective(per_task(weights | {name: value + x}, 2), episodes).mean().detach()
            for x in (nudge, -nudge)
        )
        assert float(up - down) / 2 == pytest.approx(float((slopes[name] * nudge).sum()), 1e-4)


@pytest.mark.parametrize(("second_order", "expected"), [(True, -0.5), (False, -1.0)])
def test_one_step_on_a_parabola(second_order, expected):
    """The loss is (w - 1)^2, from w = 0, with a step of 0.25."""
    line = Network((1,), depth=0, regression=True)
    ones = Batch(torch.ones(2, 1, 1), torch.ones(2, 1, 1))

    def objective(weights, batch):
        free, rate = select(weights, "head."), weights["rate"]
        fixed = {"head.bias": torch.zeros(2, 1)}
        adapted = inner_loop(line, free, batch, rate, 1, second_order=second_order, fixed=fixed)
        return line.loss(adapted, batch)

    weights = {"head.weight": torch.zeros(1, 1), "rate": torch.full((1, 1), 0.25)}
    loss, slopes, _ = gradient(objective, weights, ones)
    assert (loss, slopes["head.weight"], slopes["rate"]) == (0.25, expected, -2)


def test_own_losses_alone_train_their_weights_and_unused_weights_get_zero():
    def objective(weights, scale):
        both = weights["a"] * weights["b"] * scale
        return Losses(both, own={"b": 10 * both})

    weights = {"a": torch.tensor(2.0), "b": torch.tensor(3.0), "unused": torch.ones(2)}
    slopes = gradient(objective, weights, torch.tensor([1.0, 3.0]))[1]
    assert {n: x.tolist() for n, x in slopes.items()} == {"a": 6, "b": 40, "unused": [0, 0]}


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("positions", [1, 2 * 7 * 64])
def test_pieces_give_the_same_gradient_and_work(second_order, positions, monkeypatch):
    def run():
        before, objective = meter.gradients, maml(SMALL, 2, second_order)
        found = gradient(objective, random_weights(SMALL, 0, 3), random_episodes(SMALL, 5))
        return found, meter.gradients - before

    whole = run()
    monkeypatch.setattr(chunks, "CPU_POSITIONS", positions)
    torch.testing.assert_close(run(), whole)
    assert whole[1] == 5 * 3


def test_the_inner_loop_adapts_many_tasks_in_pieces(monkeypatch):
    weights, support = per_task(random_weights(SMALL, 0, 3), 5), random_batch(SMALL, 0, 5, 3, 3)
    rates = {name: torch.arange(x.numel()).view(x.shape).sin() / 9 for name, x in weights.items()}
    whole = inner_loop(SMALL, weights, support, rates, 2)
    monkeypatch.setattr(chunks, "CPU_POSITIONS", 2 * 3 * 64)
    torch.testing.assert_close(inner_loop(SMALL, weights, support, rates, 2), whole)


def test_adam_matches_pytorch_and_leaves_its_state_alone():
    start = random_weights(SMALL, 0, 3)
    rates = {name: 0.01 * (n + 1) for n, name in enumerate(start)}
    plain = {name: value.clone() for name, value in start.items()}
    theirs = torch.optim.Adam([{"params": [plain[n]], "lr": rates[n]} for n in plain])
    first = state = trainable(start)
    for step in range(1, 4):
        slopes = {name: (value * step).cos() for name, value in start.items()}
        state = updated(state, slopes, rates, "adam")
        for name, value in plain.items():
            value.grad = slopes[name]
        theirs.step()
    torch.testing.assert_close(state["weights"], plain)
    torch.testing.assert_close(first, trainable(random_weights(SMALL, 0, 3)), rtol=0, atol=0)


def test_memory_does_not_grow_with_steps():
    state, episodes = trainable(random_weights(SMALL, 0, 3)), random_episodes(SMALL, 2)
    live = {}
    gc.collect()
    gc.disable()  # a cycle through a graph would keep its maps until some later collection
    try:
        for step in range(1, 201):
            state = descend(maml(SMALL, 1), state, 0.01, episodes).trainable
            if step in (20, 200):
                live[step] = sum(type(found) is torch.Tensor for found in gc.get_objects())
    finally:
        gc.enable()
    assert live[200] == live[20]

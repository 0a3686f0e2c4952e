"""ResNet-12 and users' modules, against the same networks in plain `torch.nn`."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from reference import random_batch
from torch import nn
from torch.func import functional_call
from torch.nn import functional

from metatrail.algorithms.bodies.module_checks import verify
from metatrail.algorithms.core import Batch, Episodes, Key, seeded
from metatrail.algorithms.engine import chunks
from metatrail.algorithms.engine.replay.recorded_steps import Replayer
from metatrail.algorithms.engine.replay.recorders import record_on_cpu
from metatrail.algorithms.gradients import counted_step, gradient, inner_loop, trainable
from metatrail.algorithms.networks import Network
from metatrail.algorithms.weights import per_task, select, separate, side_by_side, without

pytestmark = pytest.mark.usefixtures("float64")
KEY, SHAPE, WAYS = Key((0,)), (9, 9, 3), 3


def unit(inputs, filters, side=3):
    convolve = nn.Conv2d(inputs, filters, side, padding=side // 2, bias=False)
    return nn.Sequential(convolve, nn.BatchNorm2d(filters))


class Stage(nn.Module):
    def __init__(self, inputs, filters):
        super().__init__()
        self.conv1, self.conv2 = unit(inputs, filters), unit(filters, filters)
        self.conv3, self.shortcut = unit(filters, filters), unit(inputs, filters, 1)

    def forward(self, x):
        out = functional.leaky_relu(self.conv1(x), 0.1)
        out = self.conv3(functional.leaky_relu(self.conv2(out), 0.1, inplace=True))
        out += self.shortcut(x)
        return functional.max_pool2d(functional.leaky_relu(out, 0.1), 2)


def resnet(channels, size):
    stages = Stage(channels, 2), Stage(2, 5), Stage(5, 10)
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Unusual(nn.Module):
    def __init__(self, channels, size):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(channels, 6, 5, stride=2, padding=2),
            nn.BatchNorm2d(6, eps=1e-3, affine=False),
            nn.Conv2d(6, 6, 3, padding=1, bias=False),
            nn.ReLU(inplace=True),
            nn.Conv2d(6, 6, 3, padding=2, dilation=2, groups=3),
            nn.GroupNorm(2, 6),
            nn.MaxPool2d(2),
            nn.SiLU(inplace=True),
        )
        self.top = nn.Sequential(nn.Linear(24, 5), nn.BatchNorm1d(5), nn.LayerNorm(5))
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.gain * self.top(self.stem(x).view(len(x), -1))


def partly_frozen(channels, size):
    torch.manual_seed(1)  # stands for loading weights
    first, second = unit(channels, 6).requires_grad_(False), unit(6, 4)
    second[1].running_mean += 0.3
    return nn.Sequential(first, nn.Tanh(), second, nn.AvgPool2d(4)).eval()


CASES = {  # ours, and the same in plain layers
    "resnet12": (Network(SHAPE, 2, 3, body="resnet12"), resnet),
    "residual module": (resnet, resnet),
    "unusual module": (Unusual, Unusual),
    "partly frozen module": (partly_frozen, partly_frozen),
}


@pytest.fixture(params=CASES)
def case(request):
    """A network, weights for it, and `plain(weights, images)` for one task's logits."""
    ours, build = CASES[request.param]
    network = ours if isinstance(ours, Network) else Network(SHAPE, body=ours)
    module, noise = build(3, 9), torch.Generator().manual_seed(0)
    weights = network.new_body(KEY) | network.new_head(KEY, WAYS, "random")
    weights = {n: x + torch.randn(x.shape, generator=noise) / 5 for n, x in weights.items()}
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}

    def plain(weights, images, module=module):
        body = without(weights, "head.").values()  # in the order of their definition
        own = {name: x.view_as(trained[name]) for name, x in zip(trained, body, strict=True)}
        maps = functional_call(module, own, images.permute(0, 3, 1, 2).contiguous())
        features = maps.movedim(1, -1).flatten(1)
        return functional.linear(features, weights["head.weight"], weights["head.bias"])

    return network, weights, plain, module


def assert_meta_gradient_is_plain(network, weights, plain, second_order):
    support, query = (random_batch(network, n, 2, n, WAYS) for n in (4, 5))

    def ours(weights, episodes):
        adapted = inner_loop(network, weights, episodes.support, 0.1, 2, second_order=second_order)
        return network.loss(adapted, episodes.query)

    start, total = {name: x.clone().requires_grad_() for name, x in weights.items()}, 0
    for task in range(2):
        at = start
        for _ in range(2):
            loss = functional.cross_entropy(plain(at, support.inputs[task]), support.targets[task])
            grads = torch.autograd.grad(loss, list(at.values()), create_graph=second_order)
            at = {name: at[name] - 0.1 * grad for name, grad in zip(at, grads, strict=True)}
        total += functional.cross_entropy(plain(at, query.inputs[task]), query.targets[task]) / 2
    expected = dict(zip(start, torch.autograd.grad(total, list(start.values())), strict=True))
    found = gradient(ours, weights, Episodes(support, query))[:2]
    torch.testing.assert_close(found, (total, expected), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("second_order", [False, True])
def test_meta_gradient_matches_plain_pytorch(case, second_order):
    assert_meta_gradient_is_plain(*case[:3], second_order)


@pytest.mark.parametrize("positions", [1, 10**6])
def test_predictions_use_the_training_images_statistics(case, positions, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_POSITIONS", positions)
    network, weights, plain, module = case
    known, tests = (random_batch(network, n, 2, n, WAYS).inputs for n in (4, 5))
    found = network.predictor(per_task(weights, 2), known)(tests)

    def remember(norm, inputs):
        axes = [0, *range(2, inputs[0].dim())]
        if norm.training:
            remembered[norm] = torch.var_mean(inputs[0].detach(), axes, correction=0)

    for task in range(2):
        own, remembered = copy.deepcopy(module), {}
        for each in own.modules():
            if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d):
                each.register_forward_pre_hook(remember)
        plain(weights, known[task], own)
        for norm, (variance, mean) in remembered.items():
            norm.running_mean, norm.running_var = mean, variance
        torch.testing.assert_close(found[task], plain(weights, tests[task], own.eval()))


def test_a_mix_that_favours_one_block_in_each_layer_is_that_pathway(case):
    network, weights, *_ = case
    wide = select(weights, "head.")
    for layer in range(network.depth):
        chosen = select(weights, f"{layer}.")
        both = side_by_side([network.nudged(chosen, KEY), chosen])
        assert separate(both, 2)[1].keys() == chosen.keys()
        wide |= both | {f"{layer}.mix": torch.tensor([-50.0, 50.0])}
    known, tests = (random_batch(network, n, 2, n, WAYS).inputs for n in (4, 5))
    for run in (lambda w: network(w, known), lambda w: network.predictor(w, known)(tests)):
        torch.testing.assert_close(run(per_task(wide, 2)), run(per_task(weights, 2)))


def test_resnet12_has_the_standard_size():
    network = Network((32, 32, 3), 64, body="resnet12")
    assert network.feature_size == 640
    assert sum(x.numel() for x in network.new_body(KEY).values()) == 12_424_320


def test_the_children_with_weights_to_train_are_the_layers():
    assert [Network(SHAPE, body=x).depth for x in (resnet, Unusual, partly_frozen)] == [3, 1, 1]
    assert [Network(SHAPE, body=x).is_pretrained for x in (resnet, partly_frozen)] == [False, True]


def test_a_modules_new_weights_follow_the_key_alone():
    network, state = Network(SHAPE, body=resnet), torch.get_rng_state()
    first, again, other = (network.new_body(KEY / n) for n in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["1.0.conv1.0.weight"], other["1.0.conv1.0.weight"])
    assert torch.equal(state, torch.get_rng_state())


def with_dropout(channels, size):
    return nn.Sequential(unit(channels, 6), nn.Dropout(0.5), unit(6, 4), nn.Dropout2d(0.2))


@pytest.mark.filterwarnings("error")
def test_dropout_follows_the_key_also_in_a_recorded_step_and_spares_predictions():
    network = Network(SHAPE, body=with_dropout)
    state = trainable(network.new_body(KEY) | network.new_head(KEY, WAYS, "random"))
    batch = Batch(*random_batch(network, 0, 2, 4, WAYS))
    step, losses = Replayer(counted_step, record_on_cpu, patience=2), []
    for n in (0, 1, 0, 1, 0):
        with seeded(KEY / n):
            losses.append(float(step(network.loss, 0.1, "adam", state, batch)[0].loss))
    assert all(kind.replay for kind in step.kinds.values())
    assert losses[0] == losses[2] == losses[4] != losses[1] == losses[3]
    predict = network.predictor(per_task(state["weights"], 2), batch.inputs)
    assert torch.equal(predict(batch.inputs), predict(batch.inputs))


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sharing():
    shared = nn.Conv2d(3, 3, 1)
    return nn.Sequential(shared, nn.Sequential(shared))


def after_a_unit(function):
    return nn.Sequential(unit(3, 4), Doing(function))


FAULTS = {
    "other images of its batch": lambda: after_a_unit(lambda x: x - x.mean(0)),
    "or on chance": lambda: after_a_unit(functional.dropout),
    "not from NumPy or random": lambda: after_a_unit(lambda x: x + 9 * random.random()),
    "changes its own buffers": lambda: nn.utils.spectral_norm(nn.Conv2d(3, 4, 3)),
    "returns a tuple": lambda: after_a_unit(lambda x: (x,)),
    r"they are \[2, 4, 81\]": lambda: after_a_unit(lambda x: x.flatten(2)),
    "no weights to train": lambda: unit(3, 4).requires_grad_(False),
    "share a weight": sharing,
    "returns a list": lambda: [unit(3, 4)],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_module_that_would_give_wrong_results_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        verify(Network(SHAPE, body=lambda channels, size: FAULTS[message]()).layers)


@pytest.mark.parametrize("build", [resnet, Unusual, partly_frozen, with_dropout])
def test_a_sound_module_passes(build):
    network = Network(SHAPE, body=build)
    verify(network.layers)
    assert replace(network, input_shape=(network.feature_size,), depth=0).depth == 0

"""Each learner's objective against finite differences and against plain, unbatched PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from configured import configured
from torch.nn import functional

from metatrail.algorithms.core import Batch, Episodes, Key, Task
from metatrail.algorithms.episodic.hml import HML
from metatrail.algorithms.episodic.maml import MAML
from metatrail.algorithms.episodic.maml_omega import MAMLOmega
from metatrail.algorithms.episodic.meta_sgd import MetaSGD
from metatrail.algorithms.episodic.proto_maml import ProtoMAML
from metatrail.algorithms.episodic.protonet import ProtoNet
from metatrail.algorithms.gradients import Losses, gradient
from metatrail.algorithms.networks import Network
from metatrail.algorithms.online.dpm import DPM
from metatrail.algorithms.online.ftml import FTML
from metatrail.algorithms.online.hsml import HSML, local_response_norm
from metatrail.algorithms.online.osml import OSML
from metatrail.algorithms.online.setup import Setup
from metatrail.algorithms.weights import per_task, select, side_by_side, stack, without

pytestmark = pytest.mark.usefixtures("float64")
KEY, WAYS, ALPHA = Key(("test",)), 4, 0.05
NETWORK = Network((6, 6, 2), width=3, depth=2)
SETUP = Setup(NETWORK, WAYS, True, batch_size=8, finetune_steps=2, finetune_batch_size=8)


def episodes(tasks=2, each=2):
    generator = torch.Generator().manual_seed(0)
    targets = torch.eye(WAYS).repeat_interleave(each, 0).expand(tasks, -1, -1)
    inputs = torch.rand(2, tasks, WAYS * each, *NETWORK.input_shape, generator=generator)
    return Episodes(Batch(inputs[0], targets), Batch(inputs[1], targets))


def shaken(weights):
    """Away from zeros and the identity, where a missing term could hide."""
    generator = torch.Generator().manual_seed(1)
    return {k: v + 0.05 * torch.randn(v.shape, generator=generator) for k, v in weights.items()}


def plain_features(weights, images):
    maps = images.permute(0, 3, 1, 2)
    for layer in range(NETWORK.depth):
        maps = functional.conv2d(maps, weights[f"{layer}.weight"], padding=1)
        scale, shift = weights[f"{layer}.scale"], weights[f"{layer}.shift"]
        maps = functional.batch_norm(maps, None, None, scale, shift, training=True)
        maps = functional.max_pool2d(maps.relu(), 2)
        if f"{layer}.mix" in weights:
            parts = zip(weights[f"{layer}.mix"].softmax(0), maps.split(3, 1), strict=True)
            maps = sum(share * part for share, part in parts)
    if "omega.weight" in weights:
        kernel = weights["omega.weight"][..., None, None]
        maps = functional.conv2d(maps, kernel, weights["omega.bias"])
    return maps.flatten(1)


def plain_loss(weights, batch, task, ways=WAYS):
    labels = batch.targets[task].argmax(-1)
    features = plain_features(weights, batch.inputs[task][labels < ways])
    logits = functional.linear(features, weights["head.weight"], weights["head.bias"])
    return functional.cross_entropy(logits, labels[labels < ways])


def plain_step(weights, batch, task, rate, ways=WAYS, fixed=None, second_order=True):
    fixed = fixed or {}
    loss = plain_loss(weights | fixed, batch, task, ways)
    slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=second_order)
    return {k: v - rate * g for (k, v), g in zip(weights.items(), slopes, strict=True)} | fixed


def leaves(weights):
    return {name: value.clone().requires_grad_() for name, value in weights.items()}


def plain_gradient(loss, weights):
    found = torch.autograd.grad(loss, list(weights.values()), retain_graph=True)
    return dict(zip(weights, found, strict=True))


def assert_matches_differences(objective, weights, inputs, names, pick=lambda losses: losses.main):
    slopes = gradient(objective, weights, *inputs)[1]

    def value(at):
        losses = objective(per_task(leaves(at), 2), *inputs)
        return float(pick(losses if isinstance(losses, Losses) else Losses(losses)).mean().detach())

    generator = torch.Generator().manual_seed(2)
    for name in names:
        way = torch.randn(weights[name].shape, generator=generator)
        up, down = (value(weights | {name: weights[name] + h * way}) for h in (1e-7, -1e-7))
        assert slopes[name].abs().max() > 0, name
        expected = pytest.approx((up - down) / 2e-7, rel=1e-4, abs=2e-8)
        assert float((slopes[name] * way).sum()) == expected, name


@pytest.mark.parametrize(
    "learner",
    [
        configured(MAML, NETWORK, WAYS, ALPHA, 0.001, inner_steps=2),
        configured(MAMLOmega, NETWORK, WAYS, ALPHA, 0.001, inner_steps=2),
        configured(MetaSGD, NETWORK, WAYS, ALPHA, 0.001, 0.001),
        configured(ProtoMAML, NETWORK, ALPHA, 0.001, sharpness=0.5, inner_steps=2),
        configured(ProtoNet, NETWORK, 0.001, sharpness=0.5),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_few_shot_meta_gradients_match_finite_differences(learner):
    weights = shaken(learner.init(KEY)["weights"])
    objective = getattr(learner, "meta_loss", None) or learner.loss
    assert_matches_differences(objective, weights, [episodes()], weights)


def test_online_second_order_gradients_match_finite_differences():
    settings = {"meta_steps": 1, "meta_batch": 2, "inner_steps": 2, "second_order": True}
    ftml = configured(FTML, SETUP, 0.001, 0.1, 0.001, **settings)
    weights = shaken(ftml.init(KEY)["shared"]["weights"])
    assert_matches_differences(ftml.meta_loss, weights, [{}, episodes()], weights)
    dpm, gamma = configured(DPM, SETUP, 0.001, 0.1, 0.001, **settings), torch.tensor([0.3, 0.9])
    assert_matches_differences(dpm.meta_loss, weights, [{}, episodes(), gamma], weights)
    hsml = configured(HSML, SETUP, 0.001, 0.1, 0.001, 0.001, **settings, hidden=8)
    weights = shaken(hsml.init(KEY)["shared"]["weights"])
    assert_matches_differences(hsml.meta_loss, weights, [{}, episodes()], weights)


@pytest.mark.parametrize("omega", ["new_head", "always", "never"])
def test_hml_meta_gradients_match_finite_differences(omega):
    hml = configured(HML, NETWORK, WAYS, ALPHA, 0.001, 0.001, inner_steps=1, omega=omega)
    weights, inputs = shaken(hml.init(KEY)["weights"]), [episodes()]
    own = list(hml.meta_loss(per_task(leaves(weights), 2), *inputs).own)
    assert_matches_differences(hml.meta_loss, weights, inputs, without(weights, "phi", *own))
    for prefix in own:
        names = select(weights, prefix)
        assert_matches_differences(
            hml.meta_loss, weights, inputs, names, lambda x, p=prefix: x.own[p]
        )


def test_hml_matches_its_algorithm_written_task_by_task():
    hml = configured(HML, NETWORK, WAYS, ALPHA, 0.001, 0.001, inner_steps=1)
    weights, (support, query, _) = leaves(shaken(hml.init(KEY)["weights"])), episodes()
    theta, omega = select(weights, "0.", "1."), select(weights, "omega.")
    heads = {
        h: {k: weights[f"phi{h}.{k}"] for k in ("head.weight", "head.bias")} for h in (2, 3, 4)
    }
    own, across = dict.fromkeys(heads, 0), 0
    for task in range(2):
        for h in heads:
            adapted = plain_step(theta | heads[h], support, task, ALPHA * h, h)
            own[h] += plain_loss(adapted, query, task, h) / 2
            if h < WAYS:
                moved = plain_step(
                    adapted | heads[h + 1], support, task, ALPHA * (h + 1), h + 1, omega
                )
                across += plain_loss(moved, query, task, h + 1) / 2
    expected = plain_gradient(own[WAYS] + across, theta) | plain_gradient(across, omega)
    for h in heads:
        expected |= plain_gradient(own[h], select(weights, f"phi{h}."))
    torch.testing.assert_close(gradient(hml.meta_loss, weights, episodes())[1], expected)


def test_proto_maml_adapts_the_head_as_a_weight_of_its_own():
    learner = configured(ProtoMAML, NETWORK, ALPHA, 0.001, sharpness=1.0, inner_steps=1)
    body, (support, query, _) = leaves(learner.init(KEY)["weights"]), episodes()
    expected = []
    for task in range(2):
        means = plain_features(body, support.inputs[task]).view(WAYS, 2, -1).mean(1).detach()
        head = leaves({"head.weight": 2 * means, "head.bias": -means.square().sum(1)})
        expected.append(
            plain_loss(plain_step(body | head, support, task, ALPHA * WAYS), query, task)
        )
    found = learner.meta_loss(per_task(body, 2), episodes())
    torch.testing.assert_close(found, torch.stack(expected))


OSML_LEARNER = configured(
    OSML,
    SETUP,
    0.01,
    0.01,
    0.01,
    0.1,
    0.01,
    3,
    meta_steps=2,
    meta_batch=2,
    inner_steps=1,
    novel="random",
    margin=0.0,
)


def test_osml_search_gradient_is_that_of_the_relaxed_network():
    weights = SETUP.new_head(KEY)
    for layer, count in enumerate([2, 3]):
        weights |= side_by_side([NETWORK.new_block(KEY / n, layer) for n in range(count)])
        weights[f"{layer}.mix"] = torch.zeros(count)
    weights, (support, query, _) = leaves(shaken(weights)), episodes(tasks=1)
    mix = {name: value for name, value in weights.items() if name.endswith(".mix")}
    adapted = plain_step(without(weights, *mix), support, 0, 0.1, fixed=mix, second_order=False)
    expected = plain_gradient(plain_loss(adapted, query, 0), weights)
    found = gradient(OSML_LEARNER.search_loss, weights, episodes(tasks=1))[1]
    torch.testing.assert_close(found, expected)


def test_osml_block_gradient_comes_from_each_task_on_its_own_pathway():
    block, (support, query, _) = leaves(NETWORK.new_block(KEY, 0)), episodes()
    rest = [leaves(shaken(NETWORK.new_block(KEY / n, 1) | SETUP.new_head(KEY))) for n in range(2)]
    adapted = [plain_step(block | rest[n], support, n, 0.1, second_order=False) for n in range(2)]
    expected = plain_gradient(sum(plain_loss(adapted[n], query, n) for n in range(2)) / 2, block)
    found = gradient(OSML_LEARNER.block_loss, block, stack(rest), episodes())[1]
    torch.testing.assert_close(found, expected)


def stream(count):
    pool = torch.rand(16 * count, *NETWORK.input_shape, generator=torch.Generator().manual_seed(3))
    return [Task(pool, np.arange(16) + 16 * n, np.arange(16) % WAYS, WAYS) for n in range(count)]


def test_osml_changes_only_its_pathway_and_keeps_only_novel_blocks_that_won():
    tasks, state = stream(8), OSML_LEARNER.init(KEY)
    for n in range(len(tasks)):
        before, (state, _) = state, OSML_LEARNER.learn(state, tasks[: n + 1], KEY / n)
        for layer, chosen in enumerate(state["pathways"][-1]):
            old, new = before["graph"][layer], state["graph"][layer]
            assert len(new) == max(len(old), chosen + 1)
            assert [m for m in range(len(old)) if new[m] is not old[m]] == [chosen][
                : len(old) - chosen
            ]
    assert max(len(blocks) for blocks in state["graph"]) > 1


def test_osml_replays_only_tasks_that_share_the_block(monkeypatch):
    offered, replay = [], Setup.replay

    def spy(self, tasks, among, count, key):
        offered.append(list(among))
        return replay(self, tasks, among, count, key)

    monkeypatch.setattr(Setup, "replay", spy)
    learner = replace(OSML_LEARNER, setup=replace(SETUP, network=replace(NETWORK, blocks=(2, 2))))
    pathways = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]]
    learner.update_blocks(learner.init(KEY)["graph"], pathways, [{}] * 4, stream(4), KEY)
    assert offered == [[1, 3], [2, 3], [0, 1, 2, 3]] * 2


def test_dpm_responsibilities_follow_the_prior_when_components_are_equal():
    dpm = configured(DPM, SETUP, 0.001, 0.1, 0.001, 1, 2, 1, second_order=False)
    state, tasks = dpm.init(KEY), stream(1)
    state |= {"components": state["components"] * 2, "heads": [[{}], [{}]]}
    replay = SETUP.replay(tasks, [0], 2, KEY)
    gamma = dpm.responsibilities(state, torch.tensor([3.0, 1.0]), replay, tasks, KEY)
    torch.testing.assert_close(gamma, torch.tensor([[0.75, 0.25]] * 2))


def test_dpm_trains_each_component_on_its_share_of_each_task(monkeypatch):
    gamma = torch.tensor([[1.0, 0.0], [0.3, 0.7], [0.0, 1.0]])
    monkeypatch.setattr(DPM, "responsibilities", lambda *_: gamma)
    dpm, tasks = configured(DPM, SETUP, 0.001, 0.1, 0.001, 1, 3, 1, second_order=True), stream(1)
    state = dpm.init(KEY)
    theta = leaves(state["components"][0]["weights"])
    state |= {"components": state["components"] * 2, "heads": [[], []], "window": torch.ones(5, 2)}
    learned, _ = dpm.learn(state, tasks, KEY)
    support, query, _ = SETUP.replay(tasks, [0], 3, KEY / 0).episodes
    for component, shares in zip(learned["components"], gamma.T, strict=True):
        losses = [plain_loss(plain_step(theta, support, n, 0.1), query, n) for n in range(3)]
        expected = plain_gradient((torch.stack(losses) * shares).mean(), theta)
        torch.testing.assert_close({k: 10 * v for k, v in component["mean"].items()}, expected)


def test_hsml_normalises_responses_as_pytorch_does():
    maps = 100 * torch.rand(2, 32, 3, 3, generator=torch.Generator().manual_seed(0))
    expected = functional.local_response_norm(maps, 9, alpha=0.001)
    torch.testing.assert_close(local_response_norm(maps), expected)


def test_support_and_query_are_balanced_and_disjoint():
    for seed in range(50):
        random = np.random.default_rng(seed)
        labels = random.permutation(np.repeat(np.arange(WAYS), random.integers(2, 12, WAYS)))
        task = Task(torch.zeros(len(labels), 1), np.arange(len(labels)), labels, WAYS)
        size = int(random.integers(1, 30))
        support, query = task.balanced(KEY / seed, size, parts=2)
        assert len(support) == len(query) == size
        assert not set(support) & set(query)
        assert np.ptp(np.bincount(labels[support], minlength=WAYS)) <= 1

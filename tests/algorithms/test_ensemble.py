"""An ensemble against its members, trained and asked one by one."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from reference import random_batch

from metatrail.algorithms.core import Batch, Episodes, Key
from metatrail.algorithms.episodic.fixed_statistics import body_for, mean_statistics
from metatrail.algorithms.episodic.hml_plus import HMLPlus
from metatrail.algorithms.episodic.protonet import ProtoNet
from metatrail.algorithms.networks import Network

pytestmark = pytest.mark.usefixtures("float64")
KEY, ALONE = Key(("test",)), Network((8, 8, 3), 4, 2, optimiser="muon")
THREE = replace(ALONE, members=3)
PROTONET = partial(ProtoNet, beta=0.01, sharpness=0.1)
HML_PLUS = partial(HMLPlus, classes=4, beta=0.01, contrast=7.0, against="classes")


def episodes(seed):
    images, targets = random_batch(ALONE, seed, 2, 4, 2).inputs, torch.eye(2).expand(2, 2, 2)
    support, query = Batch(images[:, :2], targets), Batch(images[:, 2:], targets)
    return Episodes(support, query, torch.tensor([[3, 1], [1, 0]]))


def trained(learner, key, steps):
    state = learner.init(key)
    for step in steps:
        state, _ = learner.learn(state, episodes(step), KEY)
    return state


def members_alone(build):
    keys = [KEY, KEY / "member" / 1, KEY / "member" / 2]
    return [trained(build(network=ALONE), key, [n, n + 3]) for n, key in enumerate(keys)]


@pytest.mark.parametrize("build", [PROTONET, HML_PLUS])
def test_each_member_learns_as_it_would_alone_from_every_third_batch(build):
    first = trained(build(network=THREE), KEY, range(6))
    others = first.pop("waiting")
    torch.testing.assert_close([first, *others], members_alone(build), rtol=0, atol=0)
    assert not torch.allclose(first["weights"]["0.weight"], others[0]["weights"]["0.weight"])


@pytest.mark.parametrize("running_statistics", [False, True])
def test_protonet_s_logits_are_the_mean_of_its_members(running_statistics):
    support, query, _ = episodes(9)

    def logits(network, state):
        if running_statistics:
            state = state | {"statistics": mean_statistics(network, state, [episodes(8)])}
        return PROTONET(network=network).adapt(state, support, KEY)(query.inputs)

    expected = sum(logits(ALONE, state) for state in members_alone(PROTONET)) / 3
    found = logits(THREE, trained(PROTONET(network=THREE), KEY, range(6)))
    torch.testing.assert_close(found, expected)


def test_hml_plus_s_centre_is_the_mean_of_the_joined_features():
    state, batch = trained(HML_PLUS(network=THREE), KEY, range(4)), episodes(8)
    images = batch.whole().inputs.flatten(0, 1)[None]
    state["statistics"] = mean_statistics(THREE, state, [batch])
    features = THREE.embedder(body_for(state, 1), images[:, :1])(images)[0]
    assert features.shape[-1] == 3 * ALONE.feature_size
    torch.testing.assert_close(state["statistics"]["features.mean"], features.mean(0))

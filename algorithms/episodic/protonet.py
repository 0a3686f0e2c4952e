"""Prototypical networks. Snell, Swersky and Zemel (2017), arXiv:1703.05175.

A query belongs to the class whose mean support feature is nearest. There is no head to replace,
so any number of classes works.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, State, Weights
from metatrail.algorithms.episodic.ensemble import new_members, next_turn, whose_turn
from metatrail.algorithms.episodic.fixed_statistics import body_for
from metatrail.algorithms.networks import Network, linear
from metatrail.algorithms.options import Rate


@dataclass(frozen=True, kw_only=True)
class ProtoNet:
    network: Network
    beta: Rate
    sharpness: Rate  # multiplies the squared distances; 1 in the paper, which has 64 features

    def init(self, key: Key) -> State:
        return new_members(self.network.new_body, key, self.network.members)

    def learn(self, state: State, episodes: Episodes, key: Key) -> tuple[State, Metrics]:
        after, loss, _ = self.network.descend(self.loss, whose_turn(state), self.beta, episodes)
        return next_turn(state, after), {"loss": loss}

    def loss(self, body: Weights, episodes: Episodes) -> Tensor:
        support, query, _ = episodes
        features = self.network.features(body, torch.cat([support.inputs, query.inputs], 1))
        known, unknown = features.split([support.inputs.shape[1], query.inputs.shape[1]], 1)
        head = prototype_head(known, support.targets, self.sharpness)
        logits = linear(unknown, head["head.weight"], head["head.bias"])
        return self.network.error(logits, query.targets)

    @torch.no_grad()
    def adapt(self, state: State, support: Batch, key: Key) -> Predictor:
        body = body_for(state, len(support.inputs))
        features = self.network.viewed(body, support.inputs)
        head = prototype_head(features, support.targets, self.sharpness)
        return self.network.predictor(body | head, support.inputs)


def prototype_head(features: Tensor, targets: Tensor, sharpness: float) -> Weights:
    """The linear head whose logits are -|x - prototype|^2, up to a term that all classes share."""
    prototypes = targets.mT @ features / targets.sum(1)[..., None]
    return {
        "head.weight": 2 * sharpness * prototypes,
        "head.bias": -sharpness * prototypes.square().sum(-1),
    }

"""HML+, our own learner for tasks wider than those it trained on. See docs/plus.md.

HML cuts a task into narrower ones. This goes the other way: all tasks of a meta-batch are pooled
into one wide task, so that each image has to be told from many more classes at no extra cost.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, State, Weights
from metatrail.algorithms.cosine import class_logits, directions, nearest_mean
from metatrail.algorithms.episodic.ensemble import new_members, next_turn, whose_turn
from metatrail.algorithms.episodic.fixed_statistics import body_for
from metatrail.algorithms.networks import Network
from metatrail.algorithms.options import Rate


@dataclass(frozen=True, kw_only=True)
class HMLPlus:
    network: Network
    classes: int
    beta: Rate
    contrast: Rate  # multiplies the cosines
    # What an image is told from: a learned direction for each training class or, where classes
    # are too many for each to come up often, the other images of the meta-batch.
    against: Literal["classes", "images"]

    def init(self, key: Key) -> State:
        return new_members(self.new_weights, key, self.network.members)

    def new_weights(self, key: Key) -> Weights:
        weights = self.network.new_body(key)
        if self.against == "classes":
            shape = self.classes, self.network.feature_size
            weights["classes"] = self.network.uniform(key / "classes", *shape)
        return weights

    def learn(self, state: State, episodes: Episodes, key: Key) -> tuple[State, Metrics]:
        batch = episodes.pooled(self.classes)
        after, loss, _ = self.network.descend(self.loss, whose_turn(state), self.beta, batch)
        return next_turn(state, after), {"loss": loss}

    def loss(self, weights: Weights, batch: Batch) -> Tensor:
        units = directions(self.network.features(weights, batch.inputs))
        if self.against == "classes":
            logits = class_logits(units, weights["classes"], self.contrast)
            return self.network.error(logits, batch.targets)
        # Each image is a query, and all the others are its support.
        labels = batch.targets.argmax(-1, keepdim=True)
        itself = torch.eye(units.shape[1], dtype=torch.bool, device=units.device)
        logits = (self.contrast * units @ units.mT).masked_fill(itself, -1e4)
        alike = (labels == labels.mT) & ~itself
        return -((logits.log_softmax(-1) * alike).sum(-1) / alike.sum(-1)).mean(1)

    def adapt(self, state: State, support: Batch, key: Key) -> Predictor:
        body = body_for(state, len(support.inputs))
        embed, usual = self.network.embedder(body, support.inputs), body.get("features.mean")
        classify = nearest_mean(embed(support.inputs), support.targets, self.contrast, usual)
        return lambda inputs: classify(embed(inputs))

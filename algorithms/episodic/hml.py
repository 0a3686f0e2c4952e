"""HML: hierarchical meta learning. Zou and Feng (2019), arXiv:1904.09081.

Cut each task into nested sub-tasks of 2, 3, ... N outputs, and learn an initialisation theta that,
once adapted to one size, adapts well to the next. Each size has its own head phi; a 1x1
convolution omega eases the change of head. Equation and line numbers are the paper's.
"""

from dataclasses import dataclass
from typing import Literal

import torch

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Weights
from metatrail.algorithms.episodic.adaptation import (
    Head,
    adapt_to,
    adapted_predictor,
    with_test_head,
)
from metatrail.algorithms.gradients import Losses, trainable
from metatrail.algorithms.networks import HeadStart, Network
from metatrail.algorithms.optimisers import Trainable
from metatrail.algorithms.options import Amount, Count, Rate, Whole
from metatrail.algorithms.weights import named, select, under, without


@dataclass(frozen=True, kw_only=True)
class HML:
    network: Network
    outputs: int
    alpha: Rate  # inner step
    beta: Rate  # meta-update of theta and the heads
    gamma: Rate  # meta-update of omega
    inner_steps: Count
    omega: Literal["new_head", "always", "never"]  # when omega is applied
    initial_head: HeadStart  # of meta-training
    head: Head  # of a test task
    test_steps: Whole
    test_scale: Amount  # a test step's size, as a multiple of alpha

    @property
    def sizes(self) -> range:
        return range(min(2, self.outputs - 1), self.outputs + 1)

    def init(self, key: Key) -> Trainable:
        network = self.network
        weights = network.new_body(key)
        for size in self.sizes:
            head = network.new_head(key / size, size, self.initial_head)
            weights |= named(f"phi{size}.", head)
        if self.omega != "never":
            weights |= network.new_omega()
        return trainable(weights)

    def learn(self, state: Trainable, episodes: Episodes, key: Key) -> tuple[Trainable, Metrics]:
        rates = {  # lines 15, 19 and 20
            name: self.gamma if name.startswith("omega.") else self.beta
            for name in state["weights"]
        }
        state, loss, _ = self.network.descend(self.meta_loss, state, rates, episodes)
        return state, {"loss": loss}

    def meta_loss(self, weights: Weights, episodes: Episodes) -> Losses:
        """L_HML, which trains theta, beside the losses that train omega and the smaller heads."""
        theta, omega = without(weights, "phi", "omega."), select(weights, "omega.")
        always = omega if self.omega == "always" else {}
        own, across = {}, []
        for size in self.sizes[:-1]:
            task, wider = self.sub_task(episodes, size), self.sub_task(episodes, size + 1)
            adapted = self.inner(theta | phi(weights, size) | always, task.support)  # eq. 6
            own[f"phi{size}."] = self.network.loss(adapted, task.query)  # line 20
            next_head = {name: value.detach() for name, value in phi(weights, size + 1).items()}
            moved = self.inner(adapted | next_head | omega, wider.support)  # eq. 7
            across.append(self.network.loss(moved, wider.query))  # eqs. 4 and 8
        generalisation = torch.stack(across).sum(0)
        if always:  # otherwise omega enters no other term, and needs no pass of its own
            own["omega."] = generalisation
        whole = self.inner(theta | phi(weights, self.outputs) | always, episodes.support)  # line 12
        return Losses(self.network.loss(whole, episodes.query) + generalisation, own)  # line 18

    def inner(self, start: Weights, support: Batch) -> Weights:
        return adapt_to(
            self.network, start, support, self.alpha, self.inner_steps, second_order=True
        )

    def sub_task(self, episodes: Episodes, size: int) -> Episodes:
        """The first `size` outputs and, in classification, only those classes' images."""

        def cut(batch: Batch) -> Batch:
            examples = batch.inputs.shape[1]
            kept = examples if self.network.regression else examples // self.outputs * size
            return Batch(batch.inputs[:, :kept], batch.targets[:, :kept, :size])

        return Episodes(cut(episodes.support), cut(episodes.query))

    def adapt(self, state: Trainable, support: Batch, key: Key) -> Predictor:
        weights = without(state["weights"], "phi") | phi(state["weights"], support.outputs)
        weights = with_test_head(self.network, weights, support, self.head, key)
        if self.head == "trained" and self.omega != "always":
            weights = without(weights, "omega.")
        rate = self.alpha * self.test_scale
        return adapted_predictor(self.network, weights, support, rate, self.test_steps)


def phi(weights: Weights, size: int) -> Weights:
    """The head with `size` outputs, under the names that the network expects."""
    return under(weights, f"phi{size}.")

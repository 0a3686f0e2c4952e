"""HML: hierarchical meta learning. Zou and Feng (2019), arXiv:1904.09081.

Cut each task into nested sub-tasks of 2, 3, ... N outputs, and learn an initialisation theta that,
once adapted to one size, adapts well to the next. Each size has its own head phi; a 1x1
convolution omega eases the change of head. Equation and line numbers are the paper's.
"""

from dataclasses import dataclass
from typing import Literal

import torch

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Rate, State, Weights
from metatrail.algorithms.episodic.adaptation import (
    Head,
    adapt_to,
    adapted_predictor,
    with_test_head,
)
from metatrail.algorithms.gradients import Losses, descend, trainable
from metatrail.algorithms.networks import HeadStart, Network, select, under, without


@dataclass(frozen=True)
class HML:
    network: Network
    outputs: int
    alpha: Rate  # inner step
    beta: Rate  # meta-update of theta and the heads
    gamma: Rate  # meta-update of omega
    inner_steps: int
    omega: Literal["new_head", "always", "never"] = "new_head"  # when omega is applied
    initial_head: HeadStart = "random"  # of meta-training
    head: Head = "zero"  # of a test task
    test_steps: int = 1
    test_scale: float = 1.0  # a test step's size, as a multiple of alpha

    @property
    def sizes(self) -> range:
        return range(min(2, self.outputs - 1), self.outputs + 1)

    def init(self, key: Key) -> State:
        network = self.network
        weights = network.new_body(key)
        for size in self.sizes:
            head = network.new_head(key / size, size, self.initial_head)
            weights |= {f"phi{size}.{name}": value for name, value in head.items()}
        if self.omega != "never":
            weights |= network.new_omega()
        return trainable(weights)

    def learn(self, state: State, episodes: Episodes, key: Key) -> tuple[State, Metrics]:
        rates = {  # lines 15, 19 and 20
            name: self.gamma if name.startswith("omega.") else self.beta
            for name in state["weights"]
        }
        state, loss, _ = descend(self.meta_loss, state, rates, episodes, by=self.network.optimiser)
        return state, {"loss": loss}

    def meta_loss(self, weights: Weights, episodes: Episodes) -> Losses:
        """L_HML, which trains theta, beside the losses that train omega and the smaller heads."""
        theta, omega = without(weights, "phi", "omega."), select(weights, "omega.")
        always = omega if self.omega == "always" else {}
        own, across = {}, []
        for size in self.sizes[:-1]:
            task, wider = self.sub_task(episodes, size), self.sub_task(episodes, size + 1)
            adapted = self.inner(theta | phi(weights, size), task.support, always)  # eq. 6
            own[f"phi{size}."] = self.network.loss(adapted, task.query)  # line 20
            next_head = {name: value.detach() for name, value in phi(weights, size + 1).items()}
            moved = self.inner(
                without(adapted, "omega.") | next_head, wider.support, omega
            )  # eq. 7
            across.append(self.network.loss(moved, wider.query))  # eqs. 4 and 8
        generalisation = torch.stack(across).sum(0)
        if always:  # otherwise omega enters no other term, and needs no pass of its own
            own["omega."] = generalisation
        adapted = self.inner(
            theta | phi(weights, self.outputs), episodes.support, always
        )  # line 12
        return Losses(self.network.loss(adapted, episodes.query) + generalisation, own)  # line 18

    def inner(self, weights: Weights, support: Batch, fixed: Weights) -> Weights:
        rate, steps = self.alpha, self.inner_steps
        return adapt_to(self.network, weights, support, rate, steps, second_order=True, fixed=fixed)

    def sub_task(self, episodes: Episodes, size: int) -> Episodes:
        """The first `size` outputs and, in classification, only those classes' images."""

        def cut(batch: Batch) -> Batch:
            examples = batch.inputs.shape[1]
            kept = examples if self.network.regression else examples // self.outputs * size
            return Batch(batch.inputs[:, :kept], batch.targets[:, :kept, :size])

        return Episodes(cut(episodes.support), cut(episodes.query))

    def adapt(self, state: State, support: Batch, key: Key) -> Predictor:
        weights = without(state["weights"], "phi") | phi(state["weights"], support.outputs)
        weights = with_test_head(self.network, weights, support, self.head, key)
        transformed = self.head != "trained" or self.omega == "always"
        omega = select(weights, "omega.") if transformed else {}
        theta, rate = without(weights, "omega."), self.alpha * self.test_scale
        return adapted_predictor(self.network, theta, support, rate, self.test_steps, omega)


def phi(weights: Weights, size: int) -> Weights:
    """The head with `size` outputs, under the names that the network expects."""
    return under(weights, f"phi{size}.")

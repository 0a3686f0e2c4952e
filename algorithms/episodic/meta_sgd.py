"""Meta-SGD. Li, Zhou, Chen and Li (2017), arXiv:1707.09835.

MAML with one inner step, whose size is learned for every weight and may turn negative.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Weights
from metatrail.algorithms.episodic.adaptation import (
    Head,
    adapt_to,
    adapted_predictor,
    with_test_head,
)
from metatrail.algorithms.gradients import trainable
from metatrail.algorithms.networks import HeadStart, Network
from metatrail.algorithms.optimisers import Trainable
from metatrail.algorithms.options import Amount, Rate, Whole
from metatrail.algorithms.weights import per_task, select, without


@dataclass(frozen=True, kw_only=True)
class MetaSGD:
    network: Network
    outputs: int
    alpha: Rate  # where every learned step size starts
    beta: Rate  # meta-update of the weights
    gamma: Rate  # meta-update of the step sizes
    initial_head: HeadStart  # of meta-training
    head: Head  # of a test task
    test_steps: Whole
    test_scale: Amount  # a test step's size, as a multiple of the learned ones

    def init(self, key: Key) -> Trainable:
        theta = self.network.new_body(key) | self.network.new_head(
            key, self.outputs, self.initial_head
        )
        sizes = {f"step.{name}": torch.full_like(theta[name], self.alpha) for name in theta}
        return trainable(theta | sizes)

    def learn(self, state: Trainable, episodes: Episodes, key: Key) -> tuple[Trainable, Metrics]:
        names = state["weights"]
        rates = {name: self.gamma if name.startswith("step.") else self.beta for name in names}
        state, loss, _ = self.network.descend(self.meta_loss, state, rates, episodes)
        return state, {"loss": loss}

    def meta_loss(self, weights: Weights, episodes: Episodes) -> Tensor:
        theta, sizes = split(weights)
        adapted = adapt_to(self.network, theta, episodes.support, sizes, 1, second_order=True)
        return self.network.loss(adapted, episodes.query)

    def adapt(self, state: Trainable, support: Batch, key: Key) -> Predictor:
        theta, sizes = split(state["weights"])
        if self.head != "trained":  # a new row has no step sizes: it takes the old rows' mean
            for name, rows in select(sizes, "head.").items():
                sizes[name] = rows.mean(0).expand(support.outputs, *rows.shape[1:])
        theta = with_test_head(self.network, theta, support, self.head, key)
        scaled = {name: value * self.test_scale for name, value in sizes.items()}
        rates = per_task(scaled, len(support.inputs))
        return adapted_predictor(self.network, theta, support, rates, self.test_steps)


def split(weights: Weights) -> tuple[Weights, Weights]:
    """The network's weights, and their step sizes under the same names."""
    theta = without(weights, "step.")
    return theta, {name: weights[f"step.{name}"] for name in theta}

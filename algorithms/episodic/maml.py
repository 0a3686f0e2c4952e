"""MAML: model-agnostic meta-learning. Finn, Abbeel and Levine (2017), arXiv:1703.03400.

Learn an initialisation from which a few gradient steps solve a new task.
"""

from dataclasses import dataclass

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
from metatrail.algorithms.options import Amount, Count, Rate, Whole


@dataclass(frozen=True, kw_only=True)
class MAML:
    network: Network
    outputs: int
    alpha: Rate  # inner step
    beta: Rate  # meta-update
    inner_steps: Count
    second_order: bool
    initial_head: HeadStart  # of meta-training
    head: Head  # of a test task
    test_steps: Whole
    test_scale: Amount  # a test step's size, as a multiple of alpha

    def init(self, key: Key) -> Trainable:
        head = self.network.new_head(key, self.outputs, self.initial_head)
        return trainable(self.network.new_body(key) | head)

    def learn(self, state: Trainable, episodes: Episodes, key: Key) -> tuple[Trainable, Metrics]:
        state, loss, _ = self.network.descend(self.meta_loss, state, self.beta, episodes)
        return state, {"loss": loss}

    def meta_loss(self, theta: Weights, episodes: Episodes) -> Tensor:
        support, query, _ = episodes
        steps, second_order = self.inner_steps, self.second_order
        adapted = adapt_to(self.network, theta, support, self.alpha, steps, second_order)
        return self.network.loss(adapted, query)

    def adapt(self, state: Trainable, support: Batch, key: Key) -> Predictor:
        theta = with_test_head(self.network, state["weights"], support, self.head, key)
        rate = self.alpha * self.test_scale
        return adapted_predictor(self.network, theta, support, rate, self.test_steps)

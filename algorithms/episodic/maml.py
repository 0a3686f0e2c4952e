"""MAML: model-agnostic meta-learning. Finn, Abbeel and Levine (2017), arXiv:1703.03400.

Learn an initialisation from which a few gradient steps solve a new task.
"""

from dataclasses import dataclass

from torch import Tensor

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Rate, State, Weights
from metatrail.algorithms.episodic.adaptation import (
    Head,
    adapt_to,
    adapted_predictor,
    with_test_head,
)
from metatrail.algorithms.gradients import descend, trainable
from metatrail.algorithms.networks import HeadStart, Network


@dataclass(frozen=True)
class MAML:
    network: Network
    outputs: int
    alpha: Rate  # inner step
    beta: Rate  # meta-update
    inner_steps: int
    second_order: bool = True
    initial_head: HeadStart = "random"  # of meta-training
    head: Head = "zero"  # of a test task
    test_steps: int = 1
    test_scale: float = 1.0  # a test step's size, as a multiple of alpha

    def init(self, key: Key) -> State:
        network = self.network
        return trainable(
            network.new_body(key) | network.new_head(key, self.outputs, self.initial_head)
        )

    def learn(self, state: State, episodes: Episodes, key: Key) -> tuple[State, Metrics]:
        state, loss, _ = descend(
            self.meta_loss, state, self.beta, episodes, by=self.network.optimiser
        )
        return state, {"loss": loss}

    def meta_loss(self, theta: Weights, episodes: Episodes) -> Tensor:
        adapted = adapt_to(
            self.network,
            theta,
            episodes.support,
            self.alpha,
            self.inner_steps,
            second_order=self.second_order,
        )
        return self.network.loss(adapted, episodes.query)

    def adapt(self, state: State, support: Batch, key: Key) -> Predictor:
        theta = with_test_head(self.network, state["weights"], support, self.head, key)
        rate = self.alpha * self.test_scale
        return adapted_predictor(self.network, theta, support, rate, self.test_steps)

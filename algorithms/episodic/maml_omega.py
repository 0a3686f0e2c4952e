"""MAML with HML's transformation omega, and without its nested sub-tasks.

A control: what HML gains over it is owed to the hierarchy.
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
from metatrail.algorithms.networks import HeadStart, Network, select, without


@dataclass(frozen=True)
class MAMLOmega:
    network: Network
    outputs: int
    alpha: Rate  # inner step
    beta: Rate  # meta-update of theta
    gamma: Rate  # meta-update of omega, which the inner loop leaves as it is
    inner_steps: int
    initial_head: HeadStart  # of meta-training
    head: Head  # of a test task
    test_steps: int
    test_scale: float  # a test step's size, as a multiple of alpha

    def init(self, key: Key) -> State:
        network = self.network
        head = network.new_head(key, self.outputs, self.initial_head)
        return trainable(network.new_body(key) | head | network.new_omega())

    def learn(self, state: State, episodes: Episodes, key: Key) -> tuple[State, Metrics]:
        names = state["weights"]
        rates = {name: self.gamma if name.startswith("omega.") else self.beta for name in names}
        state, loss, _ = descend(self.meta_loss, state, rates, episodes, by=self.network.optimiser)
        return state, {"loss": loss}

    def meta_loss(self, weights: Weights, episodes: Episodes) -> Tensor:
        theta, omega = without(weights, "omega."), select(weights, "omega.")
        adapted = adapt_to(
            self.network,
            theta,
            episodes.support,
            self.alpha,
            self.inner_steps,
            second_order=True,
            fixed=omega,
        )
        return self.network.loss(adapted, episodes.query)

    def adapt(self, state: State, support: Batch, key: Key) -> Predictor:
        weights = with_test_head(self.network, state["weights"], support, self.head, key)
        theta, omega = without(weights, "omega."), select(weights, "omega.")
        rate = self.alpha * self.test_scale
        return adapted_predictor(self.network, theta, support, rate, self.test_steps, omega)

"""Fine-tune: ordinary training on all training classes at once, then a new head and SGD.

It sees the same images as the meta-learners, without their grouping into tasks.
"""

from dataclasses import dataclass

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Rate, State
from metatrail.algorithms.episodic.adaptation import Head, adapted_predictor, with_test_head
from metatrail.algorithms.gradients import descend, trainable
from metatrail.algorithms.networks import Network


@dataclass(frozen=True)
class Finetune:
    network: Network
    outputs: int
    classes: int  # training classes; none in regression
    alpha: Rate  # fine-tune
    beta: Rate  # pre-training
    head: Head = "zero"
    test_steps: int = 1
    test_scale: float = 1.0  # a test step's size, as a multiple of alpha

    def init(self, key: Key) -> State:
        head = self.network.new_head(key, self.classes or self.outputs, "random")
        return trainable(self.network.new_body(key) | head)

    def learn(self, state: State, episodes: Episodes, key: Key) -> tuple[State, Metrics]:
        batch = episodes.pooled(self.classes)
        state, loss, _ = descend(
            self.network.loss, state, self.beta, batch, by=self.network.optimiser
        )
        return state, {"loss": loss}

    def adapt(self, state: State, support: Batch, key: Key) -> Predictor:
        weights = with_test_head(self.network, state["weights"], support, self.head, key)
        rate = self.alpha * self.test_scale
        return adapted_predictor(self.network, weights, support, rate, self.test_steps)

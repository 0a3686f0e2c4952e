"""Fine-tune: ordinary training on all training classes at once, then a new head and SGD.

It sees the same images as the meta-learners, without their grouping into tasks.
"""

from dataclasses import dataclass

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor
from metatrail.algorithms.episodic.adaptation import Head, adapted_predictor, with_test_head
from metatrail.algorithms.gradients import trainable
from metatrail.algorithms.networks import Network
from metatrail.algorithms.optimisers import Trainable
from metatrail.algorithms.options import Amount, Rate, Whole


@dataclass(frozen=True, kw_only=True)
class Finetune:
    network: Network
    outputs: int
    classes: int  # training classes; none in regression
    alpha: Rate  # fine-tune
    beta: Rate  # pre-training
    head: Head
    test_steps: Whole
    test_scale: Amount  # a test step's size, as a multiple of alpha

    def init(self, key: Key) -> Trainable:
        head = self.network.new_head(key, self.classes or self.outputs, "random")
        return trainable(self.network.new_body(key) | head)

    def learn(self, state: Trainable, episodes: Episodes, key: Key) -> tuple[Trainable, Metrics]:
        batch = episodes.pooled(self.classes)
        state, loss, _ = self.network.descend(self.network.loss, state, self.beta, batch)
        return state, {"loss": loss}

    def adapt(self, state: Trainable, support: Batch, key: Key) -> Predictor:
        weights = with_test_head(self.network, state["weights"], support, self.head, key)
        rate = self.alpha * self.test_scale
        return adapted_predictor(self.network, weights, support, rate, self.test_steps)

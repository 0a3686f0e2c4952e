"""Proto-MAML. Triantafillou et al. (2020), arXiv:1903.03096.

MAML whose head starts from the task's prototypes, with the gradient kept through them.
"""

from dataclasses import dataclass

from torch import Tensor

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Weights
from metatrail.algorithms.episodic.adaptation import adapt_to, adapted_predictor
from metatrail.algorithms.episodic.protonet import prototype_head
from metatrail.algorithms.gradients import trainable
from metatrail.algorithms.networks import Network
from metatrail.algorithms.optimisers import Trainable
from metatrail.algorithms.options import Amount, Count, Rate, Whole
from metatrail.algorithms.weights import per_task


@dataclass(frozen=True, kw_only=True)
class ProtoMAML:
    network: Network
    alpha: Rate  # inner step
    beta: Rate  # meta-update
    sharpness: Rate  # multiplies the squared distances
    inner_steps: Count
    second_order: bool
    test_steps: Whole
    test_scale: Amount  # a test step's size, as a multiple of alpha

    def init(self, key: Key) -> Trainable:
        return trainable(self.network.new_body(key))

    def learn(self, state: Trainable, episodes: Episodes, key: Key) -> tuple[Trainable, Metrics]:
        state, loss, _ = self.network.descend(self.meta_loss, state, self.beta, episodes)
        return state, {"loss": loss}

    def meta_loss(self, body: Weights, episodes: Episodes) -> Tensor:
        support, query, _ = episodes
        features = self.network.features(body, support.inputs)
        start = body | prototype_head(features, support.targets, self.sharpness)
        adapted = adapt_to(
            self.network, start, support, self.alpha, self.inner_steps, self.second_order
        )
        return self.network.loss(adapted, query)

    def adapt(self, state: Trainable, support: Batch, key: Key) -> Predictor:
        body = per_task(state["weights"], len(support.inputs))
        features = self.network.viewed(body, support.inputs)
        weights = body | prototype_head(features, support.targets, self.sharpness)
        rate = self.alpha * self.test_scale
        return adapted_predictor(self.network, weights, support, rate, self.test_steps)

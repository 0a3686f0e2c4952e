"""Proto-MAML. Triantafillou et al. (2020), arXiv:1903.03096.

MAML whose head starts from the task's prototypes, with the gradient kept through them.
"""

from dataclasses import dataclass

from torch import Tensor

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Rate, State, Weights
from metatrail.algorithms.episodic.adaptation import adapt_to, adapted_predictor
from metatrail.algorithms.episodic.protonet import prototype_head
from metatrail.algorithms.gradients import descend, trainable
from metatrail.algorithms.networks import Network, per_task


@dataclass(frozen=True)
class ProtoMAML:
    network: Network
    alpha: Rate  # inner step
    beta: Rate  # meta-update
    sharpness: Rate  # multiplies the squared distances
    inner_steps: int
    second_order: bool = True
    test_steps: int = 1
    test_scale: float = 1.0  # a test step's size, as a multiple of alpha

    def init(self, key: Key) -> State:
        return trainable(self.network.new_body(key))

    def learn(self, state: State, episodes: Episodes, key: Key) -> tuple[State, Metrics]:
        state, loss, _ = descend(
            self.meta_loss, state, self.beta, episodes, by=self.network.optimiser
        )
        return state, {"loss": loss}

    def meta_loss(self, body: Weights, episodes: Episodes) -> Tensor:
        features = self.network.features(body, episodes.support.inputs)
        adapted = adapt_to(
            self.network,
            body | prototype_head(features, episodes.support.targets, self.sharpness),
            episodes.support,
            self.alpha,
            self.inner_steps,
            second_order=self.second_order,
        )
        return self.network.loss(adapted, episodes.query)

    def adapt(self, state: State, support: Batch, key: Key) -> Predictor:
        body = per_task(state["weights"], len(support.inputs))
        features = self.network.viewed(body, support.inputs)
        weights = body | prototype_head(features, support.targets, self.sharpness)
        rate = self.alpha * self.test_scale
        return adapted_predictor(self.network, weights, support, rate, self.test_steps)

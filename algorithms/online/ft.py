"""FT, fine-tune: one network, trained on each task in turn, with no replay."""

from collections.abc import Sequence
from dataclasses import dataclass

from metatrail.algorithms.core import Key, Metrics, Predictor, Rate, State, Task, Weights
from metatrail.algorithms.online.setup import Setup


@dataclass(frozen=True)
class FT:
    setup: Setup
    beta5: Rate

    def init(self, key: Key) -> State:
        return self.setup.new_weights(key)

    def learn(self, weights: Weights, tasks: Sequence[Task], key: Key) -> tuple[State, Metrics]:
        weights = weights | self.setup.own_head(weights, tasks[-1], key)
        return self.setup.finetune(weights, tasks[-1], self.beta5, key), {}

    def adapt(self, weights: Weights, task: Task, key: Key) -> Predictor:
        return self.setup.predictor(weights, task, key)  # `learn` was its fine-tune

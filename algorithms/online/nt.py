"""NT, no transfer: a new network for every task. The floor that any transfer has to beat."""

from collections.abc import Sequence
from dataclasses import dataclass

from metatrail.algorithms.core import Key, Metrics, Predictor, Task, Weights
from metatrail.algorithms.online.setup import Setup
from metatrail.algorithms.options import Rate


@dataclass(frozen=True, kw_only=True)
class NT:
    setup: Setup
    beta5: Rate
    support_only: bool  # OSML's paper gives NT only the support half of each task

    def init(self, key: Key) -> Weights:
        return {}

    def learn(self, state: Weights, tasks: Sequence[Task], key: Key) -> tuple[Weights, Metrics]:
        return state, {}

    def adapt(self, state: Weights, task: Task, key: Key) -> Predictor:
        if self.support_only:
            task = task.subset(task.turns() % 2 == 0)
        weights = self.setup.new_weights(key)
        weights |= self.setup.own_head(weights, task, key)
        return self.setup.finetuned(weights, task, self.beta5, key)

    def recall(self, state: Weights, task: Task, place: int, key: Key) -> Predictor:
        return self.adapt(state, task, key)

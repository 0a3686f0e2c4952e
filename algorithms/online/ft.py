"""FT, fine-tune: one network, trained on each task in turn, with no replay.

Beside it, the state keeps each task's own head as `taskN.head.*`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from metatrail.algorithms.core import Key, Metrics, Predictor, Task, Weights
from metatrail.algorithms.online.setup import Setup
from metatrail.algorithms.options import Rate
from metatrail.algorithms.weights import select, under, without


@dataclass(frozen=True, kw_only=True)
class FT:
    setup: Setup
    beta5: Rate

    def init(self, key: Key) -> Weights:
        return self.setup.new_weights(key)

    def learn(self, state: Weights, tasks: Sequence[Task], key: Key) -> tuple[Weights, Metrics]:
        weights = without(state, "task")
        weights |= self.setup.own_head(weights, tasks[-1], key)
        weights = self.setup.finetune(weights, tasks[-1], self.beta5, key)
        own = {} if self.setup.shared_head else select(weights, "head.")
        return state | weights | {f"task{len(tasks) - 1}.{name}": own[name] for name in own}, {}

    def adapt(self, state: Weights, task: Task, key: Key) -> Predictor:
        return self.setup.predictor(without(state, "task"), task, key)  # `learn` was its fine-tune

    def recall(self, state: Weights, task: Task, place: int, key: Key) -> Predictor:
        own = under(state, f"task{place}.") or self.setup.own_head(state, task, key)
        return self.adapt(state | own, task, key)

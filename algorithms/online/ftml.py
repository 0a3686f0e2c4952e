"""FTML: follow the meta leader. Finn, Rajeswaran, Kakade and Levine (2019), arXiv:1902.08438.

MAML on a buffer of all tasks so far, with one initialisation for all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from metatrail.algorithms.core import Episodes, Key, Metrics, Predictor, Task, Weights
from metatrail.algorithms.gradients import Losses, trainable
from metatrail.algorithms.online.setup import Setup, SharedStart
from metatrail.algorithms.options import Count, Rate, ReplaySteps


@dataclass(frozen=True, kw_only=True)
class FTML:
    setup: Setup
    beta3: Rate  # meta-update; the rates are named as in OSML
    beta4: Rate  # inner step
    beta5: Rate  # fine-tune
    meta_steps: ReplaySteps
    meta_batch: Count
    inner_steps: Count
    second_order: bool

    def init(self, key: Key) -> SharedStart:
        return {"shared": trainable(self.setup.new_weights(key)), "heads": []}

    def learn(
        self, state: SharedStart, tasks: Sequence[Task], key: Key
    ) -> tuple[SharedStart, Metrics]:
        head = self.setup.own_head(state["shared"]["weights"], tasks[-1], key)
        state = {**state, "heads": [*state["heads"], head]}
        steps, count = self.meta_steps, self.meta_batch
        return self.setup.replayed(self.meta_loss, state, self.beta3, tasks, steps, count, key)

    def meta_loss(self, shared: Weights, heads: Weights, episodes: Episodes) -> Losses:
        return self.setup.adapted_loss(
            shared, heads, episodes, self.beta4, self.inner_steps, self.second_order
        )

    def adapt(self, state: SharedStart, task: Task, key: Key) -> Predictor:
        return self.recall(state, task, -1, key)

    def recall(self, state: SharedStart, task: Task, place: int, key: Key) -> Predictor:
        weights = state["shared"]["weights"] | state["heads"][place]
        return self.setup.finetuned(weights, task, self.beta5, key)

"""FTML: follow the meta leader. Finn, Rajeswaran, Kakade and Levine (2019), arXiv:1902.08438.

MAML on a buffer of all tasks so far, with one initialisation for all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from metatrail.algorithms.core import Episodes, Key, Metrics, Predictor, Rate, State, Task, Weights
from metatrail.algorithms.gradients import Losses, descend, trainable
from metatrail.algorithms.networks import stack
from metatrail.algorithms.online.setup import Setup, store_heads


@dataclass(frozen=True)
class FTML:
    setup: Setup
    beta3: Rate  # meta-update; the rates are named as in OSML
    beta4: Rate  # inner step
    beta5: Rate  # fine-tune
    meta_steps: int
    meta_batch: int
    inner_steps: int
    second_order: bool

    def init(self, key: Key) -> State:
        return {"shared": trainable(self.setup.new_weights(key)), "heads": []}

    def learn(self, state: State, tasks: Sequence[Task], key: Key) -> tuple[State, Metrics]:
        shared, metrics = state["shared"], {}
        heads = [*state["heads"], self.setup.own_head(shared["weights"], tasks[-1], key)]
        everyone = range(len(tasks))
        for step in range(self.meta_steps):
            picks, episodes = self.setup.replay(tasks, everyone, self.meta_batch, key / step)
            own = stack([heads[pick] for pick in picks])
            shared, metrics["loss"], adapted = descend(
                self.meta_loss, shared, self.beta3, own, episodes, by=self.setup.network.optimiser
            )
            store_heads(heads, picks, adapted)
        return {"shared": shared, "heads": heads}, metrics

    def meta_loss(self, shared: Weights, heads: Weights, episodes: Episodes) -> Losses:
        return self.setup.adapted_loss(
            shared, heads, episodes, self.beta4, self.inner_steps, self.second_order
        )

    def adapt(self, state: State, task: Task, key: Key) -> Predictor:
        return self.recall(state, task, -1, key)

    def recall(self, state: State, task: Task, place: int, key: Key) -> Predictor:
        weights = state["shared"]["weights"] | state["heads"][place]
        return self.setup.finetuned(weights, task, self.beta5, key)

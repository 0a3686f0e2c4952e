"""Joint training, then a fine-tune: FTML's buffer and images without its inner loop.

The gap to FTML is what meta-learning adds to plain replay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from metatrail.algorithms.core import Batch, Key, Metrics, Predictor, Rate, State, Task, Weights
from metatrail.algorithms.gradients import Losses, descend, inner_loop, trainable
from metatrail.algorithms.networks import select, stack
from metatrail.algorithms.online.setup import Setup, store_heads


@dataclass(frozen=True)
class Joint:
    setup: Setup
    beta3: Rate  # replay; the rates are named as in OSML
    beta4: Rate  # a task's own head, in replay; unused when the head is shared
    beta5: Rate  # fine-tune
    meta_steps: int
    meta_batch: int

    def init(self, key: Key) -> State:
        return {"shared": trainable(self.setup.new_weights(key)), "heads": []}

    def learn(self, state: State, tasks: Sequence[Task], key: Key) -> tuple[State, Metrics]:
        shared, metrics = state["shared"], {}
        heads = [*state["heads"], self.setup.own_head(shared["weights"], tasks[-1], key)]
        everyone = range(len(tasks))
        for step in range(self.meta_steps):
            picks, episodes = self.setup.replay(tasks, everyone, self.meta_batch, key / step)
            batch = Batch(*(torch.cat(both, 1) for both in zip(*episodes[:2], strict=True)))
            own = stack([heads[pick] for pick in picks])
            shared, metrics["loss"], stepped = descend(
                self.loss, shared, self.beta3, own, batch, by=self.setup.network.optimiser
            )
            store_heads(heads, picks, stepped)
        return {"shared": shared, "heads": heads}, metrics

    def loss(self, shared: Weights, heads: Weights, batch: Batch) -> Losses:
        top = self.setup.head_alone
        features = self.setup.network.features(shared, batch.inputs)
        loss = top.loss(select(shared | heads, "head."), Batch(features, batch.targets))
        if heads:
            heads = inner_loop(top, heads, Batch(features.detach(), batch.targets), self.beta4, 1)
        return Losses(loss, kept=heads)

    def adapt(self, state: State, task: Task, key: Key) -> Predictor:
        weights = state["shared"]["weights"] | state["heads"][-1]
        return self.setup.finetuned(weights, task, self.beta5, key)

"""Joint training, then a fine-tune: FTML's buffer and images without its inner loop.

The gap to FTML is what meta-learning adds to plain replay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from metatrail.algorithms.core import Batch, Key, Metrics, Predictor, Rate, State, Task, Weights
from metatrail.algorithms.gradients import Losses, descend, inner_loop, trainable
from metatrail.algorithms.networks import select, stack
from metatrail.algorithms.online import kinship
from metatrail.algorithms.online.setup import Setup, store_heads


@dataclass(frozen=True)
class Joint:
    setup: Setup
    beta3: Rate  # replay; the rates are named as in OSML
    beta4: Rate  # a task's own head, in replay; unused when the head is shared
    beta5: Rate  # fine-tune
    meta_steps: int
    meta_batch: int
    focus: float = 0.0  # how much replay prefers tasks that look like the new one, as in OSML+

    def init(self, key: Key) -> State:
        return {"shared": trainable(self.setup.new_weights(key)), "heads": []}

    def learn(self, state: State, tasks: Sequence[Task], key: Key) -> tuple[State, Metrics]:
        shared, metrics = state["shared"], {}
        heads = [*state["heads"], self.setup.own_head(shared["weights"], tasks[-1], key)]
        everyone, signatures, chances = range(len(tasks)), [], None
        if self.focus:
            newest = kinship.signature(self.setup, tasks[-1], key / "signature")
            signatures = [*state.get("signatures", []), newest]
            chances = kinship.nearness(kinship.distances(signatures)) ** self.focus
        for step in range(self.meta_steps):
            picks, episodes = self.setup.replay(
                tasks, everyone, self.meta_batch, key / step, chances
            )
            batch = Batch(*(torch.cat(both, 1) for both in zip(*episodes[:2], strict=True)))
            own = stack([heads[pick] for pick in picks])
            shared, metrics["loss"], stepped = descend(
                self.loss, shared, self.beta3, own, batch, by=self.setup.network.optimiser
            )
            store_heads(heads, picks, stepped)
        return {"shared": shared, "heads": heads, "signatures": signatures}, metrics

    def loss(self, shared: Weights, heads: Weights, batch: Batch) -> Losses:
        top = self.setup.head_alone
        features = self.setup.network.features(shared, batch.inputs)
        loss = top.loss(select(shared | heads, "head."), Batch(features, batch.targets))
        if heads:
            heads = inner_loop(top, heads, Batch(features.detach(), batch.targets), self.beta4, 1)
        return Losses(loss, kept=heads)

    def adapt(self, state: State, task: Task, key: Key) -> Predictor:
        return self.recall(state, task, -1, key)

    def recall(self, state: State, task: Task, place: int, key: Key) -> Predictor:
        weights = state["shared"]["weights"] | state["heads"][place]
        return self.setup.finetuned(weights, task, self.beta5, key)

    def buffered(self, state: State) -> list[int]:
        return list(range(len(state["heads"])))

    def for_sharing(self, state: State) -> State:
        return state | {"signatures": kinship.shareable(self.setup, state.get("signatures", []))}

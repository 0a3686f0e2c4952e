"""Joint training, then a fine-tune: FTML's buffer and images without its inner loop.

The gap to FTML is what meta-learning adds to plain replay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Task, Weights
from metatrail.algorithms.gradients import Losses, inner_loop, trainable
from metatrail.algorithms.online import task_clustering
from metatrail.algorithms.online.setup import Setup, SharedStart
from metatrail.algorithms.options import Amount, Count, Rate, ReplaySteps
from metatrail.algorithms.weights import select


@dataclass(frozen=True, kw_only=True)
class Joint:
    setup: Setup
    beta3: Rate  # replay; the rates are named as in OSML
    beta4: Rate  # a task's own head, in replay; unused when the head is shared
    beta5: Rate  # fine-tune
    meta_steps: ReplaySteps
    meta_batch: Count
    focus: Amount = 0.0  # how much replay prefers tasks that look like the new one, as in OSML+

    def init(self, key: Key) -> SharedStart:
        return {"shared": trainable(self.setup.new_weights(key)), "heads": []}

    def learn(
        self, state: SharedStart, tasks: Sequence[Task], key: Key
    ) -> tuple[SharedStart, Metrics]:
        head, chances = self.setup.own_head(state["shared"]["weights"], tasks[-1], key), None
        state = {**state, "heads": [*state["heads"], head]}
        if self.focus:
            newest = task_clustering.signature(self.setup, tasks[-1], key / "signature")
            state["signatures"] = [*state.get("signatures", []), newest]
            chances = task_clustering.nearness(state["signatures"]) ** self.focus
        steps, count = self.meta_steps, self.meta_batch
        return self.setup.replayed(self.loss, state, self.beta3, tasks, steps, count, key, chances)

    def loss(self, shared: Weights, heads: Weights, episodes: Episodes) -> Losses:
        batch = Batch(*(torch.cat(both, 1) for both in zip(*episodes[:2], strict=True)))
        top = self.setup.head_alone
        features = self.setup.network.features(shared, batch.inputs)
        loss = top.loss(select(shared | heads, "head."), Batch(features, batch.targets))
        if heads:
            heads = inner_loop(top, heads, Batch(features.detach(), batch.targets), self.beta4, 1)
        return Losses(loss, kept=heads)

    def adapt(self, state: SharedStart, task: Task, key: Key) -> Predictor:
        return self.recall(state, task, -1, key)

    def recall(self, state: SharedStart, task: Task, place: int, key: Key) -> Predictor:
        weights = state["shared"]["weights"] | state["heads"][place]
        return self.setup.finetuned(weights, task, self.beta5, key)

    def buffered(self, state: SharedStart) -> list[int]:
        return list(range(len(state["heads"])))

    def for_sharing(self, state: SharedStart) -> SharedStart:
        if not self.focus:
            return state
        return {**state, "signatures": task_clustering.shareable(self.setup, state["signatures"])}

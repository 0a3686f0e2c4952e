"""What a stream gives every online learner alike: the network, the head policy, the fine-tune."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metatrail.algorithms.core import (
    Batch,
    Episodes,
    Key,
    Metrics,
    Predictor,
    Task,
    Weights,
    join_batches,
)
from metatrail.algorithms.gradients import Losses, Objective, descend, inner_loop, trainable
from metatrail.algorithms.networks import Network
from metatrail.algorithms.optimisers import Rates, Trainable
from metatrail.algorithms.weights import per_task, select, stack

SAMPLE_SIZE = 256  # images that set batch-norm statistics or a new head; bounds time and memory
HEAD_STEPS, HEAD_RATE = 30, 0.01


class SharedStart(TypedDict):
    """The state of a learner with one initialisation for all tasks."""

    shared: Trainable
    heads: list[Weights]  # by task; empty dicts if all tasks share a head
    signatures: NotRequired[list[Tensor]]  # by task, where replay prefers like tasks


class Replay(NamedTuple):
    """Tasks drawn from the buffer: their places in the stream, and minibatches of each."""

    picks: list[int]
    episodes: Episodes

    def only(self, rows: list[int]) -> "Replay":
        support, query = (Batch(*(part[rows] for part in batch)) for batch in self.episodes[:2])
        return Replay([self.picks[row] for row in rows], Episodes(support, query))


@dataclass(frozen=True)
class Setup:
    network: Network
    outputs: int  # the most classes of any task; a smaller task leaves some outputs unused
    shared_head: bool  # all tasks have the same labels; otherwise each task keeps its own head
    batch_size: int  # of a support or a query minibatch
    finetune_steps: int
    finetune_batch_size: int

    def new_head(self, key: Key) -> Weights:
        return self.network.new_head(key, self.outputs)

    def new_weights(self, key: Key) -> Weights:
        """What tasks share: the body, and the head if there is one label set."""
        return self.network.new_body(key) | (self.new_head(key) if self.shared_head else {})

    def sample(self, task: Task, key: Key, size: int = SAMPLE_SIZE) -> Batch:
        """Distinct images of the task: all of them, if it has no more than `size`."""
        positions = key.generator().choice(len(task), min(size, len(task)), replace=False)
        return task.take(positions, max(self.outputs, task.ways))

    def own_head(self, weights: Weights, task: Task, key: Key) -> Weights:
        """A head for this task alone, fitted to frozen features; nothing if the head is shared.

        Replayed with an untrained head, a task would give the body little but noise.
        """
        if self.shared_head:
            return {}
        inputs, targets = self.sample(task, key / "head")
        with torch.no_grad():
            features = self.network.features(per_task(weights, 1), inputs)
        head = trainable(self.new_head(key))
        batch = Batch(features, targets[..., : self.outputs])
        for _ in range(HEAD_STEPS):
            head = descend(self.head_alone.loss, head, HEAD_RATE, batch).trainable
        return head["weights"]

    @property
    def head_alone(self) -> Network:
        """The network's head, as a network on features."""
        return replace(self.network, input_shape=(self.network.feature_size,), depth=0, blocks=())

    def episodes(self, tasks: Sequence[Task], key: Key) -> Episodes:
        drawn = [
            task.episode(key / n, self.batch_size, self.outputs) for n, task in enumerate(tasks)
        ]
        supports, queries, _ = zip(*drawn, strict=True)
        return self.network.augment.episodes(
            Episodes(join_batches(supports), join_batches(queries)), key
        )

    def replay(
        self,
        tasks: Sequence[Task],
        among: Sequence[int],
        count: int,
        key: Key,
        chances: NDArray[np.float64] | None = None,
    ) -> Replay:
        """Draw `count` of the tasks whose places are `among`: uniformly, or by `chances`."""
        shares = None if chances is None else chances / chances.sum()
        picks = [among[n] for n in key.generator().choice(len(among), count, p=shares).tolist()]
        return Replay(picks, self.episodes([tasks[pick] for pick in picks], key))

    def replayed(
        self,
        objective: Objective,
        state: SharedStart,
        rate: Rates,
        tasks: Sequence[Task],
        steps: int,
        count: int,
        key: Key,
        chances: NDArray[np.float64] | None = None,
    ) -> tuple[SharedStart, Metrics]:
        """Steps on `objective(shared, heads, episodes)`, each for `count` tasks of the buffer."""
        shared, heads, metrics = state["shared"], list(state["heads"]), {}
        for step in range(steps):
            picks, episodes = self.replay(tasks, range(len(tasks)), count, key / step, chances)
            own = stack([heads[pick] for pick in picks])
            shared, metrics["loss"], adapted = self.network.descend(
                objective, shared, rate, own, episodes
            )
            store_heads(heads, picks, adapted)
        return {**state, "shared": shared, "heads": heads}, metrics

    def adapted_loss(
        self,
        weights: Weights,
        heads: Weights,
        episodes: Episodes,
        rate: float,
        steps: int,
        second_order: bool = False,
    ) -> Losses:
        """MAML's objective: the query loss after SGD on the support. Keeps the adapted `heads`."""
        adapted = inner_loop(
            self.network, weights | heads, episodes.support, rate, steps, second_order=second_order
        )
        kept = {name: adapted[name] for name in heads}
        return Losses(self.network.loss(adapted, episodes.query), kept=kept)

    def finetune(self, weights: Weights, task: Task, rate: float, key: Key) -> Weights:
        """Adam on all of the task's training images, at a rate that falls linearly to zero."""
        outputs = max(self.outputs, task.ways)  # an exported model may meet a wider task
        if len(weights.get("head.bias", ())) != outputs:
            weights = weights | self.network.new_head(key, outputs)
        state = trainable(weights)
        for step in range(self.finetune_steps):
            batch = self.sample(task, key / "finetune" / step, self.finetune_batch_size)
            batch = self.network.augment(batch, key / "augment" / step)
            decayed = rate * (1 - step / self.finetune_steps)
            state = self.network.descend(self.network.loss, state, decayed, batch).trainable
        return state["weights"]

    def predictor(self, weights: Weights, task: Task, key: Key) -> Predictor:
        images = self.sample(task, key / "statistics")
        predict = self.network.predictor(per_task(weights, 1), images.inputs)
        return lambda inputs: predict(inputs)[..., : task.ways]

    def finetuned(self, weights: Weights, task: Task, rate: float, key: Key) -> Predictor:
        """The last stage of every learner: fine-tune a copy, and predict with it."""
        return self.predictor(self.finetune(weights, task, rate, key), task, key)


def store_heads(heads: list[Weights], picks: Sequence[int], adapted: Weights) -> None:
    """Put each replayed task's adapted head back, so that it follows the changing body."""
    for n, pick in enumerate(picks):
        heads[pick] = {name: value[n].clone() for name, value in select(adapted, "head.").items()}

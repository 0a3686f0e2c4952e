"""OSML+, our own learner for streams. See docs/plus.md.

As in OSML, each task has a pathway of blocks, which is trained on the tasks that share it. But no
search picks it: tasks are grouped by how their images look, and each group has a pathway. That
learns all its group's classes as one wide task, in which a class is a direction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import mode
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from metatrail.algorithms.core import Batch, Key, Metrics, Predictor, Task, Weights
from metatrail.algorithms.cosine import class_logits, directions
from metatrail.algorithms.gradients import trainable
from metatrail.algorithms.online import task_clustering
from metatrail.algorithms.online.setup import Setup
from metatrail.algorithms.optimisers import Trainable, stepped
from metatrail.algorithms.options import Amount, Count, Rate, ReplaySteps, Share
from metatrail.algorithms.weights import per_task, without

CLASS_ROWS = 64  # a group's classes are padded to a multiple, so that recorded steps stay of use
IMPRINT_IMAGES = 128
PRIOR_IMAGES = 5  # what a shared label's earlier direction counts for, beside a new task's images


class Buffered(TypedDict):
    """A task that is kept for replay."""

    place: int  # in the stream
    signature: Tensor
    classes: Tensor  # a direction for each, in the features of its group's body


class Memory(TypedDict):
    bodies: list[Weights]  # by group: one block in each layer
    groups: list[int]  # of every task so far
    buffer: list[Buffered]


@dataclass(frozen=True, kw_only=True)
class OSMLPlus:
    setup: Setup
    beta3: Rate  # replay, falling to zero within each task; the rates are named as in OSML
    beta5: Rate  # fine-tune
    contrast: Rate  # multiplies the cosines
    meta_steps: ReplaySteps
    meta_batch: Count  # tasks in a step
    task_images: Count  # of each of them
    focus: Amount  # how much replay prefers tasks that look like the new one
    sharing: Share  # the part of a block's step that the other blocks of its layer take too
    most_blocks: Count  # in a layer; 1 turns growth off
    separation: Amount  # the silhouette at which a group splits
    buffer: Count  # the most tasks that are kept for replay
    finetune: bool  # needless where focused replay has already fitted the task

    def init(self, key: Key) -> Memory:
        return {"bodies": [self.setup.network.new_body(key)], "groups": [], "buffer": []}

    def learn(self, state: Memory, tasks: Sequence[Task], key: Key) -> tuple[Memory, Metrics]:
        state = self.regroup(self.admit(state, tasks, key), tasks, key / "regroup")
        state, metrics = self.replay(state, tasks, key) if self.meta_steps else (state, {})
        layers = range(self.setup.network.depth)
        counts = {f"blocks/layer{layer + 1}": len(state["bodies"]) for layer in layers}
        return state, {**metrics, **counts, "buffer": len(state["buffer"])}

    def admit(self, state: Memory, tasks: Sequence[Task], key: Key) -> Memory:
        """Keep the new task, in the group of its nearest. The oldest of the largest makes room."""
        buffer, groups = list(state["buffer"]), groups_of(state)
        if len(buffer) >= self.buffer:
            del buffer[groups.index(mode(groups))]
        signature = task_clustering.signature(self.setup, tasks[-1], key / "signature")
        group, classes = 0, self.setup.network.zeros(0)
        if buffer:
            apart = task_clustering.distances([*signatures(buffer), signature])
            nearest = buffer[int(apart[-1, :-1].argmin())]
            group, classes = state["groups"][nearest["place"]], nearest["classes"]
        buffer.append({"place": len(tasks) - 1, "signature": signature, "classes": classes})
        return {**state, "groups": [*state["groups"], group], "buffer": buffer}

    def regroup(self, state: Memory, tasks: Sequence[Task], key: Key) -> Memory:
        """Group the buffer anew. Each group goes on from the blocks that most of its tasks used.

        So a group that splits gets copies of its blocks, and of two that merge one set is dropped.
        """
        buffer, count = list(state["buffer"]), len(state["bodies"])
        apart = task_clustering.distances(signatures(buffer))
        now = task_clustering.grouped(apart, self.most_blocks, count, self.separation)
        moves = list(zip(groups_of(state), now, strict=True))
        parents = [mode(old for old, new in moves if new == n) for n in range(max(now) + 1)]
        bodies = [state["bodies"][parent] for parent in parents]

        # Tasks that have left the buffer follow most of their group.
        heirs = [mode([new for old, new in moves if old == n] or [0]) for n in range(count)]
        groups = [heirs[old] for old in state["groups"]]
        known = buffer[-1]["classes"] if self.setup.shared_head else None  # its nearest's
        for n, (kept, (old, new)) in enumerate(zip(state["buffer"], moves, strict=True)):
            groups[kept["place"]], task = new, tasks[kept["place"]]
            is_new, has_other_body = n == len(buffer) - 1, parents[new] != old
            if is_new or (has_other_body and len(task)):  # a shared model has no images
                buffer[n] = {**kept, "classes": self.imprint(bodies[new], task, known, key / n)}
        return {"bodies": bodies, "groups": groups, "buffer": buffer}

    @torch.no_grad()
    def imprint(self, body: Weights, task: Task, known: Tensor | None, key: Key) -> Tensor:
        """A first direction for each class: that of its images or, if few, a `known` one."""
        network = self.setup.network
        inputs, targets = self.setup.sample(task, key, IMPRINT_IMAGES)
        sums = (targets.mT @ directions(network.features(per_task(body, 1), inputs)))[0]
        if known is not None and known.shape == sums.shape:
            sums += PRIOR_IMAGES * normalize(known, dim=-1)
        # An output without images needs some direction too.
        return normalize(sums + network.uniform(key / "any", *sums.shape) / 100, dim=-1)

    def replay(self, state: Memory, tasks: Sequence[Task], key: Key) -> tuple[Memory, Metrics]:
        """Each step trains one pathway and its classes, on some tasks of its group."""
        bodies, buffer, groups = state["bodies"], list(state["buffer"]), np.array(groups_of(state))
        members = [np.flatnonzero(groups == n) for n in range(len(bodies))]
        chances = task_clustering.nearness(signatures(buffer)) ** self.focus
        owners = dict(enumerate(members))  # by group: the tasks whose classes it trains
        if self.setup.shared_head:  # the new task's classes stand for those of its whole group
            chances = chances * (groups == groups[-1])
            owners = {int(groups[-1]): members[groups[-1]][-1:]}
        learning = {}
        for group, own in owners.items():
            classes = self.table([buffer[n]["classes"] for n in own], key)
            learning[group] = trainable(bodies[group] | {"classes": classes})

        for step in range(self.meta_steps):
            random = (key / step).generator()
            group = int(random.choice(groups, p=chances / chances.sum()))
            among = chances[members[group]]
            picks = random.choice(len(among), self.meta_batch, p=among / among.sum()).tolist()
            drawn = [(n, tasks[buffer[members[group][n]]["place"]]) for n in picks]
            weights = learning[group]["weights"] | bodies[group]  # others' steps have moved it
            batch = self.pooled(drawn, len(weights["classes"]), key / step / "images")
            rate = self.beta3 * (1 - step / self.meta_steps)
            before: Trainable = {**learning[group], "weights": weights}
            learning[group], loss, _ = self.setup.network.descend(self.loss, before, rate, batch)
            bodies = self.spread(bodies, group, without(learning[group]["weights"], "classes"))

        for group, own in owners.items():
            by_task = learning[group]["weights"]["classes"].split(self.setup.outputs)
            for n, rows in zip(own, by_task, strict=False):
                buffer[n] = {**buffer[n], "classes": rows.clone()}
        return {**state, "bodies": bodies, "buffer": buffer}, {"loss": loss}

    def table(self, classes: list[Tensor], key: Key) -> Tensor:
        """The classes of some tasks, padded with classes to which no image belongs."""
        rows = torch.cat(classes)
        spare = 0 if self.setup.shared_head else -len(rows) % CLASS_ROWS
        return torch.cat([rows, self.setup.network.uniform(key / "spare", spare, rows.shape[1])])

    def pooled(self, drawn: list[tuple[int, Task]], outputs: int, key: Key) -> Batch:
        """One batch of several tasks, each given with its place in the group's table of classes."""
        parts = []
        for n, (place, task) in enumerate(drawn):
            if not self.setup.shared_head:
                task = replace(task, labels=task.labels + place * self.setup.outputs)
            few = len(task) < self.task_images
            positions = (key / n).generator().choice(len(task), self.task_images, replace=few)
            parts.append(task.take(positions, outputs))
        batch = Batch(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))
        return self.setup.network.augment(batch, key)

    def loss(self, weights: Weights, batch: Batch) -> Tensor:
        network = self.setup.network
        units = directions(network.features(weights, batch.inputs))
        return network.error(class_logits(units, weights["classes"], self.contrast), batch.targets)

    def spread(self, bodies: list[Weights], group: int, moved: Weights) -> list[Weights]:
        """One group's step, and a part of it for the others: alone, each sees too few images."""
        step = {name: value - bodies[group][name] for name, value in moved.items()}
        return [
            moved if n == group else stepped(body, step, -self.sharing)
            for n, body in enumerate(bodies)
        ]

    def adapt(self, state: Memory, task: Task, key: Key) -> Predictor:
        return self.recall(state, task, len(state["groups"]) - 1, key)

    def recall(self, state: Memory, task: Task, place: int, key: Key) -> Predictor:
        body = state["bodies"][state["groups"][place]]
        kept = [each["classes"] for each in state["buffer"] if each["place"] == place]
        classes = kept[0] if kept else self.imprint(body, task, None, key)
        with torch.no_grad():
            inputs = self.setup.sample(task, key / "statistics").inputs
            features = self.setup.network.features(per_task(body, 1), inputs)[0]
        # The linear head that gives the same labels, and for a typical image the same logits.
        centre = features.mean(0)
        length = (features - centre).norm(dim=-1).mean().clamp(min=1e-3)
        head = normalize(classes, dim=-1) * self.contrast / length
        weights = body | {"head.weight": head, "head.bias": -head @ centre}
        if self.finetune or not self.meta_steps:
            return self.setup.finetuned(weights, task, self.beta5, key)
        return self.setup.predictor(weights, task, key)

    def pathways(self, state: Memory) -> list[list[int]]:
        return [[group] * self.setup.network.depth for group in state["groups"]]

    def buffered(self, state: Memory) -> list[int]:
        return [kept["place"] for kept in state["buffer"]]

    def for_sharing(self, state: Memory) -> Memory:
        shareable = task_clustering.shareable(self.setup, signatures(state["buffer"]))
        pairs = zip(state["buffer"], shareable, strict=True)
        return {**state, "buffer": [{**kept, "signature": signature} for kept, signature in pairs]}


def groups_of(state: Memory) -> list[int]:
    """Of the tasks in the buffer."""
    return [state["groups"][kept["place"]] for kept in state["buffer"]]


def signatures(buffer: list[Buffered]) -> list[Tensor]:
    return [kept["signature"] for kept in buffer]

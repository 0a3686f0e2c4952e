"""OSML+, our own learner for streams. See docs/plus.md.

As in OSML, each task has a pathway of blocks, which is trained on the tasks that share it. But no
search picks it: tasks are grouped by how their images look, and each group has a pathway. That
learns all its group's classes as one wide task, in which a class is a direction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import mode

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from metatrail.algorithms.core import Batch, Key, Metrics, Predictor, Rate, State, Task, Weights
from metatrail.algorithms.cosine import class_logits, directions
from metatrail.algorithms.gradients import descend, trainable
from metatrail.algorithms.networks import per_task, without
from metatrail.algorithms.online import kinship
from metatrail.algorithms.online.setup import Setup
from metatrail.algorithms.optimisers import stepped

BUFFER = ("places", "signatures", "classes")  # the state's lists with an entry for each kept task
CLASS_ROWS = 64  # a group's classes are padded to a multiple, so that recorded steps stay of use
IMPRINT_IMAGES = 128
PRIOR_IMAGES = 5  # what a shared label's earlier direction counts for, beside a new task's images


@dataclass(frozen=True)
class OSMLPlus:
    setup: Setup
    beta3: Rate  # replay, falling to zero within each task; the rates are named as in OSML
    beta5: Rate  # fine-tune
    contrast: Rate  # multiplies the cosines
    meta_steps: int
    meta_batch: int  # tasks in a step
    task_images: int  # of each of them
    focus: float  # how much replay prefers tasks that look like the new one
    sharing: float  # the part of a block's step that the other blocks of its layer take too
    most_blocks: int  # in a layer; 1 turns growth off
    separation: float  # the silhouette at which a group splits
    buffer: int  # the most tasks that are kept for replay
    finetune: bool = True  # needless where focused replay has already fitted the task

    def __post_init__(self) -> None:
        if self.sharing > 1:
            raise ValueError(f"sharing is a part of a step, so 1 at most, not {self.sharing}.")

    def init(self, key: Key) -> State:
        return {"bodies": [self.setup.network.new_body(key)], "groups": []} | {
            name: [] for name in BUFFER
        }

    def learn(self, state: State, tasks: Sequence[Task], key: Key) -> tuple[State, Metrics]:
        state = self.regroup(self.admit(state, tasks, key), tasks, key / "regroup")
        state, metrics = self.replay(state, tasks, key) if self.meta_steps else (state, {})
        layers = range(self.setup.network.depth)
        counts = {f"blocks/layer{layer + 1}": len(state["bodies"]) for layer in layers}
        return state, {**metrics, **counts, "buffer": len(state["places"])}

    def admit(self, state: State, tasks: Sequence[Task], key: Key) -> State:
        """Keep the new task, if need be in place of the oldest one of the largest group."""
        kept = {name: list(state[name]) for name in BUFFER}
        if len(kept["places"]) >= self.buffer:
            groups = [state["groups"][place] for place in kept["places"]]
            for entries in kept.values():
                del entries[groups.index(mode(groups))]
        kept["places"].append(len(tasks) - 1)
        kept["signatures"].append(kinship.signature(self.setup, tasks[-1], key / "signature"))
        kept["classes"].append(None)
        return {**state, **kept}

    def regroup(self, state: State, tasks: Sequence[Task], key: Key) -> State:
        """Group the buffer anew. Each group goes on from the blocks that most of its tasks used.

        So a group that splits gets copies of its blocks, and of two that merge one set is dropped.
        """
        places, count = state["places"], len(state["bodies"])
        apart = kinship.distances(state["signatures"])
        now = kinship.grouped(apart, self.most_blocks, count, self.separation)
        was = [state["groups"][place] for place in places[:-1]]
        nearest = int(apart[-1, :-1].argmin()) if was else 0
        moves = list(zip([*was, was[nearest] if was else 0], now, strict=True))
        parents = [mode(old for old, new in moves if new == n) for n in range(max(now) + 1)]
        bodies = [state["bodies"][parent] for parent in parents]

        # Tasks that have left the buffer follow most of their group.
        heirs = [mode([new for old, new in moves if old == n] or [0]) for n in range(count)]
        groups, classes = [*(heirs[old] for old in state["groups"]), 0], list(state["classes"])
        known = classes[nearest] if self.setup.shared_head else None
        for n, (place, (old, new)) in enumerate(zip(places, moves, strict=True)):
            groups[place] = new
            outdated = parents[new] != old and len(tasks[place])  # a shared model has no images
            if classes[n] is None or outdated:
                classes[n] = self.imprint(bodies[new], tasks[place], known, key / n)
        return {**state, "bodies": bodies, "groups": groups, "classes": classes}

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

    def replay(self, state: State, tasks: Sequence[Task], key: Key) -> tuple[State, Metrics]:
        """Each step trains one pathway and its classes, on some tasks of its group."""
        groups = np.array([state["groups"][place] for place in state["places"]])
        members = [np.flatnonzero(groups == n) for n in range(len(state["bodies"]))]
        chances = kinship.nearness(kinship.distances(state["signatures"])) ** self.focus
        owners = dict(enumerate(members))  # by group: the tasks whose classes it trains
        if self.setup.shared_head:  # the new task's classes stand for those of its whole group
            chances, owners = (
                chances * (groups == groups[-1]),
                {groups[-1]: members[groups[-1]][-1:]},
            )
        bodies, classes = list(state["bodies"]), list(state["classes"])
        learning = {
            group: trainable(
                bodies[group] | {"classes": self.table([classes[n] for n in own], key)}
            )
            for group, own in owners.items()
        }
        for step in range(self.meta_steps):
            random = (key / step).generator()
            group = random.choice(groups, p=chances / chances.sum())
            among = chances[members[group]]
            picks = random.choice(len(among), self.meta_batch, p=among / among.sum())
            drawn = [(n, tasks[state["places"][members[group][n]]]) for n in picks]
            weights = learning[group]["weights"] | bodies[group]
            learning[group], loss, _ = descend(
                self.loss,
                {**learning[group], "weights": weights},
                self.beta3 * (1 - step / self.meta_steps),
                self.pooled(drawn, len(weights["classes"]), key / step / "images"),
                by=self.setup.network.optimiser,
            )
            bodies = self.spread(bodies, group, without(learning[group]["weights"], "classes"))

        for group, own in owners.items():
            by_task = learning[group]["weights"]["classes"].split(self.setup.outputs)
            for n, rows in zip(own, by_task, strict=False):
                classes[n] = rows.clone()
        return {**state, "bodies": bodies, "classes": classes}, {"loss": loss}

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

    def adapt(self, state: State, task: Task, key: Key) -> Predictor:
        return self.recall(state, task, len(state["groups"]) - 1, key)

    def recall(self, state: State, task: Task, place: int, key: Key) -> Predictor:
        body = state["bodies"][state["groups"][place]]
        if place in state["places"]:
            classes = state["classes"][state["places"].index(place)]
        else:  # it has left the buffer, and its directions with it
            classes = self.imprint(body, task, None, key)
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

    def pathways(self, state: State) -> list[list[int]]:
        return [[group] * self.setup.network.depth for group in state["groups"]]

    def buffered(self, state: State) -> list[int]:
        return list(state["places"])

    def for_sharing(self, state: State) -> State:
        return state | {"signatures": kinship.shareable(self.setup, state["signatures"])}

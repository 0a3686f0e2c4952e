"""The tasks of an online stream, for one seed."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from metatrail.algorithms.core import HostPool, Key, Task
from metatrail.datasets.resolve import grouped, task_sizes
from metatrail.datasets.sampling.pools import pool
from metatrail.datasets.specs import DataSpec, Split
from metatrail.datasets.types import Data, ImageClass


class ScoredTask(NamedTuple):
    train: Task
    held_out: Task
    domain: str  # empty when the stream has only one
    name: str


def stream(data: Data, spec: DataSpec, seed: int, split: Split, device: str) -> list[ScoredTask]:
    """The seed cuts classes into tasks, orders them and draws the `samples`.

    It has no say in which images are held out. Validation images are never trained on in a
    search, so there a task with fewer than `samples` other images trains on those it has.
    """
    key, inputs = Key((seed, "stream")), pool(data, device)
    several_domains = len({each.domain for each in data.classes}) > 1
    scored = []
    for index, classes in enumerate(task_classes(data, spec, key)):
        if split == "test":
            train = [[*each.train, *each.validation] for each in classes]
            held_out = [each.test for each in classes]
        else:
            train = [list(each.train) for each in classes]
            held_out = [each.validation for each in classes]
        scored.append(
            ScoredTask(
                _task(inputs, train, key / index / "train", spec.samples),
                _task(inputs, held_out, key / index / "held out", None),
                classes[0].domain if several_domains else "",
                classes[0].task or ", ".join(each.name for each in classes),
            )
        )
    return scored


def task_classes(data: Data, spec: DataSpec, key: Key) -> list[list[ImageClass[int]]]:
    """The classes of each task, in label order."""
    assert spec.ways is not None, "the spec comes from a survey"
    random, tasks = (key / "cut").generator(), []
    for group in grouped(data.classes):
        if data.shared_labels:
            tasks.append(sorted(group, key=lambda each: each.name))
            continue
        classes = [group[index] for index in random.permutation(len(group))]
        for size in task_sizes(len(classes), spec.ways):
            tasks.append(classes[:size])
            classes = classes[size:]
    if not data.ordered:
        tasks = [tasks[index] for index in (key / "order").generator().permutation(len(tasks))]
    return (in_turn(tasks, spec.in_turn) if spec.in_turn else tasks)[: spec.tasks]


def in_turn(tasks: list[list[ImageClass[int]]], length: int) -> list[list[ImageClass[int]]]:
    """Runs of `length` tasks of one domain. The domains keep the order in which they first came."""
    seen: Counter[str] = Counter()
    places = []
    for domain in (classes[0].domain for classes in tasks):
        seen[domain] += 1
        places.append(((seen[domain] - 1) // length, list(seen).index(domain)))
    return [tasks[index] for index in sorted(range(len(tasks)), key=places.__getitem__)]


def _task(
    inputs: Tensor | HostPool, by_label: Sequence[Sequence[int]], key: Key, most: int | None
) -> Task:
    random = key.generator()
    rows: NDArray[np.int64] = np.concatenate(by_label, dtype=np.int64)
    labels = np.repeat(np.arange(len(by_label)), [len(members) for members in by_label])
    # Classes take turns, so any prefix is balanced and lies within every longer one.
    turn = np.concatenate([random.permutation(len(members)) for members in by_label])
    chosen = random.permutation(np.lexsort((random.random(len(rows)), turn))[:most])
    return Task(inputs, rows[chosen], labels[chosen], len(by_label))

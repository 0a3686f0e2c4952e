"""What learners, data and the trial loop agree on: keys, batches, tasks and the learner."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metatrail.algorithms.options import Rate as Rate  # learners import it from here

MOST_BATCHES = 32  # of `Task.even_batches`; more cost time and change little

Weights = dict[str, Tensor]
"""Tensors by name, such as `0.weight` or `head.bias`."""

State = Any
"""Dicts and lists of tensors and plain numbers. The trial loop saves and restores it."""

Metrics = Mapping[str, Tensor | float]
"""Numbers for the learning curve. Tensors are read only when a point is recorded."""

Predictor = Callable[[Tensor], Tensor]
"""Inputs `[tasks, n, ...]` to logits or regression values `[tasks, n, outputs]`."""


@dataclass(frozen=True)
class Key:
    """A source of randomness named by its path, such as (seed, step, purpose).

    Nothing is consumed by drawing from it, so a resumed run has no generator to restore.
    """

    path: tuple[int | str, ...]

    def __truediv__(self, part: int | str) -> "Key":
        return Key((*self.path, part))

    def generator(self) -> np.random.Generator:
        digest = hashlib.blake2b("/".join(map(str, self.path)).encode(), digest_size=16).digest()
        return np.random.default_rng(int.from_bytes(digest))


def generators_restored() -> AbstractContextManager[Any]:
    """Afterwards, PyTorch's generators are as if nothing had been drawn."""
    cards = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    restoring: AbstractContextManager[Any] = torch.random.fork_rng(cards, device_type="cuda")
    return restoring


@contextmanager
def seeded(key: Key) -> Iterator[None]:
    """Within, PyTorch's own randomness follows the key: that of a user's dropout, say."""
    seed = int((key / "torch").generator().integers(2**63))
    with generators_restored():
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        yield


class Batch(NamedTuple):
    """Examples of several tasks."""

    inputs: Tensor  # [tasks, n, height, width, channels] in 0..1, or [tasks, n, features]
    targets: Tensor  # [tasks, n, outputs]: one-hot labels or regression values

    @property
    def outputs(self) -> int:
        return self.targets.shape[-1]


class Episodes(NamedTuple):
    """Support and query examples of several tasks.

    Few-shot training episodes list their images label by label, so that a prefix is a sub-task.
    """

    support: Batch
    query: Batch
    classes: Tensor | None = None  # [tasks, ways]: the training class behind each label

    def whole(self) -> Batch:
        """Each task's support and query together."""
        return Batch(*(torch.cat(both, 1) for both in zip(self.support, self.query, strict=True)))

    def pooled(self, classes: int) -> Batch:
        """All examples as one task, labelled by which of the training `classes` they belong to."""
        inputs, targets = self.whole()
        if self.classes is not None:
            labels = self.classes.gather(1, targets.argmax(-1))
            everyone = torch.arange(classes, device=labels.device)
            targets = (labels[..., None] == everyone).to(inputs.dtype)
        return Batch(inputs.flatten(0, 1)[None], targets.flatten(0, 1)[None])


def to_inputs(stored: Tensor) -> Tensor:
    """Network inputs from stored rows, which are uint8 pixels or floating-point features."""
    inputs = stored.to(torch.get_default_dtype())
    return inputs.div_(255) if stored.dtype == torch.uint8 else inputs


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Send a small array without waiting for the work that is queued on a GPU."""
    return torch.from_numpy(array).to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class HostPool:
    """Stored rows that are too many to copy. Those that a step needs are gathered on the host."""

    rows: Any  # indexed like a NumPy array
    device: torch.device

    def __getitem__(self, rows: int | NDArray[np.int64]) -> Tensor:
        stored = torch.from_numpy(self.rows[np.asarray(rows)])
        if self.device.type == "cuda":
            stored = stored.pin_memory()  # so that the host gathers on while the card is at work
        return stored.to(self.device, non_blocking=True)


def gathered(pool: Tensor | HostPool, rows: NDArray[np.int64]) -> Tensor:
    if isinstance(pool, HostPool):
        return to_inputs(pool[rows])
    return to_inputs(pool.index_select(0, to_device(rows, pool.device)))


@dataclass(frozen=True, eq=False)
class Task:
    """The training images of one classification task, as references into a shared pool."""

    pool: Tensor | HostPool  # [images, ...]: never written to
    rows: NDArray[np.int64]
    labels: NDArray[np.int64]  # 0 to ways - 1, one for each row
    ways: int
    domain: str | None = None  # told to an oracle, and to no other learner

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _by_label(self) -> list[NDArray[np.intp]]:
        return [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]

    def turns(self) -> NDArray[np.intp]:
        """For each image, how many of its class come before it."""
        turns = np.empty(len(self), np.intp)
        for members in self._by_label:
            turns[members] = np.arange(len(members))
        return turns

    def subset(self, positions: NDArray[Any]) -> "Task":
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def first(self, size: int) -> "Task":
        """At most `size` images. Classes take turns, so a small one keeps its share."""
        return self.subset(np.argsort(self.turns(), kind="stable")[:size])

    def take(self, positions: NDArray[np.intp], outputs: int | None = None) -> Batch:
        """A batch of this one task. `outputs` pads the labels, for tasks batched together."""
        device = self.pool.device
        inputs = gathered(self.pool, self.rows[positions])
        labels = to_device(self.labels[positions], device)
        targets = labels[:, None] == torch.arange(outputs or self.ways, device=device)
        return Batch(inputs[None], targets[None].to(inputs.dtype))

    def balanced(self, key: Key, size: int, parts: int = 1) -> list[NDArray[np.intp]]:
        """Positions of `parts` class-balanced minibatches that have no image in common.

        A class with too few images repeats them within a part; with one image, across parts too.
        """
        random = key.generator()
        each = -(-size // len(self._by_label))
        columns = []
        for label in random.permutation(len(self._by_label))[:size]:
            members = self._by_label[label]
            drawn = random.choice(members, min(len(members), each * parts), replace=False)
            shares = [drawn[part % len(drawn) :: parts] for part in range(parts)]
            columns.append([share[np.arange(each) % len(share)] for share in shares])
        return list(np.array(columns).transpose(1, 2, 0).reshape(parts, -1)[:, :size])

    def even_batches(self, most_shots: int | None = None) -> list[NDArray[np.intp]]:
        """Positions with equally many distinct images of each class; a larger one's take turns.

        A fit to all images at once favours large classes, even if the small ones are repeated.
        The mean of fits to these batches does not.
        """
        sizes = list(map(len, self._by_label))
        shots = min(*sizes, most_shots or len(self))
        count = -(-max(sizes) // shots)
        turns = np.linspace(0, count, min(count, MOST_BATCHES), endpoint=False, dtype=int) * shots
        return [
            np.concatenate([own[(turn + np.arange(shots)) % len(own)] for own in self._by_label])
            for turn in turns
        ]

    def episode(self, key: Key, size: int, outputs: int | None = None) -> Episodes:
        """Disjoint support and query minibatches of `size` images each."""
        support, query = self.balanced(key, size, parts=2)
        return Episodes(self.take(support, outputs), self.take(query, outputs))


def join_batches(batches: Sequence[Batch]) -> Batch:
    """Batches of equal shape, along the task axis."""
    return Batch(*(torch.cat(tensors) for tensors in zip(*batches, strict=True)))


class Learner[Lesson, Examples](Protocol):
    """A frozen dataclass of settings with three methods, which leave the given state as it is."""

    def init(self, key: Key) -> State:
        """The state before any learning."""

    def learn(self, state: State, lesson: Lesson, key: Key) -> tuple[State, Metrics]:
        """One step: a meta-batch of episodes, or the stream so far, which ends in the new task."""

    def adapt(self, state: State, examples: Examples, key: Key) -> Predictor:
        """Fit labelled examples. Test inputs go to the predictor, so they cannot steer the fit."""


def can_recall(learner: object) -> bool:
    """Whether it has `recall(state, task, place, key)`: `adapt` for the task at an earlier place in
    the stream, with that task's head and pathway. One that predates its `adapt` does not count."""
    defined = (vars(each).keys() & {"adapt", "recall"} for each in type(learner).__mro__)
    return "recall" in next(filter(None, defined))


@runtime_checkable
class HasPathways(Protocol):
    """A learner with a block graph, which the report then draws."""

    def pathways(self, state: State) -> list[list[int]]:
        """For each task so far, the block that it uses in each layer."""


@runtime_checkable
class HasBuffer(Protocol):
    """A learner that replays only some tasks, so that an export need not carry the others."""

    def buffered(self, state: State) -> list[int]:
        """The places in the stream of the tasks that it may still replay."""

    def for_sharing(self, state: State) -> State:
        """The state with nothing from which a buffered image could be made out."""

"""Few-shot episodes, drawn from a key."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from metatrail.algorithms.core import Batch, Episodes, Key, gathered, to_device
from metatrail.datasets.sampling.pools import pool
from metatrail.datasets.sources import regression
from metatrail.datasets.specs import DataSpec, Shape, Split
from metatrail.datasets.types import Data, ImageClass

Indices = NDArray[np.int64]


class Sampler(Protocol):
    def training(self, key: Key, tasks: int) -> Episodes:
        """A meta-batch of the training shape, listed label by label."""

    def held_out(self, split: Split, key: Key, shape: Shape, episodes: range) -> Episodes:
        """Episodes on unseen classes. Each depends on the key and its number alone."""

    def gallery(self, key: Key, ways: int, shots: int) -> Batch:
        """One task of test classes to look at, with fewer ways or shots if the data has no more."""


def sampler(data: Data, spec: DataSpec, device: str) -> Sampler:
    assert spec.ways and spec.shots and spec.queries, "the spec comes from a survey"
    shape = Shape(spec.ways, spec.shots)
    if data.regression:
        return RegressionSampler(shape, spec.queries, device)
    table = AlphabetTable if spec.within_alphabet else ClassTable
    return ImageSampler(data, shape, spec.queries, device, table)


def largest_alphabet(data: Data) -> int:
    """The most ways of a test episode within one alphabet; 0 if the classes have no alphabets."""
    sizes = Counter(each.domain for each in data.classes if each.test and each.domain)
    return max(sizes.values(), default=0)


class ClassTable:
    """The rows of one split's classes, end to end.

    Where images come in groups, an episode takes at most one of each group in a class.
    """

    def __init__(
        self, classes: Sequence[ImageClass[int]], part: int, groups: Sequence[int]
    ) -> None:
        own = [each for each in classes if each.parts[part]]
        self.rows = np.concatenate([each.parts[part] for each in own], dtype=np.int64)
        self.counts = np.array([len(each.parts[part]) for each in own])
        alphabets = [f"{each.domain} {each.transform}" for each in own]  # a turned one is another
        self.alphabets = np.unique(alphabets, return_inverse=True)[1]
        self.group_starts: Indices | None = None
        if groups:
            owners = np.repeat(np.arange(len(own)), self.counts)
            keys = owners * len(groups) + np.array(groups)[self.rows]
            self.rows = self.rows[keys.argsort(kind="stable")]
            distinct, sizes = np.unique(keys, return_counts=True)
            self.counts = np.bincount(distinct // len(groups))
            self.group_starts = np.append(0, sizes.cumsum())
        self.starts = self.counts.cumsum() - self.counts

    def choose(self, random: np.random.Generator, ways: int) -> Indices:
        """Distinct classes in random order, which is that of their labels."""
        return random.choice(len(self.counts), ways, replace=False)

    def members(self, classes: Indices, uniform: NDArray[np.float64]) -> Indices:
        """Distinct rows `[tasks, ways, n]` of each class, from noise `[tasks, 2, ways, n]`.

        Floyd's sampling costs the same however large a class is. Its order is not random, so
        the second half of the noise shuffles it.
        """
        n = uniform.shape[-1]
        last = self.counts[classes][..., None] - n + np.arange(n)
        if last.min() < 0:
            raise ValueError(f"a class has fewer than {n} images")
        chosen = (uniform[:, 0] * (last + 1)).astype(np.int64)
        for i in range(1, n):
            taken = (chosen[..., :i] == chosen[..., i, None]).any(-1)
            chosen[..., i] = np.where(taken, last[..., i], chosen[..., i])
        chosen = np.take_along_axis(chosen, uniform[:, 1].argsort(-1), -1)
        places = self.starts[classes][..., None] + chosen
        if self.group_starts is not None:  # the noise's far digits have decided nothing so far
            first, end = self.group_starts[places], self.group_starts[places + 1]
            places = first + (uniform[:, 1] * 2**24 % 1 * (end - first)).astype(np.int64)
        rows: Indices = self.rows[places]
        return rows


class AlphabetTable(ClassTable):
    """Draws an episode's classes from one alphabet, as Lake et al. (2015) do. That is harder."""

    def choose(self, random: np.random.Generator, ways: int) -> Indices:
        alphabet = random.choice(np.flatnonzero(np.bincount(self.alphabets) >= ways))
        return random.choice(np.flatnonzero(self.alphabets == alphabet), ways, replace=False)


class ImageSampler:
    def __init__(
        self, data: Data, shape: Shape, queries: int, device: str, table: type[ClassTable]
    ) -> None:
        self.shape, self.queries = shape, queries
        self.pool = pool(data, device)
        self.tables = {
            name: table(data.classes, part, data.groups)
            for part, name in enumerate(("train", "validation", "test"))
        }

    def training(self, key: Key, tasks: int) -> Episodes:
        random, table, (ways, shots) = key.generator(), self.tables["train"], self.shape
        classes = np.stack([table.choose(random, ways) for _ in range(tasks)])
        rows = table.members(classes, random.random((tasks, 2, ways, shots + self.queries)))
        support, query = self._batch(rows[..., :shots]), self._batch(rows[..., shots:])
        return Episodes(support, query, to_device(classes, self.pool.device))

    def held_out(self, split: Split, key: Key, shape: Shape, episodes: range) -> Episodes:
        table, (ways, shots) = self.tables[split], shape
        randoms = [(key / split / episode).generator() for episode in episodes]
        classes = np.stack([table.choose(random, ways) for random in randoms])
        uniform = np.stack([random.random((2, ways, shots + self.queries)) for random in randoms])
        order = np.stack([random.permutation(ways * self.queries) for random in randoms])
        rows = table.members(classes, uniform)
        return Episodes(self._batch(rows[..., :shots]), self._batch(rows[..., shots:], order))

    def gallery(self, key: Key, ways: int, shots: int) -> Batch:
        random, table = key.generator(), self.tables["test"]
        classes = table.choose(random, min(ways, len(table.counts)))
        each = min(shots, int(table.counts[classes].min()))
        return self._batch(table.members(classes[None], random.random((1, 2, len(classes), each))))

    def images_in(self, shape: Shape) -> int:
        return shape.ways * (shape.shots + self.queries)

    def of_features(self, split: Split, features: torch.Tensor) -> "ImageSampler":
        """The split's episodes, with `features` in place of the images in its table's rows."""
        sampler, table = copy.copy(self), copy.copy(self.tables[split])
        table.rows = np.arange(len(features))
        sampler.pool, sampler.tables = features, {split: table}
        return sampler

    def _batch(self, rows: Indices, order: Indices | None = None) -> Batch:
        tasks, ways, each = rows.shape
        device = self.pool.device
        if order is None:
            order = np.tile(np.arange(ways * each), (tasks, 1))
        picked = np.take_along_axis(rows.reshape(tasks, -1), order, 1)
        inputs = gathered(self.pool, picked.ravel())
        targets = to_device(order // each, device)[..., None] == torch.arange(ways, device=device)
        return Batch(inputs.unflatten(0, (tasks, -1)), targets.to(inputs.dtype))


class RegressionSampler:
    def __init__(self, shape: Shape, queries: int, device: str) -> None:
        self.shape, self.queries, self.device = shape, queries, torch.device(device)

    def training(self, key: Key, tasks: int) -> Episodes:
        ways, shots = self.shape
        return self._episodes(*regression.draw(key.generator(), tasks, shots + self.queries, ways))

    def held_out(self, split: Split, key: Key, shape: Shape, episodes: range) -> Episodes:
        drawn = [
            regression.draw(
                (key / split / i).generator(), 1, shape.shots + self.queries, shape.ways
            )
            for i in episodes
        ]
        return self._episodes(*map(np.concatenate, zip(*drawn, strict=True)))

    def gallery(self, key: Key, ways: int, shots: int) -> Batch:
        return self.held_out("test", key, Shape(ways, shots), range(1)).support

    def _episodes(self, *arrays: NDArray[np.float64]) -> Episodes:
        both = [torch.from_numpy(array).to(torch.get_default_dtype()) for array in arrays]

        def batch(points: slice) -> Batch:
            parts = (tensor[:, points].contiguous() for tensor in both)
            return Batch(*(part.to(self.device, non_blocking=True) for part in parts))

        return Episodes(batch(slice(-self.queries)), batch(slice(-self.queries, None)))

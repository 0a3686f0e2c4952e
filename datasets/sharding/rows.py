"""A data set's rows, which lie in many mapped shards, indexed like one array."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets.sharding import shard_files


@dataclass(frozen=True, eq=False)
class ShardedRows:
    """All processes of a node share its pages, and the system keeps as many as it has room for."""

    places: shard_files.Places
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.places.file_of)

    def __getitem__(self, rows: Any, /) -> NDArray[Any]:
        """A copy, for an index along the first axis."""
        files, positions, maps = self.places.file_of[rows], self.places.position[rows], self._maps
        found = np.empty((files.size, *self.row_shape), self.dtype)
        pairs = zip(files.ravel().tolist(), positions.ravel().tolist(), strict=True)
        for index, (file, position) in enumerate(pairs):
            found[index] = maps[file][position]
        return found.reshape(*files.shape, *self.row_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the maps."""
        return ShardedRows, (self.places, self.row_shape, self.dtype)

    @cached_property
    def _maps(self) -> list[NDArray[Any]]:
        columns = (shard_files.read(path, "row") for path in self.places.files)
        return [each.view(self.dtype).reshape(-1, *self.row_shape) for each in columns]

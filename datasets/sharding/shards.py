"""A data set's decoded rows in the cache: which are there, and how to add the rest.

The shards of one preprocessing share a folder, whichever data set they were made for. So an image
is decoded once, however its collection grows, shrinks or moves. The folder's name also covers the
code that decodes. A user's own images have thumbnails too, by which near-copies are found.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets.cache import locked
from metatrail.datasets.files import inventory
from metatrail.datasets.files.images import Preprocessing, unreadable
from metatrail.datasets.files.similarity import THUMBNAIL, Thumbnails
from metatrail.datasets.sharding import shard_files
from metatrail.datasets.sharding.batches import Decoder, Work, in_this_process, keys_of
from metatrail.datasets.sharding.decoding import DecodeJob, decode
from metatrail.datasets.sharding.rows import ShardedRows
from metatrail.datasets.sharding.shard_files import Keys, Places
from metatrail.datasets.source_hash import source_hash
from metatrail.datasets.specs import DataError

RECORD_BYTES = 24  # of a row's key and mark
FOLDERS = {"rows": ["key", "mark", "row"], "thumbnails": ["key", "thumbnail"]}


@dataclass(frozen=True, eq=False)
class Shards:
    key: str  # of all the rows, in their order
    recipe: str  # a hash of the preprocessing
    jobs: Sequence[DecodeJob]
    preprocessing: Preprocessing
    row_shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.bytes_of(self.jobs)

    def bytes_of(self, jobs: Sequence[DecodeJob]) -> int:
        row = RECORD_BYTES + math.prod(self.row_shape) * np.dtype(self.dtype).itemsize
        small = RECORD_BYTES + THUMBNAIL.itemsize if self.preprocessing.get("thumbnails") else 0
        return row * sum(len(job.transforms) for job in jobs) + small * len(jobs)

    def missing(self, cache: Path) -> list[DecodeJob]:
        return self._without_place(self._places(cache))

    def fill(
        self,
        cache: Path,
        decoder: Decoder = in_this_process,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        """Each shard is kept as it comes, so that an interruption loses only those under way."""
        with locked(cache / "shards" / self.key):  # another sweep may be decoding the same images
            if jobs := self.missing(cache):
                inventory.make_room(cache, self.bytes_of(jobs), "The decoded data")
                self._store(cache, jobs, decoder, on_progress)

    def load(self, cache: Path) -> tuple[ShardedRows, NDArray[np.uint64]]:
        """The rows and their marks."""
        places = self._places(cache)
        if places.file_of.min() < 0:
            self.fill(cache)
            places = self._places(cache)
        marks = shard_files.gather(places, "mark", np.dtype(np.uint64))
        return ShardedRows(places, self.row_shape, np.dtype(self.dtype)), marks

    def has_thumbnails(self, cache: Path) -> bool:
        return bool(self._places(cache, "thumbnails").file_of.min() >= 0)

    def thumbnails(self, cache: Path) -> Thumbnails:
        """Sharding leaves them behind. Failing that they are decoded here."""
        places = self._places(cache, "thumbnails")
        if jobs := [DecodeJob(job.picture, ()) for job in self._without_place(places)]:
            inventory.make_room(cache, self.bytes_of(jobs), "The thumbnails")
            self._store(cache, jobs, in_this_process, lambda done, total: None)
            places = self._places(cache, "thumbnails")
        return shard_files.gather(places, "thumbnail", THUMBNAIL)

    @cached_property
    def _keys(self) -> Keys:
        return keys_of(self.jobs)

    def _folder(self, cache: Path, kind: str) -> Path:
        return cache / "shards" / f"{kind}-{self.recipe[:16]}-{decoder_hash()}"

    def _places(self, cache: Path, kind: str = "rows") -> Places:
        return shard_files.locate(cache, self._folder(cache, kind), self._keys)

    def _without_place(self, places: Places) -> list[DecodeJob]:
        owners = np.repeat(np.arange(len(self.jobs)), [len(job.transforms) for job in self.jobs])
        return [self.jobs[job] for job in np.unique(owners[places.file_of < 0]).tolist()]

    def _store(
        self,
        cache: Path,
        jobs: Sequence[DecodeJob],
        decoder: Decoder,
        on_progress: Callable[[int, int], None],
    ) -> None:
        problems: list[str] = []
        done, total = 0, sum(len(job.transforms) for job in jobs)
        for table in decoder(Work(jobs, self.preprocessing)):
            if "changed" in table.column_names:
                changed = table["changed"][0].as_py().decode()
                raise DataError(f"{changed} changed while it was read. Run the command again.")
            if "problem" in table.column_names:
                problems += [each.decode() for each in table["problem"].to_pylist()]
                continue
            for kind, columns in FOLDERS.items():
                if columns[-1] in table.column_names:
                    shard_files.write(cache, self._folder(cache, kind), table.select(columns))
            done += len(table)
            on_progress(done, total)
        if problems:
            raise unreadable(problems)


@cache
def decoder_hash() -> str:
    return source_hash([decode.__module__])

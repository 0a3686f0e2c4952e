"""The cache of decoded rows: one file for each data set, named by its content.

A file holds the rows, then a mark for each row (see decoding.py), then a CRC-32 of both.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets.decoding import Decoded, Job
from metatrail.datasets.files import lock, replacing, require_room, stamp
from metatrail.datasets.images import Preprocessing, unreadable
from metatrail.datasets.specs import DataError

MARK_BYTES = 8
CRC_BYTES = 4


@dataclass(frozen=True)
class Shard:
    """What a shard holds and how to make it."""

    key: str
    jobs: Sequence[Job]
    preprocessing: Preprocessing
    shape: tuple[int, ...]  # the rows first
    dtype: str
    stamps: int  # of the image files, when they were surveyed

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def input_bytes(self) -> int:
        return self.shape[0] * self.row_bytes

    @property
    def file_bytes(self) -> int:
        return self.input_bytes + self.shape[0] * MARK_BYTES + CRC_BYTES

    def path(self, cache: Path) -> Path:
        return cache / "shards" / f"{self.key}.bin"

    def is_cached(self, cache: Path) -> bool:
        path = self.path(cache)
        whole = path.exists() and path.stat().st_size == self.file_bytes
        return whole and _is_sound(path, stamp(path))

    def load(self, cache: Path) -> tuple[NDArray[Any], NDArray[np.uint64]]:
        """The rows, mapped read-only, and their marks. Ray decodes them if the cache has none."""
        path = self.path(cache)
        if not self.is_cached(cache):
            with lock(path):
                if not self.is_cached(cache):  # another sweep may have made it while we waited
                    self.write(path, self.blocks())
        inputs = np.asarray(np.memmap(path, self.dtype, "r", shape=self.shape))
        return inputs, np.fromfile(path, np.uint64, self.shape[0], offset=self.input_bytes)

    def blocks(self) -> Iterable[tuple[int, Decoded]]:
        from metatrail.datasets.pipeline import decoded_blocks

        most_looks = max(len(job.looks) for job in self.jobs)
        return decoded_blocks(self.jobs, self.preprocessing, most_looks * self.row_bytes)

    def write(self, path: Path, blocks: Iterable[tuple[int, Decoded]]) -> None:
        """Put each block in its place, in whatever order they come."""
        require_room(path.parent, self.file_bytes, "The decoded data")
        first_row = [0, *accumulate(len(job.looks) for job in self.jobs)]
        problems: list[str] = []
        with replacing(path) as draft:
            with draft.open("wb") as file:
                file.truncate(self.file_bytes)
                for job, block in blocks:
                    problems += block.problems
                    file.seek(first_row[job] * self.row_bytes)
                    file.write(block.rows.data)
                    file.seek(self.input_bytes + first_row[job] * MARK_BYTES)
                    file.write(block.marks.data)
            if file_stamps(self.jobs) != self.stamps:  # the key may no longer fit the content
                raise DataError("Image files changed while they were read. Run the command again.")
            if problems:
                raise unreadable(problems)
            checksum, _ = _checksums(draft)
            with draft.open("r+b") as update:
                update.seek(self.file_bytes - CRC_BYTES)
                update.write(checksum)


def file_stamps(jobs: Sequence[Job]) -> int:
    crc = 0
    for path in dict.fromkeys(job.picture.path for job in jobs if not job.picture.pixels):
        with suppress(OSError):
            crc = zlib.crc32(stamp(path).encode(), crc)
    return crc


@lru_cache(maxsize=16)
def _is_sound(path: Path, _stamp: str) -> bool:
    computed, stored = _checksums(path)
    return computed == stored


def _checksums(path: Path) -> tuple[bytes, bytes]:
    """The CRC of a file's content, and the one at its end."""
    crc, left = 0, path.stat().st_size - CRC_BYTES
    with path.open("rb") as file:
        while chunk := file.read(min(left, 2**22)):
            crc, left = zlib.crc32(chunk, crc), left - len(chunk)
        return crc.to_bytes(CRC_BYTES), file.read()

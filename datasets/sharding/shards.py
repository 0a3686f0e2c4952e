"""The cache of decoded rows: one file for each data set, named by its content.

A file holds the rows, then a mark for each row (see decoding.py), then a CRC-32 of both.
The CRC also covers the code that decodes, so a shard that other code made is made again.
A user's own images have a second file, of thumbnails, by which near-copies are found.
"""

import math
import os
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets.cache import locked, replacing, require_room
from metatrail.datasets.files.archives import stamp
from metatrail.datasets.files.images import Preprocessing, unreadable
from metatrail.datasets.files.similarity import THUMBNAIL, Thumbnails
from metatrail.datasets.sharding.decoding import BATCH, Decoded, DecodeJob, decode
from metatrail.datasets.source_hash import source_hash
from metatrail.datasets.specs import DataError

MARK_BYTES = 8
CRC_BYTES = 4


@dataclass(frozen=True)
class Shard:
    """What a shard holds and how to make it."""

    key: str
    jobs: Sequence[DecodeJob]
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
            with locked(path):
                if not self.is_cached(cache):  # another sweep may have made it while we waited
                    self.write(path, self.blocks())
        inputs = np.asarray(np.memmap(path, self.dtype, "r", shape=self.shape))
        return inputs, np.fromfile(path, np.uint64, self.shape[0], offset=self.input_bytes)

    def cached_thumbnails(self, cache: Path) -> Thumbnails | None:
        with suppress(OSError, ValueError, EOFError):
            found: Thumbnails = np.load(_thumbnail_file(self.path(cache)), mmap_mode="r")
            return found
        return None

    def thumbnails(self, cache: Path) -> Thumbnails:
        """Sharding leaves them behind. Failing that they are decoded here, without Ray."""
        if (found := self.cached_thumbnails(cache)) is not None:
            return found
        jobs = [DecodeJob(job.picture, transforms=()) for job in self.jobs]
        batches = [jobs[start : start + BATCH] for start in range(0, len(jobs), BATCH)]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            blocks = list(pool.map(lambda batch: decode(batch, self.preprocessing), batches))
        self._refuse_faults([problem for block in blocks for problem in block.problems])
        found = np.concatenate([block.thumbnails for block in blocks])
        with locked(self.path(cache)):
            _save_thumbnails(self.path(cache), found)
        return found

    def blocks(self) -> Iterable[tuple[int, Decoded]]:
        from metatrail.datasets.sharding.pipeline import decoded_blocks

        most_transforms = max(len(job.transforms) for job in self.jobs)
        return decoded_blocks(self.jobs, self.preprocessing, most_transforms * self.row_bytes)

    def write(self, path: Path, blocks: Iterable[tuple[int, Decoded]]) -> None:
        """Put each block in its place, in whatever order they come."""
        require_room(path.parent, self.file_bytes, "The decoded data")
        first_row = [0, *accumulate(len(job.transforms) for job in self.jobs)]
        problems: list[str] = []
        wanted = self.preprocessing.get("thumbnails", False)
        thumbnails = np.empty(len(self.jobs) if wanted else 0, THUMBNAIL)
        with replacing(path) as draft:
            with draft.open("wb") as file:
                file.truncate(self.file_bytes)
                for job, block in blocks:
                    problems += block.problems
                    thumbnails[job : job + len(block.thumbnails)] = block.thumbnails
                    file.seek(first_row[job] * self.row_bytes)
                    file.write(block.rows.data)
                    file.seek(self.input_bytes + first_row[job] * MARK_BYTES)
                    file.write(block.marks.data)
            self._refuse_faults(problems)
            checksum, _ = _checksums(draft)
            with draft.open("r+b") as update:
                update.seek(self.file_bytes - CRC_BYTES)
                update.write(checksum)
        if wanted:
            _save_thumbnails(path, thumbnails)

    def _refuse_faults(self, problems: list[str]) -> None:
        if file_stamps(self.jobs) != self.stamps:  # the key may no longer fit the content
            raise DataError("Image files changed while they were read. Run the command again.")
        if problems:
            raise unreadable(problems)


def file_stamps(jobs: Sequence[DecodeJob]) -> int:
    crc = 0
    for path in dict.fromkeys(job.picture.path for job in jobs if not job.picture.pixels):
        with suppress(OSError):
            crc = zlib.crc32(stamp(path).encode(), crc)
    return crc


@cache
def decoder_hash() -> str:
    return source_hash([decode.__module__])


def _thumbnail_file(shard: Path) -> Path:
    return shard.with_suffix(f".{decoder_hash()}.npy")


def _save_thumbnails(shard: Path, thumbnails: Thumbnails) -> None:
    for outdated in shard.parent.glob(f"{shard.stem}.*.npy"):
        outdated.unlink()
    with replacing(_thumbnail_file(shard)) as draft, draft.open("wb") as file:
        np.save(file, thumbnails)


@lru_cache(maxsize=16)
def _is_sound(path: Path, _stamp: str) -> bool:
    computed, stored = _checksums(path)
    return computed == stored


def _checksums(path: Path) -> tuple[bytes, bytes]:
    """The CRC of a file's content, and the one at its end."""
    crc, left = zlib.crc32(decoder_hash().encode()), path.stat().st_size - CRC_BYTES
    with path.open("rb") as file:
        while chunk := file.read(min(left, 2**22)):
            crc, left = zlib.crc32(chunk, crc), left - len(chunk)
        return crc.to_bytes(CRC_BYTES), file.read()

"""The work of one task: a batch of pictures to the table that becomes a shard."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from metatrail.datasets.files.archives import READ_ERRORS, read_bytes
from metatrail.datasets.files.duplicates import digest_of
from metatrail.datasets.files.images import Preprocessing, smallest_side
from metatrail.datasets.sharding.decoding import BATCH, DecodeJob, decode_for_shard
from metatrail.datasets.sharding.shard_files import KEY, Keys, column
from metatrail.datasets.types import Picture

SHARD_BYTES = 2**24  # of rows, or of the frames that a backbone takes
FILE_BYTES = 2**26  # of a batch's image files, which may have to travel
BATCHES_PER_WORKER = 4  # at least; so that none idles for long at the end
FEWEST_PICTURES = 16
THREADS = min(8, os.cpu_count() or 1)

Batch = Sequence[DecodeJob]


class Work(NamedTuple):
    """Pictures that are left to decode."""

    jobs: Sequence[DecodeJob]
    preprocessing: Preprocessing

    def batches(self, workers: int) -> list[Batch]:
        """The jobs are in order of digest, so the first are a fair sample."""
        sample, sizes = self.jobs[:FEWEST_PICTURES], [1]
        with suppress(*READ_ERRORS):  # decoding names the file
            sizes += [len(job.picture.pixels or read_bytes(job.picture)) for job in sample]
        channels = 1 if self.preprocessing.get("grey") else 3
        frame_bytes = smallest_side(self.preprocessing) ** 2 * channels
        step = min(
            SHARD_BYTES // (frame_bytes * max(len(job.transforms) or 1 for job in sample)),
            FILE_BYTES * len(sample) // sum(sizes),
            max(len(self.jobs) // (workers * BATCHES_PER_WORKER), FEWEST_PICTURES),
        )
        unit = BATCH if self.preprocessing.get("backbone") else 1
        step = max(step // unit, 1) * unit
        return [self.jobs[start : start + step] for start in range(0, len(self.jobs), step)]


Decoder = Callable[[Work], Iterable[pa.Table]]
"""Gives a `table_of` each batch, in any order."""


def keys_of(jobs: Iterable[DecodeJob]) -> Keys:
    """For each row. A job without transforms stands for its thumbnail."""
    names = (f"{job.picture.digest} {each}" for job in jobs for each in job.transforms or [""])
    digests = (hashlib.sha256(name.encode()).digest()[: KEY.itemsize] for name in names)
    return np.frombuffer(b"".join(digests), KEY)


def with_files(batch: Batch) -> Batch:
    """With the content of each file, so that any node can decode it."""

    def read(picture: Picture) -> Picture:
        with suppress(*READ_ERRORS):  # it was read for the survey, so it counts as changed
            return picture if picture.pixels else picture._replace(content=read_bytes(picture))
        return picture

    return [job._replace(picture=read(job.picture)) for job in batch]


def table_of(batch: Batch, preprocessing: Preprocessing, device: str = "cpu") -> pa.Table:
    """A shard's columns, with a `thumbnail` if it is asked for. Or else, what went wrong."""
    batch = with_files(batch)
    for picture in (job.picture for job in batch if not job.picture.pixels):
        if digest_of(picture, picture.content) != picture.digest:  # its key would be a lie
            return pa.table({"changed": [str(picture).encode(errors="backslashreplace")]})
    rows, marks, thumbnails, problems = decode_for_shard(batch, preprocessing, device)
    if problems:
        return pa.table({"problem": [each.encode(errors="backslashreplace") for each in problems]})
    columns = {"key": keys_of(batch), "mark": marks, "row": rows, "thumbnail": thumbnails}
    return pa.table({name: column(values) for name, values in columns.items() if len(values)})


def in_this_process(work: Work, device: str = "cpu") -> Iterator[pa.Table]:
    """Pillow frees the interpreter's lock, and a backbone has threads of its own."""
    is_backbone = work.preprocessing.get("backbone") and work.jobs[0].transforms
    threads = 1 if is_backbone else THREADS
    with ThreadPoolExecutor(threads) as pool:
        batches = work.batches(threads)
        yield from pool.map(lambda batch: table_of(batch, work.preprocessing, device), batches)

"""A shard on disk: an Arrow file, named by its checksum, that is never changed.

A record has a `key` for the picture and its transform, and a `row` with its `mark` (see
decoding.py) or else a `thumbnail`.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from metatrail.datasets.cache import locked, replacing
from metatrail.datasets.files import inventory
from metatrail.datasets.files.archives import stamp

KEY = np.dtype("S16")
Keys = NDArray[np.bytes_]


class Places(NamedTuple):
    """Where each of some keys lies."""

    files: list[Path]
    file_of: NDArray[np.int32]  # -1 if it is in none
    position: NDArray[np.int32]


def column(values: NDArray[Any]) -> pa.Array:
    """Each element along the first axis as bytes of one length, which can be mapped as they lie."""
    kind, content = pa.binary(values[:1].nbytes), pa.py_buffer(values.tobytes())
    return pa.Array.from_buffers(kind, len(values), [None, content])


def read(path: Path, name: str) -> NDArray[np.uint8]:
    """A column as `[records, bytes]`, mapped read-only. The map keeps no file open."""
    with pa.memory_map(str(path)) as file:
        values = pa.ipc.open_file(file).get_batch(0).column(name)
    shape = (len(values), values.type.byte_width)
    return np.frombuffer(values.buffers()[1], np.uint8, shape[0] * shape[1]).reshape(shape)


def write(cache: Path, folder: Path, table: pa.Table) -> None:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_file(stream, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    content = stream.getvalue()
    keep(cache, folder / f"{hashlib.sha256(content).hexdigest()[:32]}.arrow", content)


def keep(cache: Path, path: Path, content: bytes) -> None:
    with locked(path.with_name("writing")), replacing(path) as draft:
        inventory.hold(cache, [path, draft])
        with draft.open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())  # as it is trusted from now on, even after a power cut
    _note_as_checked(path)


def is_sound(path: Path) -> bool:
    """It is read through only if it has been touched since it was last found whole."""
    with suppress(OSError):
        if path.with_suffix(inventory.CHECKED).read_text() == stamp(path):
            return True
    with suppress(OSError), path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest()[:32] == path.stem:
            _note_as_checked(path)
            return True
    return False


def locate(cache: Path, folder: Path, keys: Keys) -> Places:
    """In the folder's sound shards. Those that have any of the keys are held."""
    order = keys.argsort()
    ordered = keys[order]
    files: list[Path] = []
    file_of, position = np.full((2, len(keys)), -1, np.int32)
    for path in sorted(folder.glob("*.arrow")):
        try:
            stored = read(path, "key").view(KEY)[:, 0]
        except (OSError, ValueError, KeyError, pa.ArrowException):  # evicted just now, or damaged
            continue
        wanted = order[ordered.searchsorted(stored).clip(max=len(keys) - 1)]
        useful = np.flatnonzero((keys[wanted] == stored) & (file_of[wanted] < 0))
        if len(useful) and is_sound(path):
            file_of[wanted[useful]], position[wanted[useful]] = len(files), useful
            files.append(path)
    if files:
        inventory.hold(cache, files)
    return Places(files, file_of, position) if _all_exist(files) else locate(cache, folder, keys)


def gather(places: Places, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A small column, for each key in turn."""
    found = np.empty(len(places.file_of), dtype)
    order = places.file_of.argsort(kind="stable")
    ends = np.bincount(places.file_of).cumsum()
    for path, rows in zip(places.files, np.split(order, ends[:-1]), strict=True):
        found[rows] = read(path, name)[places.position[rows]].view(dtype)[:, 0]
    return found


def _all_exist(files: Sequence[Path]) -> bool:
    return all(path.exists() for path in files)


def _note_as_checked(path: Path) -> None:
    with suppress(OSError):  # a cache that is read-only is checked each time
        path.with_suffix(inventory.CHECKED).write_text(stamp(path))

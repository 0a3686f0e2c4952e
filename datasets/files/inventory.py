"""What the cache holds, and its bound. What was used longest ago goes first, unless in use."""

import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from metatrail.datasets.cache import free_bytes, locked, replacing, require_room
from metatrail.datasets.specs import DataError

LIMIT, DEFAULT_LIMIT = "settings/limit", 50 * 10**9  # in bytes
SPARE_BYTES = 2**26  # writing stops before the disk is quite full
HASH = "[0-9a-f]" * 32
EVICTABLE = (
    f"shards/*/{HASH}.arrow",
    f"shards/*/.{HASH}.arrow.partial",
    f"shards/{HASH}.bin",  # of version 0.1
    f"archives/{HASH}/",
    f"buckets/{HASH}/",
)
"""What comes back by itself. Names must match, as `cache=` may also hold a user's own folders."""
CHECKED = ".checked"
"""Beside a shard: how it looked when it was last found whole. Its time is that of the last use."""

_claims: dict[Path, tuple[FileLock, set[Path]]] = {}  # this process's, by cache


class Entry(NamedTuple):
    """A shard, or the folder of one archive or of one copy from S3."""

    path: Path
    size: int
    used_at: float


def limit(cache: Path) -> int:
    with suppress(OSError, ValueError):
        return int((cache / LIMIT).read_text())
    return DEFAULT_LIMIT


def set_limit(cache: Path, size: int) -> None:
    with locked(cache / LIMIT), replacing(cache / LIMIT) as draft:
        draft.write_text(str(size))


def entries(cache: Path) -> list[Entry]:
    """The oldest first."""
    found = []
    for path in (path for pattern in EVICTABLE for path in cache.glob(pattern)):
        with suppress(OSError):
            found.append(Entry(path, size_of(path), _clock(path).stat().st_mtime))
    return sorted((each for each in found if each.size), key=lambda each: each.used_at)


def size_of(path: Path) -> int:
    if path.is_file():
        return path.stat().st_size
    size = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):  # another command's draft may just have gone
                size += os.lstat(f"{folder}/{name}").st_size
    return size


def hold(cache: Path, paths: Iterable[Path]) -> None:
    """Keep these entries, which need not exist yet, until `release` or the end of this process."""
    paths = set(paths)
    with suppress(DataError), locked(cache / "in-use" / "all"):  # a read-only cache loses nothing
        if cache not in _claims:
            lock = FileLock(cache / "in-use" / f"{secrets.token_hex(8)}.claim", thread_local=False)
            lock.acquire()
            _claims[cache] = lock, set()
        lock, held = _claims[cache]
        with Path(lock.lock_file).with_suffix(".txt").open("a") as file:
            file.writelines(f"{path.relative_to(cache)}\n" for path in paths - held)
        held |= paths
        for path in paths:
            with suppress(FileNotFoundError):
                os.utime(_clock(path))


def release(cache: Path) -> None:
    if claim := _claims.pop(cache, None):
        claim[0].release()


def in_use(cache: Path) -> set[Path]:
    held = set()
    for listed in cache.glob("in-use/*.txt"):
        claim = listed.with_suffix(".claim")
        try:
            with FileLock(claim, blocking=False):  # its process has ended
                listed.unlink(missing_ok=True)
                claim.unlink(missing_ok=True)
        except Timeout:
            held |= {cache / name for name in listed.read_text().splitlines()}
    return held


def evict(cache: Path, down_to: int) -> None:
    with locked(cache / "in-use" / "all"):
        found, held = entries(cache), in_use(cache)
        excess = sum(each.size for each in found) - down_to
        for each in found:
            if excess > 0 and each.path not in held:
                remove(each.path)
                excess -= each.size


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
        path.with_suffix(CHECKED).unlink(missing_ok=True)


def evictable_bytes(cache: Path) -> int:
    with suppress(DataError), locked(cache / "in-use" / "all"):
        held = in_use(cache)
        return sum(each.size for each in entries(cache) if each.path not in held)
    return 0


def check_room(cache: Path, needed: int, purpose: str) -> None:
    """Refuse what would not fit even in place of all that is not in use."""
    if free_bytes(cache) < needed + SPARE_BYTES:
        require_room(cache, needed + SPARE_BYTES, purpose, evictable_bytes(cache))


def make_room(cache: Path, needed: int, purpose: str) -> None:
    """Within the limit and on the disk. What is in use may exceed the limit."""
    check_room(cache, needed, purpose)
    on_disk = sum(each.size for each in entries(cache)) + free_bytes(cache) - SPARE_BYTES
    evict(cache, min(limit(cache), on_disk) - needed)


def _clock(path: Path) -> Path:
    """The file whose time says when an entry was last used."""
    beside = path.with_suffix(CHECKED)
    return beside if beside.exists() else path

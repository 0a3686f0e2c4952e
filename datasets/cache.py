"""Where the cache lies, how any file is written whole or not at all, and what to say if not."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from metatrail.datasets.specs import DataError

MARK = ".metatrail"
"""A file in each folder that Metatrail writes to, so that it is not read as the user's images."""

UNWRITABLE = {
    *(errno.EACCES, errno.EPERM, errno.EROFS),
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
    *(errno.ENOTDIR, errno.EEXIST),
}


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "metatrail").expanduser().resolve()


def mark(folder: Path) -> None:
    if not (folder / MARK).exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARK).touch()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of a file in the cache."""
    try:
        mark(path.parent)
        with FileLock(path.with_name(path.name + ".lock")):
            yield
    except OSError as error:
        if error.errno not in UNWRITABLE:
            raise
        raise DataError(
            f"Cannot write {error.filename or path}: {error.strerror}.\n"
            "Set cache= to a folder that you can write to and that has room."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path` once it is whole. The caller is its only writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def is_writable(path: Path) -> bool:
    """Now, or once it has been made."""
    return os.access(nearest_existing(path), os.W_OK)


def free_bytes(folder: Path) -> int:
    """On the disk where the folder is, or will be."""
    return shutil.disk_usage(nearest_existing(folder)).free


def require_room(folder: Path, needed: int, purpose: str, evictable: int = 0) -> None:
    if (free := free_bytes(folder) + evictable) < needed:
        raise DataError(
            f"{purpose} needs {needed / 1e6:,.0f} MB in {folder}, where {free / 1e6:,.0f} MB "
            "are free.\nMake room there, or set cache= to a folder that has it."
        )

"""Images and data sets in S3 are read from a copy in the cache, which follows the bucket."""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pyarrow import fs

from metatrail.datasets.cache import UNWRITABLE, locked, replacing
from metatrail.datasets.files import inventory
from metatrail.datasets.files.archives import is_archive, is_clutter, refuse_too_many, short_hash
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Place

SCHEME = "s3://"
TRANSFERS, CHUNK_BYTES = 32, 2**23


def place_of(given: str) -> Place:
    return given.rstrip("/") if given.startswith(SCHEME) else Path(given).expanduser().resolve()


def on_disk(place: Place, cache: Path) -> Path:
    """A table brings its folder along, in which its images lie."""
    if isinstance(place, Path):
        return place
    if (copy := copy_of(place, cache)) is None:
        raise DataError(f"{place} does not exist. Give a folder, an archive or a table.")
    return copy


def copy_of(address: str, cache: Path) -> Path | None:
    """None if nothing has this address."""
    bucket, slash, key = address.removeprefix(SCHEME).partition("/")
    try:
        files, root = fs.FileSystem.from_uri(SCHEME + bucket)
        found = files.get_file_info(root + slash + key)
        if found.type == fs.FileType.NotFound:
            return None
        is_table = found.is_file and not is_archive(found.base_name)
        top = files.get_file_info(found.path.rpartition("/")[0]) if is_table else found
        copy = _mirrored(files, top, cache)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in UNWRITABLE:
            raise
        raise DataError(
            f"Cannot read {SCHEME}{bucket.rpartition('@')[2]}{slash}{key}: {error}\n"
            "Check the address and the AWS credentials, and run the command again."
        ) from None
    return copy / found.base_name if is_table else copy


def _mirrored(files: fs.FileSystem, top: fs.FileInfo, cache: Path) -> Path:
    """A file is fetched only if its size or time differs from that of its copy."""
    listed = [top] if top.is_file else files.get_file_info(fs.FileSelector(top.path, False, True))
    refuse_too_many(SCHEME + top.path, len(listed))
    entry = cache.absolute() / "buckets" / short_hash(top.path)
    copy, wanted = Path(entry, top.base_name), {}
    for info in listed:
        parts = info.path.removeprefix(top.path).split("/")
        if info.is_file and not any(map(is_clutter, parts)):  # as is `..`, which a key may hold
            wanted[copy.joinpath(*parts)] = info
    inventory.hold(cache, [entry])
    with locked(entry):
        _remove_all_but(set(wanted), entry)
        if new := {path: info for path, info in wanted.items() if not _is_copy(path, info)}:
            size = sum(info.size for info in new.values())
            inventory.make_room(cache, size, f"The copy of {SCHEME}{top.path}")
            news = f"Copying {len(new):,} files, {size / 1e6:,.0f} MB, from {SCHEME}{top.path}."
            logging.getLogger(__name__).warning(news)
            with ThreadPoolExecutor(TRANSFERS) as pool:
                list(pool.map(lambda path: _download(files, new[path], path), new))
    return copy


def _remove_all_but(wanted: set[Path], folder: Path) -> None:
    """An empty folder goes too, or it would be taken for a class without images."""
    for parent, _, names in folder.walk(top_down=False):
        for path in {parent / name for name in names} - wanted:
            path.unlink()
        if not any(parent.iterdir()):
            parent.rmdir()


def _is_copy(path: Path, info: fs.FileInfo) -> bool:
    status = path.stat() if path.is_file() else None
    return status is not None and (status.st_size, status.st_mtime_ns) == (info.size, info.mtime_ns)


def _download(files: fs.FileSystem, info: fs.FileInfo, path: Path) -> None:
    with replacing(path) as draft:
        with files.open_input_file(info.path) as source, draft.open("wb") as target:
            shutil.copyfileobj(source, target, CHUNK_BYTES)
        os.utime(draft, ns=(info.mtime_ns, info.mtime_ns))

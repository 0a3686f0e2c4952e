"""Folders and archives, listed and read alike. No name inside an archive ever becomes a path."""

import hashlib
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Self

from metatrail.datasets.cache import MARK, locked, replacing, require_room
from metatrail.datasets.files import inventory
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Picture, Place

MAX_FILES = 2_000_000
MAX_FILE_BYTES = 2**30
MAX_ARCHIVE_BYTES = 500 * 2**30  # unpacked
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
READABLE = """
    .jpg .jpeg .jpe .jfif .png .webp .gif .bmp .tif .tiff .avif .heic .heif .hif .pbm .pgm .ppm .pnm
    .jp2"""
# Photos that Pillow cannot read still count as images, so that they are refused by name.
SUFFIXES = (*READABLE.split(), ".dng", ".cr2", ".cr3", ".nef", ".arw", ".jxl")
CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}
# zipfile raises RuntimeError for an entry with a password or an unknown compression.
READ_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    RuntimeError,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
    tarfile.TarError,
)

Name = tuple[str, ...]
"""A file's folders and its own name, from the root of a listing."""
Files = dict[Name, Picture]
Fill = Callable[[zipfile.ZipFile], None]


def is_clutter(name: str) -> bool:
    """Hidden files, those that Excel keeps beside an open one, and file managers' own."""
    return name.startswith((".", "~$")) or name.lower() in CLUTTER


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def list_files(root: Path, cache: Path) -> tuple[Files, list[Name]]:
    """The files of a folder or archive in order of name, and its folders, without clutter."""
    root = root.absolute()
    try:
        if root.is_dir():
            entries = _folder_entries(root, (), {root.resolve()})
        elif root.suffix.lower() == ".zip":
            entries = _zip_entries(root)
        else:
            copy = partial(_copy_tar, root, cache)
            version, size = f"{root}:{stamp(root)}", root.stat().st_size
            entries = _zip_entries(repacked(root.name, version, cache, copy, size))
        found = list(islice(entries, MAX_FILES + 1))
    except READ_ERRORS as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise DataError(f"Cannot read {root}: {cause}. Copy or download it again.") from error
    refuse_too_many(root, len(found))
    found.sort(key=lambda entry: entry[0])
    files = {name: picture for name, picture in found if picture}
    folders = [name for name, picture in found if not picture]
    if len(files) + len(folders) < len(found):
        raise DataError(f"{root} holds two files of the same name. Pack it again.")
    return files, folders


def read_bytes(picture: Picture) -> bytes:
    if picture.content:
        return picture.content
    if picture.member:
        return _archive(picture.path).read(picture.member)
    if Path(picture.path).stat().st_size > MAX_FILE_BYTES:
        raise OSError(f"larger than {MAX_FILE_BYTES >> 30} GiB, the limit for one file")
    return Path(picture.path).read_bytes()


def opened(picture: Picture) -> IO[bytes]:
    if picture.member:
        return _archive(picture.path).open(picture.member)
    return Path(picture.path).open("rb")


def stamp(path: str | Path) -> str:
    """Changes whenever the file does, even if its modification time is put back."""
    status = os.stat(path)  # noqa: PTH116  (several times faster, on every image)
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]


def is_our_own(folder: Path) -> bool:
    """Whether it holds something that Metatrail wrote, and no images outside of that."""
    return bool(_holds_our_own(folder))


def _holds_our_own(folder: Path) -> bool | None:
    """False if it has the user's images, and None if it has neither those nor anything of ours."""
    is_sweep = (folder / "sweep.json").exists() and (folder / "trials").exists()
    if is_sweep or any((folder / name).exists() for name in (MARK, "MLmodel")):
        return True
    found = None
    with os.scandir(folder) as scan:
        for entry in (entry for entry in scan if not is_clutter(entry.name)):
            inside = (
                _holds_our_own(Path(entry.path)) if entry.is_dir(follow_symlinks=False) else None
            )
            if inside is False or is_image(entry.name) or (entry.is_symlink() and entry.is_dir()):
                return False
            found = found or inside
    return found


def _folder_entries(
    folder: Path, name: Name, above: set[Path]
) -> Iterator[tuple[Name, Picture | None]]:
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_clutter(entry.name)]
    for entry in entries:
        if entry.is_dir():
            target = Path(entry.path).resolve()
            # Links are followed, except in a circle.
            if target not in above and not is_our_own(target):
                yield (*name, entry.name), None
                yield from _folder_entries(Path(entry.path), (*name, entry.name), above | {target})
        elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is read
            yield (*name, entry.name), Picture(entry.path)


def _zip_entries(path: Path) -> Iterator[tuple[Name, Picture | None]]:
    location = str(path)
    entries = _archive(location).infolist()
    sizes = [entry.file_size for entry in entries]
    _refuse_oversize(path, sum(sizes), max(sizes, default=0))
    for entry in entries:
        parts = _as_typed(entry).replace("\\", "/").split("/")
        name = tuple(part for part in parts if part not in ("", ".", ".."))
        if name and not any(map(is_clutter, name)):
            yield name, Picture(location, entry.filename) if parts[-1] else None


def _as_typed(entry: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 names without setting the flag that says so."""
    try:
        return (
            entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
        )
    except UnicodeError:
        return entry.filename


def refuse_too_many(root: Place, count: int) -> None:
    if count > MAX_FILES:
        raise DataError(f"{root} holds over {MAX_FILES:,} files, the limit. Use a part of it.")


def _refuse_oversize(path: Path, total: int, largest: int) -> None:
    if total > MAX_ARCHIVE_BYTES or largest > MAX_FILE_BYTES:
        raise DataError(
            f"{path} unpacks to more than the limit of {MAX_ARCHIVE_BYTES >> 30} GiB in all or "
            f"{MAX_FILE_BYTES >> 30} GiB for one file. Unpack the images and give their folder."
        )


def _archive(path: str) -> zipfile.ZipFile:
    return _zip(path, stamp(path))


@lru_cache(maxsize=8)
def _zip(path: str, _stamp: str) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


class _StrictHeader(tarfile.TarInfo):
    """By itself, tarfile takes a cut-off or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile, /) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def repacked(title: str, version: str, cache: Path, fill: Fill, size: int = 0) -> Path:
    """A zip in the cache for images that no path leads to, filled once for each `version`.

    `size` is what it will take at least.
    """
    cache = cache.absolute()
    path = cache / "archives" / short_hash(version) / f"{title}.zip"
    inventory.hold(cache, [path.parent])
    with locked(path):
        if not zipfile.is_zipfile(path):
            inventory.make_room(cache, size, f"Unpacking {title}")
            with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
                fill(archive)
    return path


def keep_room(cache: Path, adding: int, title: str) -> None:
    require_room(cache, adding + inventory.SPARE_BYTES, f"Unpacking {title}")


def _copy_tar(tar: Path, cache: Path, new: zipfile.ZipFile) -> None:
    """A tar has no index, and a zip can be read anywhere."""
    total = 0
    with tarfile.open(tar, tarinfo=_StrictHeader) as old:
        for count, member in enumerate(old, 1):
            refuse_too_many(tar, count)
            total += member.size
            _refuse_oversize(tar, total, member.size)
            keep_room(cache, member.size, tar.name)
            name = member.name.encode(errors="backslashreplace").decode()
            if member.isdir():
                new.mkdir(name)
            elif member.issym():  # never followed; as an empty file it is reported by name
                new.writestr(name, b"")
            elif member.islnk():
                new.writestr(name, new.read(member.linkname))
            elif content := old.extractfile(member):
                new.writestr(name, content.read())

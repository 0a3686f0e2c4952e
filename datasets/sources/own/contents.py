"""What lies at `images=`: the image files, and the tables that list them."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from metatrail.datasets.files.archives import ARCHIVES, Files, Name, is_archive, list_files
from metatrail.datasets.files.images import holds_image
from metatrail.datasets.sources.own.labelled_image import composed
from metatrail.datasets.sources.own.split_names import parts_of
from metatrail.datasets.sources.own.tables import formats
from metatrail.datasets.sources.own.tables.finder import Finder
from metatrail.datasets.specs import Choice, DataError, Reading, some
from metatrail.datasets.types import Picture


@dataclass(frozen=True)
class Contents:
    root: Path
    finder: Finder
    tables: Files  # files that may be tables
    images: Files = field(default_factory=dict)  # empty if `images=` is a table
    others: Files = field(default_factory=dict)
    folders: list[Name] = field(default_factory=list)

    @property
    def archives(self) -> list[Choice]:
        """Those that were not opened."""
        paths = [self.root.joinpath(*name) for name in self.others if is_archive(name[-1])]
        return [Choice({"images": str(path)}, "this archive") for path in paths if path.is_file()]


def contents(root: Path, reading: Reading, cache: Path) -> Contents:
    if not root.exists():
        raise DataError(f"{root} does not exist. Give a folder, an archive or a table.")
    if root.is_file() and formats.is_table(root.name):
        folder = _image_folder(root.parent, reading)
        finder = Finder(folder, partial(_images_in, folder, cache), from_root=True)
        return Contents(root, finder, {(root.name,): Picture(str(root))})
    if root.is_file() and not is_archive(root.name):
        raise DataError(
            f"{root} is no folder, zip, tar or table. Unpack it, or save it as CSV UTF-8."
        )
    files, folders = list_files(root, cache)
    images = _images(files)
    if not images and root.is_dir():
        files, folders = _with_archives_opened(root, files, folders, reading, cache)
        images = _images(files)
    others = {name: file for name, file in files.items() if name not in images}
    tables, start = formats.candidates(others, images), root
    if reading.image_folder:
        top = tuple(Path(reading.image_folder).parts)
        images = {
            name[len(top) :]: each for name, each in images.items() if name[: len(top)] == top
        }
        folders = [name[len(top) :] for name in folders if name[: len(top)] == top != name]
        start = root / reading.image_folder if images else _image_folder(root, reading)
        images = images or _images_in(start, cache)
    finder = Finder(start if start.is_dir() else None, lambda: images, bool(reading.image_folder))
    finder.known |= images
    return Contents(root, finder, tables, images, others, folders)


def is_excluded(name: Name, reading: Reading) -> bool:
    """Whether `data.exclude` names the file or a folder above it."""
    if not reading.exclude:
        return False
    above = [composed("/".join(name[: level + 1])) for level in range(len(name))]
    patterns = [composed(pattern).rstrip("/") for pattern in reading.exclude]
    return any(path == each or fnmatchcase(path, each) for path in above for each in patterns)


def _images(files: Files) -> Files:
    return {name: file for name, file in files.items() if holds_image(name[-1], file)}


def _images_in(folder: Path, cache: Path) -> Files:
    return _images(list_files(folder, cache)[0])


def _image_folder(start: Path, reading: Reading) -> Path:
    folder = start / Path(reading.image_folder or "").expanduser()
    if not folder.is_dir():
        raise DataError(f"data.image_folder: {folder} is no folder. Correct it, or leave it unset.")
    return folder


def _with_archives_opened(
    root: Path, files: Files, folders: list[Name], reading: Reading, cache: Path
) -> tuple[Files, list[Name]]:
    """As if each were unpacked: a lone one in place, and several into folders of their names."""
    stems = {name: _stem(name[-1]) for name in files if is_archive(name[-1])}
    has_table = any(formats.is_table(n[-1]) and "readme" not in n[-1].lower() for n in files)
    are_splits = len(parts_of(stems.values())) == len(stems)
    if len(stems) > 1 and not (has_table or are_splits or reading.layout):
        choices = [Choice({"images": str(root.joinpath(*name))}, "this one") for name in stems]
        raise DataError(
            f"{root} holds several archives: {some('/'.join(name) for name in stems)}.",
            [
                *choices[:10],
                Choice({"data.layout": "NESTED"}, "all; each innermost folder is a class"),
                Choice({"data.layout": "CLASS"}, "all; each archive is a class"),
            ],
        )
    files, folders = {n: file for n, file in files.items() if n not in stems}, []
    for archive, stem in stems.items():
        inside, its_folders = list_files(root.joinpath(*archive), cache)
        has_own_folder = all(name[0] == stem for name in inside)
        top = () if len(stems) == 1 else archive[:-1] + (stem,) * (not has_own_folder)
        files |= {top + name: file for name, file in inside.items()}
        folders += [top + name for name in its_folders]
    return files, folders


def _stem(archive: str) -> str:
    return archive[: -max(len(suffix) for suffix in ARCHIVES if archive.lower().endswith(suffix))]

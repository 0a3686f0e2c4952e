"""The image files behind the paths that a user names."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from metatrail.datasets.files.images import list_images
from metatrail.datasets.specs import DataError

PathLike = str | os.PathLike[str]


def image_files(paths: PathLike | Iterable[PathLike]) -> Iterator[Path]:
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if path.is_dir():
            if not (inside := list_images(path)):
                raise DataError(f"{path} holds no images.")
            yield from inside
        elif path.is_file():
            yield path
        else:
            raise DataError(f"{path} does not exist.")

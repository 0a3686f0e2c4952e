"""Finds a named data set's files, and downloads those that are missing."""

import sys
from pathlib import Path
from typing import NamedTuple

from metatrail.datasets.cache import is_writable, locked
from metatrail.datasets.files import buckets
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Place, Request


class Remote(NamedTuple):
    name: str
    checksum: str  # as `sha256:...` or `md5:...`
    mirrors: tuple[str, ...]  # addresses that the name is appended to


def places(request: Request, folder: str) -> list[Path]:
    """Where a data set may lie, best first."""
    given: Place | None = home(request, folder)
    if isinstance(given, str):
        given = buckets.copy_of(given, request.cache)
    return list(dict.fromkeys(filter(None, (given, _downloads(request, folder)))))


def home(request: Request, folder: str) -> Place:
    """Where a user should put it."""
    if isinstance(root := request.data_root, str):
        return f"{root}/{folder}"
    return root.absolute() / folder if root else _downloads(request, folder)


def _downloads(request: Request, folder: str) -> Path:
    return request.cache.absolute() / "downloads" / folder


def fetch(request: Request, folder: str, remote: Remote) -> Path:
    """The file, from where it lies, or else downloaded to the first place that can be written."""
    candidates = [place / remote.name for place in places(request, folder)]
    for path in candidates:
        if path.exists():
            return path
    import pooch

    in_s3 = isinstance(request.data_root, str)  # whose copy keeps only what the bucket has
    path = candidates[0] if is_writable(candidates[0]) and not in_s3 else candidates[-1]
    causes = []
    with locked(request.cache / "downloads" / f"{folder}-{remote.name}"):
        for mirror in remote.mirrors:
            url = mirror + remote.name
            try:  # pooch moves a file into place only once its checksum is right
                pooch.retrieve(
                    url, remote.checksum, path.name, path.parent, progressbar=sys.stderr.isatty()
                )
                return path
            except ValueError:
                causes.append(f"{url} sent another file than expected (wrong checksum)")
            except OSError as error:
                status = getattr(getattr(error, "response", None), "status_code", None)
                causes.append(f"{url} failed ({status or error.strerror or type(error).__name__})")
    raise DataError(
        f"Cannot download {remote.name}: {'; '.join(causes)}.\n"
        f"Run the command again, or put the file at {home(request, folder)}/{remote.name}."
    )

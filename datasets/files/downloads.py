"""Finds a named data set's files, and downloads those that are missing."""

import sys
from pathlib import Path
from typing import NamedTuple

from metatrail.datasets.cache import is_writable, locked
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Request


class Remote(NamedTuple):
    name: str
    checksum: str  # as `sha256:...` or `md5:...`
    mirrors: tuple[str, ...]  # addresses that the name is appended to


def places(request: Request, folder: str) -> list[Path]:
    """Where a data set may lie, best first."""
    roots = [request.data_root] if request.data_root else []
    return [root.absolute() / folder for root in (*roots, request.cache / "downloads")]


def fetch(request: Request, folder: str, remote: Remote) -> Path:
    """The file, from where it lies, or else downloaded to the first place that can be written."""
    candidates = [place / remote.name for place in places(request, folder)]
    for path in candidates:
        if path.exists():
            return path
    import pooch

    path = next(filter(is_writable, candidates), candidates[-1])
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
        f"Run the command again, or put the file at {candidates[0]}."
    )

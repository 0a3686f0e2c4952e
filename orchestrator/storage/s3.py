"""A sweep kept in S3. Its folder here is a working copy, which the driver writes through.

S3 replaces an object whole or not at all, so the store's order of writes protects it as on a disk.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from pyarrow import fs

from metatrail.datasets.cache import replacing
from metatrail.orchestrator.errors import Refusal, SweepError

LEASE = "driver.json"
RENEW_SECONDS, LEASE_SECONDS = 10.0, 60.0
SETTLE_SECONDS = 1.0  # of two drivers that start together, the later write wins
TRANSFERS = 16
MIRRORED = {"sweep.json", "tracking.json", "summary.csv", "report.html"}
MIRRORED |= {"trials", "models", "replay", "tables", "figures", "earlier"}  # not MLflow's files


def is_mirrored(name: str) -> bool:
    parts = name.split("/")
    return parts[0] in MIRRORED and not any(part.startswith(".") for part in parts)


class S3Folder:
    def __init__(self, uri: str, folder: Path) -> None:
        self.uri, self.folder = uri, folder
        self.leased, self._lost = False, False
        with self._reaching(Refusal):
            self.files, self.root = fs.FileSystem.from_uri(uri)

    @contextmanager
    def _reaching(self, failure: type[Exception] = SweepError) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise failure(
                f"Could not use {self.uri}: {error}\n"
                "What was stored is intact. Check the bucket and the AWS credentials, and run the "
                "same command again."
            ) from None

    def pull(self) -> None:
        """Make the working copy equal to the bucket. Checkpoints come when they are asked for."""
        with self._reaching(Refusal):
            listed = self._list()
            for path in self.folder.rglob("*"):
                name = path.relative_to(self.folder).as_posix()
                if is_mirrored(name) and name not in listed and path.is_file():
                    path.unlink()
            wanted = [name for name, info in listed.items() if self._may_differ(name, info)]
            with ThreadPoolExecutor(TRANSFERS) as pool:
                list(pool.map(lambda name: self._download(name, listed[name]), wanted))

    def fetch(self, name: str) -> None:
        with self._reaching():
            info = self.files.get_file_info(f"{self.root}/{name}")
            if info.is_file:
                self._download(name, info)

    def push(self, name: str) -> None:
        """Only the driver writes; `report` and `ui` keep their work in the copy."""
        if self._lost:
            raise SweepError(f"Another metatrail has taken over {self.uri}, so this one stops.")
        if self.leased and is_mirrored(name):
            with self._reaching():
                self._upload(self.folder / name, name)

    def push_missing(self, folder: str) -> None:
        """Send the files of a folder that was written without the store, such as a model."""
        with self._reaching():
            listed = self._list(folder)
        for path in sorted(path for path in (self.folder / folder).rglob("*") if path.is_file()):
            name = path.relative_to(self.folder).as_posix()
            if name not in listed or not self._is_copy(name, listed[name]):
                self.push(name)

    def delete(self, name: str) -> None:
        if self.leased:
            with self._reaching(), suppress(FileNotFoundError):
                self.files.delete_file(f"{self.root}/{name}")

    def move(self, folder: str, target: str) -> None:
        with self._reaching():
            for name in self._list(folder):
                renamed = target + name.removeprefix(folder)
                self.files.move(f"{self.root}/{name}", f"{self.root}/{renamed}")

    def holder(self) -> dict[str, str] | None:
        """The driver whose lease has not run out."""
        with self._reaching(Refusal):
            info = self.files.get_file_info(f"{self.root}/{LEASE}")
            if not info.is_file or time.time() - info.mtime.timestamp() > LEASE_SECONDS:
                return None
            with self.files.open_input_stream(info.path) as stream:
                return dict(json.loads(stream.read()))

    @contextmanager
    def lease(self) -> Iterator[None]:
        """Be the only driver. The caller holds the lock of the working copy."""
        card = self.folder / LEASE
        if not card.exists():  # it outlives a kill, so that this machine need not wait for itself
            with replacing(card) as draft:
                draft.write_text(
                    json.dumps({"node": socket.gethostname(), "id": secrets.token_hex(8)})
                )
        ours, ended = json.loads(card.read_text()), threading.Event()

        def refuse_rival() -> None:
            if (rival := self.holder()) and rival != ours:
                raise Refusal(
                    f"Another metatrail, on {rival['node']}, is working in {self.uri}.\n"
                    f"If it has died, its claim ends within {LEASE_SECONDS:g} s."
                )

        def renew() -> None:
            while not self._lost and not ended.wait(RENEW_SECONDS):
                with suppress(Refusal, OSError):  # the driver's own next write reports an outage
                    self._lost = self.holder() not in (None, ours)
                    if not self._lost:
                        self._upload(card, LEASE)

        refuse_rival()
        with self._reaching(Refusal):
            self._upload(card, LEASE)
        time.sleep(SETTLE_SECONDS)
        refuse_rival()
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        self.leased = True
        try:
            yield
        finally:
            ended.set()
            renewer.join()
            with suppress(SweepError):
                if not self._lost:
                    self.delete(LEASE)
            self.leased = False

    def _list(self, folder: str = "") -> dict[str, fs.FileInfo]:
        start = f"{self.root}/{folder}".rstrip("/")
        found = self.files.get_file_info(fs.FileSelector(start, True, recursive=True))
        named = {info.path.removeprefix(f"{self.root}/"): info for info in found if info.is_file}
        return {name: info for name, info in named.items() if is_mirrored(name)}

    def _may_differ(self, name: str, info: fs.FileInfo) -> bool:
        if name.endswith(".json"):  # a record can change twice within S3's whole seconds
            return True
        return not name.startswith("trials/") and not self._is_copy(name, info)

    def _is_copy(self, name: str, info: fs.FileInfo) -> bool:
        path = self.folder / name
        stamp = (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
        return stamp == (info.size, info.mtime_ns)

    def _download(self, name: str, info: fs.FileInfo) -> None:
        # A driver elsewhere may just have removed it.
        with suppress(FileNotFoundError), replacing(self.folder / name) as draft:
            with self.files.open_input_file(info.path) as stream:
                draft.write_bytes(stream.read())
            os.utime(draft, ns=(info.mtime_ns, info.mtime_ns))

    def _upload(self, path: Path, name: str) -> None:
        """In one call, since an interrupt between opening and writing would store an empty file."""
        fs.copy_files(str(path), f"{self.root}/{name}", destination_filesystem=self.files)

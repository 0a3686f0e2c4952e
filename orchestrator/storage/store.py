"""A sweep's folder: the truth that MLflow and the report are views of.

    sweep.json                     format version, experiments, and the trials of each study
    trials/ID/trial.json           spec, status, curve and results
    trials/ID/HASH.safetensors     at most two checkpoints
    trials/ID/output.txt           what the trial printed and warned of, if anything
    replaced/                      trials set aside to be redone

Every file is written under another name and renamed, and a checkpoint before the record that
names it, so a kill at any moment leaves a consistent store.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from metatrail.datasets.cache import default_cache, mark, replacing
from metatrail.datasets.files.archives import short_hash
from metatrail.orchestrator.errors import Refusal, SweepError
from metatrail.orchestrator.storage.schema import FORMAT, Checkpoint, Sweep, Trial

if TYPE_CHECKING:
    from metatrail.orchestrator.storage.s3 import S3Folder

KEPT_CHECKPOINTS = 2  # the second serves if the newest turns out to be damaged
OUTPUT = "output.txt"
OUTPUT_START, OUTPUT_END = 100_000, 900_000  # the bytes that are kept of a longer output


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def write_together(files: dict[Path, bytes]) -> None:
    """Each file whole or not at all, and none before all are safely on the disk."""
    try:
        with ExitStack() as drafts:
            for path, content in reversed(files.items()):  # the stack renames the last one first
                with drafts.enter_context(replacing(path)).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
    except OSError as error:
        raise SweepError(
            f"Could not write {path}: {error.strerror}.\n"
            "What was stored is intact. Mend the cause and run the same command again."
        ) from error


def working_copy(uri: str) -> Path:
    """Where this machine keeps its copy of a sweep in S3."""
    if not uri.startswith("s3://") or "@" in uri or "?" in uri:
        raise Refusal(
            "A sweep lies in a folder or at s3://BUCKET/PATH, with no user, password or query.\n"
            "Give those through AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    server = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return default_cache() / "s3" / short_hash(f"{server} {uri}")[:16]


class Store:
    def __init__(self, place: Path | str) -> None:
        self.bucket: S3Folder | None = None
        if "://" not in str(place):
            self.folder = Path(place).expanduser().resolve()
            self.place = str(self.folder)
            return
        from metatrail.orchestrator.storage import s3

        self.place = str(place).rstrip("/")
        self.folder = working_copy(self.place)
        self.bucket = s3.S3Folder(self.place, self.folder)
        if not self._is_locked_here():  # else a driver here keeps the copy current
            with self.locked():
                self.bucket.pull()

    def write(self, name: str, content: bytes) -> None:
        """Any file of the sweep, such as `summary.csv`."""
        write_together({self.folder / name: content})
        if self.bucket:
            self.bucket.push(name)

    def adopt(self, folder: str) -> None:
        """Take in files that were written straight into `self.folder`, such as a model."""
        if self.bucket:
            self.bucket.push_missing(folder)

    def move(self, name: str, target: str) -> None:
        if self.bucket:
            self.bucket.move(name, target)
        (self.folder / target).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).rename(self.folder / target)

    def remove(self, name: str) -> None:
        """A file, or a folder with all in it."""
        path = self.folder / name
        if self.bucket:
            for each in (each for each in (path, *path.rglob("*")) if each.is_file()):
                self.bucket.delete(each.relative_to(self.folder).as_posix())
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    @property
    def _lock(self) -> FileLock:
        return FileLock(self.folder / ".lock", blocking=False)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer of the folder. The system drops the lock when its holder dies."""
        lock = self._lock
        try:
            mark(self.folder)
            lock.acquire(blocking=True, timeout=0.5)  # `is_locked` holds it for an instant
        except Timeout:
            raise Refusal(
                f"Another metatrail is working in {self.place}.\n"
                "Wait for it, watch it with `metatrail status`, or choose another out=."
            ) from None
        except OSError as error:
            remedy = "Set XDG_CACHE_HOME to" if self.bucket else "Put the sweep (out=) in"
            raise Refusal(
                f"Cannot write to {self.folder}: {error.strerror}.\n"
                f"{remedy} a folder that you can write to."
            ) from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def driven(self) -> Iterator[None]:
        """Be the sweep's only driver, on any machine."""
        with self.locked(), self.bucket.lease() if self.bucket else nullcontext():
            if self.bucket:
                self.bucket.pull()  # another driver may have written until now
            yield

    def is_locked(self) -> bool:
        return self._is_locked_here() or bool(self.bucket and self.bucket.holder())

    def _is_locked_here(self) -> bool:
        try:
            with self._lock:
                return False
        except Timeout:
            return True
        except OSError:  # a read-only copy, in which no driver can be working
            return False

    def has_sweep(self) -> bool:
        return (self.folder / "sweep.json").is_file()

    def sweep(self) -> Sweep:
        path = self.folder / "sweep.json"
        if not self.has_sweep():
            raise Refusal(f"{self.place} holds no sweep: it has no sweep.json.")
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT:
                raise Refusal(
                    f"{self.place} was written in format {content['format']}, and this version "
                    f"reads up to format {FORMAT}. Upgrade Metatrail; nothing was changed."
                )
            return Sweep.model_validate(content)
        except (ValueError, KeyError, TypeError):
            raise Refusal(
                f"{self.place}/sweep.json is damaged. Delete it and run the sweep's command again: "
                "the trials are stored apart from it."
            ) from None

    def save_sweep(self, sweep: Sweep) -> None:
        self.write("sweep.json", sweep.model_dump_json(indent=1).encode())

    def trial_ids(self) -> list[str]:
        return sorted(path.parent.name for path in self.folder.glob("trials/*/trial.json"))

    def trial(self, trial_id: str) -> Trial | None:
        """None if the trial has not started."""
        path = self.folder / "trials" / trial_id / "trial.json"
        try:
            return Trial.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise Refusal(
                f"{self.place}/trials/{trial_id}/trial.json is damaged. "
                "Delete its folder, and the next run will redo that one trial."
            ) from None

    def save_trial(self, trial: Trial, checkpoint: bytes | None = None) -> None:
        """Write the record, and with it a new checkpoint; drop those that it no longer names."""
        folder, before = f"trials/{trial.id}", self.trial(trial.id) if self.bucket else None
        if checkpoint is not None:
            digest = hashlib.sha256(checkpoint).hexdigest()
            newest = Checkpoint(file=f"{digest[:16]}.safetensors", sha256=digest)
            self.write(f"{folder}/{newest.file}", checkpoint)
            trial.checkpoints = [newest, *trial.checkpoints][:KEPT_CHECKPOINTS]
        trial.updated_ms = now_ms()
        self.write(f"{folder}/trial.json", trial.model_dump_json().encode())
        named = {"trial.json", *(kept.file for kept in trial.checkpoints)}
        for path in (self.folder / folder).iterdir():
            if path.name not in named and path.suffix in {".safetensors", ".partial"}:
                path.unlink()
        if self.bucket and before:
            for file in {stored.file for stored in before.checkpoints} - named:
                self.bucket.delete(f"{folder}/{file}")

    def output_file(self, trial_id: str) -> Path:
        return self.folder / "trials" / trial_id / OUTPUT

    def add_output(self, trial_id: str, text: str) -> None:
        path = self.output_file(trial_id)
        content = (path.read_bytes() if path.is_file() else b"") + text.encode(errors="replace")
        if len(content) > OUTPUT_START + OUTPUT_END:
            kept = content[:OUTPUT_START], content[-OUTPUT_END:]
            content = b"\n[...]\n".join(part.decode(errors="ignore").encode() for part in kept)
        self.write(f"trials/{trial_id}/{OUTPUT}", content)

    def checkpoint(self, trial: Trial) -> bytes | None:
        """The newest checkpoint that is whole."""
        for stored in trial.checkpoints:
            name = f"trials/{trial.id}/{stored.file}"
            content = self._whole(name, stored.sha256)
            if content is None and self.bucket:
                self.bucket.fetch(name)
                content = self._whole(name, stored.sha256)
            if content is not None:
                return content
        return None

    def _whole(self, name: str, sha256: str) -> bytes | None:
        path = self.folder / name
        content = path.read_bytes() if path.is_file() else b""
        return content if hashlib.sha256(content).hexdigest() == sha256 else None

    def set_aside(self, trial: Trial) -> None:
        self.move(f"trials/{trial.id}", f"replaced/{trial.id}-{trial.created_ms}")

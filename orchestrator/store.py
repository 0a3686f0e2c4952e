"""A sweep's folder: the truth that MLflow and the report are views of.

    sweep.json                     format version, experiments, and the trials of each study
    trials/ID/trial.json           spec, status, curve and results
    trials/ID/HASH.safetensors     at most two checkpoints
    replaced/                      trials set aside to be redone

Every file is written under another name and renamed, and a checkpoint before the record that
names it, so a kill at any moment leaves a consistent store.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from metatrail.orchestrator.errors import Refusal, SweepError
from metatrail.orchestrator.records import FORMAT, Checkpoint, Sweep, Trial

KEPT_CHECKPOINTS = 2  # the second serves if the newest turns out to be damaged


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise SweepError(
            f"Could not write {path}: {error.strerror}.\n"
            "What was stored is intact. Mend the cause and run the same command again."
        ) from error


class Store:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder).expanduser().resolve()

    def write(self, name: str, content: bytes) -> None:
        """Any file of the sweep, such as `summary.csv`."""
        write_atomically(self.folder / name, content)

    @property
    def _lock(self) -> FileLock:
        return FileLock(self.folder / ".lock", blocking=False)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system drops the lock when its holder dies."""
        lock = self._lock
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=True, timeout=0.5)  # `is_locked` holds it for an instant
        except Timeout:
            raise Refusal(
                f"Another metatrail is working in {self.folder}.\n"
                "Wait for it, watch it with `metatrail status`, or choose another out=."
            ) from None
        except OSError as error:
            raise Refusal(f"Cannot write to {self.folder}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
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
            raise Refusal(f"{self.folder} holds no sweep: it has no sweep.json.")
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT:
                raise Refusal(
                    f"{self.folder} was written in format {content['format']}, and this version "
                    f"reads up to format {FORMAT}. Upgrade Metatrail; nothing was changed."
                )
            return Sweep.model_validate(content)
        except (ValueError, KeyError, TypeError):
            raise Refusal(
                f"{path} is damaged. Delete it and run the sweep's command again: "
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
                f"{path} is damaged. Delete its folder, and the next run will redo that one trial."
            ) from None

    def save_trial(self, trial: Trial, checkpoint: bytes | None = None) -> None:
        """Write the record, and with it a new checkpoint; drop those that it no longer names."""
        folder = f"trials/{trial.id}"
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

    def checkpoint(self, trial: Trial) -> bytes | None:
        """The newest checkpoint that is whole."""
        for stored in trial.checkpoints:
            path = self.folder / "trials" / trial.id / stored.file
            content = path.read_bytes() if path.is_file() else b""
            if hashlib.sha256(content).hexdigest() == stored.sha256:
                return content
        return None

    def set_aside(self, trial: Trial) -> None:
        replaced = self.folder / "replaced"
        replaced.mkdir(exist_ok=True)
        (self.folder / "trials" / trial.id).rename(replaced / f"{trial.id}-{trial.created_ms}")

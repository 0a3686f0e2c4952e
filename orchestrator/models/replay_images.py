"""The training images that an online model replays. They lie in its sweep, and not in the model,
which can therefore be shared."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from metatrail.algorithms.core import Task
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.storage.checkpoint import pack, unpack
from metatrail.orchestrator.storage.store import write_together


class Withheld(Task):
    """A task whose images are elsewhere. Only a learner that asks for them is stopped."""

    def take(self, *_: Any, **__: Any) -> NoReturn:
        raise images_missing()

    balanced = take


def images_missing() -> Refusal:
    return Refusal(
        "This model learns by replaying its training images, which are not on this machine.\n"
        "Load it from its sweep's folder, rerunning the sweep if OUT/replay is gone, or ask its "
        "owner for a copy made with save(FOLDER, with_images=True)."
    )


def users_folder() -> Path:
    """For taught models, whose images no sweep could make again. So it is not in the cache."""
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return data.resolve() / "metatrail" / "replay"


def as_state(task: Task) -> dict[str, Any]:
    return {"inputs": task.pool, "labels": torch.from_numpy(task.labels), "ways": task.ways}


def from_state(stored: dict[str, Any]) -> Task:
    labels = stored["labels"].numpy()
    return Task(stored["inputs"], np.arange(len(labels)), labels, stored["ways"])


def put(task: Task, folder: Path) -> str:
    """Returns the file's name. It follows from the content, so that models share files."""
    content = pack(as_state(task))
    path = folder / _name(content)
    if not (path.is_file() and path.read_bytes() == content):
        write_together({path: content})
    return path.name


def find(names: list[str], folders: Iterable[Path]) -> tuple[Path, dict[str, Task]] | None:
    """The first of the folders that has all these tasks whole, and the tasks by name."""
    for folder in folders:
        try:
            contents = {name: (folder / name).read_bytes() for name in names}
        except OSError:
            continue
        if all(name == _name(content) for name, content in contents.items()):
            return folder, {name: from_state(unpack(x, "cpu")) for name, x in contents.items()}
    return None


def _name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.safetensors"

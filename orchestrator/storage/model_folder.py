"""A model's folder: writing one without harm to other files, and telling whose it is."""

import hashlib
from pathlib import Path

from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.storage.schema import ModelCard, Trial
from metatrail.orchestrator.storage.store import write_together

CARD, WEIGHTS, ENTRY_POINT, SOURCE = "model.json", "model.safetensors", "MLmodel", "learner.py"
FILES = (CARD, WEIGHTS, ENTRY_POINT, SOURCE)
REPLAY = "replay"  # the folder of a sweep that holds the images which its models replay
MLMODEL = b"""\
flavors:
  python_function:
    loader_module: metatrail.orchestrator.api
"""
LONGEST_HEADER = 100_000_000  # safetensors' own limit


def read_card(folder: Path) -> ModelCard | None:
    try:
        return ModelCard.model_validate_json((folder / CARD).read_bytes())
    except (OSError, ValueError):
        return None


def write_model(folder: Path, card: ModelCard, weights: bytes, source: str | None) -> None:
    """An earlier model of ours is replaced, and no other file is."""
    card = card.model_copy(update={"sha256": hashlib.sha256(weights).hexdigest()})
    files = {WEIGHTS: weights, ENTRY_POINT: MLMODEL}
    if source is not None:
        files[SOURCE] = source.encode()
    files[CARD] = card.model_dump_json(indent=1).encode()
    for name, content in files.items():
        if (folder / name).exists() and not _may_replace(folder / name, content):
            raise Refusal(
                f"{folder / name} is not part of a Metatrail model, and would be written over. "
                "Save to another folder."
            )
    write_together({folder / name: content for name, content in files.items()})


def _may_replace(path: Path, content: bytes) -> bool:
    if not path.is_file():
        return False
    if path.name == WEIGHTS:  # whose header lists the tensor that `pack` always writes
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            return b'"structure":{"dtype":"U8"' in file.read(min(length, LONGEST_HEADER))
    if path.name == CARD:
        return read_card(path.parent) is not None
    return path.read_bytes() == content  # an edited learner.py may be the only copy


def is_export_of(folder: Path, trial: Trial | None) -> bool:
    """Whether the folder has this very trial's model, whole and as the sweep wrote it."""
    card = read_card(folder)
    if not (card and trial and (card.trial, card.created_ms) == (trial.id, trial.created_ms)):
        return False
    # Format 1 does not say who saved a model. An online one may have been taught, and holds images.
    if not (card.exported or (card.format == 1 and card.spec.kind == "few_shot")):
        return False
    needed = [WEIGHTS, ENTRY_POINT, *([SOURCE] if card.spec.learner.is_users_own else [])]
    if not all((folder / name).is_file() for name in needed):
        return False
    return hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest() == card.sha256

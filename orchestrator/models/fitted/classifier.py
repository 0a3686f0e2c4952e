"""A fitted classifier: it labels images, and is saved and opened."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import safetensors.numpy

from metatrail.datasets.cache import is_writable, nearest_existing
from metatrail.datasets.types import Picture
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models.fitted.card import CARD, FORMAT, Card
from metatrail.orchestrator.models.fitted.encoder import Encoded, Encoder, Graph
from metatrail.orchestrator.models.fitted.seen import Seen
from metatrail.orchestrator.models.paths import PathLike, image_files

if TYPE_CHECKING:
    from metatrail.orchestrator.models.fitted.evaluation import Evaluation
    from metatrail.orchestrator.models.support import Support

GRAPHS = {name: f"{name}.onnx" for name in ("backbone", "network", "head")}
SEEN = "support.safetensors"


class Answer(NamedTuple):
    path: str
    label: str
    probability: float  # given that the image is of one of the classes
    known: bool
    familiarity: float  # from -1 to 1


@dataclass(frozen=True)
class FittedClassifier:
    card: Card
    encoder: Encoder  # ends in the head
    seen: Seen

    @property
    def labels(self) -> list[str]:
        return self.card.labels

    def __str__(self) -> str:
        found, images = self.card.calibration, len(self.seen.labels)
        what = f"{len(self.labels):,} classes from {images:,} images, on {self.card.source}."
        if not found.held_out:
            return (
                f"{what}\nNo class has a second image to hold out, so probabilities and `known` "
                "are not calibrated."
            )
        return (
            f"{what}\nOf {found.held_out:,} images held out in turn, {found.accuracy:.1f}% were "
            f"right; chance is {1 / len(self.labels):.1%}.\nAbout {found.false_alarms:.0%} of "
            "such images will get known=no."
        )

    def predict(self, paths: PathLike | Iterable[PathLike], top: int = 1) -> list[Answer]:
        """For image files and the images in and below any folders, each one's likeliest labels."""
        return list(self.answers(paths, top))

    def answers(self, paths: PathLike | Iterable[PathLike], top: int = 1) -> Iterator[Answer]:
        """`predict`, as they come."""
        if top < 1:
            raise Refusal(f"top must be 1 or more, not {top}.")
        pictures = [Picture(str(path)) for path in image_files(paths)]
        encoded = self.encoder.all(pictures, "Labelling")
        return (x for picture, found in encoded for x in self.answer(picture.path, found, top))

    def answer(self, name: str, found: Encoded, top: int) -> list[Answer]:
        chances, familiarity, known = (each[0] for each in found.outputs)
        return [
            Answer(name, self.labels[n], float(chances[n]), bool(known), float(familiarity))
            for n in np.argsort(-chances, kind="stable")[:top]
        ]

    def evaluate(self, images: Support, *settings: str) -> Evaluation:
        """On labelled images that it has not seen. Those of other classes count as unknown."""
        from metatrail.orchestrator.models.fitted.evaluation import evaluate

        return evaluate(self, images, settings)

    def export_onnx(self, file: PathLike) -> None:
        """One file from a photo's pixels to its label, which ONNX Runtime alone can run."""
        from metatrail.orchestrator.models.fitted.onnx_file import write_onnx

        write_onnx(self.encoder, self.labels, Path(file).expanduser())

    def save(self, folder: PathLike) -> None:
        """An earlier classifier there is replaced, and no other file is."""
        from metatrail.orchestrator.models.fitted.mlflow_files import mlflow_files
        from metatrail.orchestrator.storage.store import write_together

        path = Path(folder).expanduser()
        check_free(path)
        files = {GRAPHS[name]: graph.content for name, graph in self.encoder.graphs.items()}
        files[SEEN] = safetensors.numpy.save(self.seen._asdict())
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        card = self.card.model_copy(update={"sha256": digests})
        files |= mlflow_files() | {CARD: json.dumps(card.model_dump(), indent=1).encode()}
        write_together({path / name: content for name, content in files.items()})
        for name in set(GRAPHS.values()) - set(files):
            (path / name).unlink(missing_ok=True)


def is_classifier(folder: PathLike) -> bool:
    return (Path(folder).expanduser() / CARD).is_file()


def check_writable(folder: Path) -> None:
    if not (nearest_existing(folder).is_dir() and is_writable(folder)):
        raise Refusal(f"Cannot write to {folder}. Choose another folder.")


def check_free(folder: Path) -> None:
    check_writable(folder)
    if not folder.exists() or not any(folder.iterdir()):
        return
    try:
        Card.model_validate(json.loads((folder / CARD).read_bytes()))
    except (OSError, ValueError):
        raise Refusal(
            f"{folder} holds something other than a classifier. Save to a new or empty folder."
        ) from None


def open_classifier(folder: PathLike) -> FittedClassifier:
    path = Path(folder).expanduser()
    if not is_classifier(path):
        model = path if (path / "model.json").is_file() else "MODEL"
        raise Refusal(
            f"{path} is not a classifier. Make one with: "
            f"metatrail fit {model} --support IMAGES --out CLASSIFIER"
        )
    try:
        stored = json.loads((path / CARD).read_bytes())
        if stored["format"] > FORMAT:
            raise Refusal(f"{path} is in format {stored['format']}. Upgrade Metatrail to open it.")
        card = Card.model_validate(stored)
    except (ValueError, KeyError, TypeError):
        raise damaged(path / CARD) from None

    def read(name: str) -> bytes:
        content = (path / name).read_bytes() if (path / name).is_file() else b""
        if hashlib.sha256(content).hexdigest() != card.sha256.get(name):
            raise damaged(path / name)
        return content

    graphs = {name: Graph(read(file)) for name, file in GRAPHS.items() if file in card.sha256}
    seen = Seen(**safetensors.numpy.load(read(SEEN)))
    return FittedClassifier(card, Encoder(card.preprocessing, graphs), seen)


def damaged(path: Path) -> Refusal:
    return Refusal(f"{path} is damaged or missing. Copy the classifier again, or fit it anew.")

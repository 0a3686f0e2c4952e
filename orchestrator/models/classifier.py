"""A model that has been adapted to some classes, and labels image files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metatrail.algorithms.core import Predictor, to_inputs
from metatrail.datasets.sharding.decoding import read_inputs
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models.paths import PathLike, image_files

IMAGES_AT_ONCE = 64


class Prediction(NamedTuple):
    path: str
    label: str
    probability: float


@dataclass(frozen=True)
class Classifier:
    labels: list[str]
    predictor: Predictor
    preprocessing: dict[str, Any]

    def logits(self, paths: Sequence[PathLike]) -> Tensor:
        """`[images, labels]`. Each row depends on its own image and the support images alone."""
        files, found = [Path(path) for path in paths], []
        for start in range(0, len(files), IMAGES_AT_ONCE):
            stored = read_inputs(files[start : start + IMAGES_AT_ONCE], self.preprocessing)
            found.append(self.predictor(to_inputs(torch.from_numpy(stored))[None])[0])
        logits = torch.cat(found)
        if not logits.isfinite().all():
            raise Refusal(
                "The model diverged on these support images. Try another learner's model."
            )
        return logits

    def predict(self, paths: PathLike | Iterable[PathLike]) -> list[Prediction]:
        """Label image files, and the images in and below any folders."""
        files = list(image_files(paths))
        if not files:
            return []
        chances, chosen = self.logits(files).softmax(-1).max(-1)
        labels = (self.labels[index] for index in chosen.tolist())
        return list(map(Prediction, map(str, files), labels, chances.tolist()))

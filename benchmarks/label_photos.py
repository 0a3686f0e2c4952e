"""Labelling JPEG files, decoding included, beside a plain `transformers` loop. Both are loaded."""

import os
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.timing import Row, interleaved
from metatrail.orchestrator import api
from metatrail.orchestrator.models.fitted import encoder

BACKBONE = "google/siglip-base-patch16-224"
PHOTOS = {"cpu": 16, "cuda": 512}
SHOTS, BATCH = 2, 32


def label_photos(device: str) -> list[Row]:
    with (
        TemporaryDirectory() as folder,
        patch.dict(os.environ, OMP_NUM_THREADS=str(torch.get_num_threads())),
        patch.object(encoder, "has_gpu", lambda: device == "cuda"),
    ):
        classes = write_photos(Path(folder), SHOTS + PHOTOS[device] // 2)
        support = {label: files[:SHOTS] for label, files in classes.items()}
        photos = [file for files in classes.values() for file in files[SHOTS:]]
        classifier, loop = api.fit(BACKBONE, support), PlainLoop(support, device)
        found: dict[str, list[str]] = {}
        runs = {
            "ours": lambda: found.update(ours=[x.label for x in classifier.predict(photos)]),
            "transformers": lambda: found.update(theirs=loop.predict(photos)),
        }
        timings = interleaved(runs, rounds=3)
    assert found["ours"] == found["theirs"], "the labels differ"
    return [Row("label_photos", timings.pop("ours"), timings)]


def write_photos(folder: Path, each: int) -> dict[str, list[Path]]:
    """Views of scikit-learn's two photos, at 640 by 480 pixels."""
    random, classes = np.random.default_rng(0), dict[str, list[Path]]()
    for label, pixels in enumerate(load_sample_images().images):
        files = classes[str(label)] = [folder / f"{label}-{n}.jpg" for n in range(each)]
        for file, (left, top) in zip(files, random.integers(60, size=(each, 2)), strict=True):
            view = Image.fromarray(pixels[top : top + 360, left : left + 480])
            view.resize((640, 480)).save(file, quality=90)
    return classes


class PlainLoop:
    """The nearest class mean of the model's own features."""

    def __init__(self, support: dict[str, list[Path]], device: str) -> None:
        self.processor = transformers.AutoImageProcessor.from_pretrained(BACKBONE, backend="pil")
        self.model = transformers.AutoModel.from_pretrained(BACKBONE).vision_model.to(device)
        self.labels, self.device = list(support), device
        self.means = torch.stack([self.embed(files).mean(0) for files in support.values()])

    @torch.inference_mode()
    def embed(self, files: list[Path]) -> torch.Tensor:
        features = []
        for batch in batched(files, BATCH):
            images = [Image.open(file).convert("RGB") for file in batch]
            inputs = self.processor(images, return_tensors="pt").to(self.device)
            features.append(self.model(**inputs).pooler_output)
        return torch.nn.functional.normalize(torch.cat(features))

    def predict(self, files: list[Path]) -> list[str]:
        return [self.labels[n] for n in (self.embed(files) @ self.means.T).argmax(1).tolist()]

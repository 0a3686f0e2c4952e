"""`auto`: tries a short list of backbones on a sample of the user's images."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from metatrail.datasets.cache import locked, replacing
from metatrail.datasets.files.archives import short_hash
from metatrail.datasets.sharding import backbone
from metatrail.datasets.types import Picture
from metatrail.orchestrator.models.fitted.backbone_graph import backbone_graph
from metatrail.orchestrator.models.fitted.calibration import held_out
from metatrail.orchestrator.models.fitted.encoder import Encoder
from metatrail.orchestrator.models.fitted.heads import closed_form
from metatrail.orchestrator.models.fitted.seen import read

AUTO = "auto"
# The cheapest first. The last is the best on most photos, and so is taken when nothing can be told.
CANDIDATES = ("microsoft/resnet-18", "facebook/dinov2-small", "google/siglip-base-patch16-224")
SAMPLE, SHOTS, FEWEST = 200, 5, 50  # images
AS_GOOD = 1.0  # points of accuracy, within which a cheaper one is taken


class Tried(NamedTuple):
    name: str
    accuracy: float
    milliseconds: float  # an image, on this machine


def choose(
    classes: Sequence[Sequence[Picture]], levels: dict[str, Any], cache: Path
) -> tuple[str, list[str]]:
    """A name, and lines that say why. The choice is remembered, so that a sweep resumes with it."""
    sample = sample_of(classes)
    count = sum(map(len, sample))
    untried = CANDIDATES[-1], [f"Too few images to compare backbones, so it is {CANDIDATES[-1]}."]
    if count < FEWEST or len(sample) < 2:
        return untried
    digests = [[each.digest or str(each) for each in own] for own in sample]
    memo = cache / "backbones" / f"{short_hash(str([CANDIDATES, digests, levels]))}.choice.json"
    tried = []
    with suppress(OSError, ValueError):
        tried = [Tried(*each) for each in json.loads(memo.read_text())]
    if not tried:
        for name in CANDIDATES:
            if (found := trial(name, sample, levels, cache)) is None:
                return untried
            tried.append(found)
        with locked(memo), replacing(memo) as draft:
            draft.write_text(json.dumps(tried))
    best = max(each.accuracy for each in tried)
    chosen = next(each.name for each in tried if each.accuracy >= best - AS_GOOD)
    width = max(map(len, CANDIDATES))
    return chosen, [
        f"Backbones on {count} images of {len(sample)} classes, each held out in turn:",
        *(
            f"  {name:<{width}}  {accuracy:5.1f}%  {cost:4.0f} ms an image"
            + "  (chosen)" * (name == chosen)
            for name, accuracy, cost in tried
        ),
    ]


def sample_of(classes: Sequence[Sequence[Picture]]) -> list[list[Picture]]:
    """By content, so that it owes nothing to names or order."""
    usable = [
        sorted(own, key=lambda picture: picture.digest)
        for own in classes
        if len({each.group or each for each in own}) > 1
    ]
    usable.sort(key=lambda own: short_hash(own[0].digest))
    usable = usable[: SAMPLE // SHOTS]
    return [own[: SAMPLE // len(usable)] for own in usable]


def trial(
    name: str, sample: list[list[Picture]], levels: dict[str, Any], cache: Path
) -> Tried | None:
    """None if each class's images are copies of one."""
    model = backbone.describe(name, cache)
    graphs = {"backbone": backbone_graph(model, cache)}
    encoder = Encoder({"backbone": model, "levels": levels}, graphs)
    pictures = [each for own in sample for each in own]
    list(encoder.each(pictures[:2]))  # so that loading is not timed
    started = time.perf_counter()
    seen = read(encoder, pictures, f"Trying {name}")
    cost = 1000 * (time.perf_counter() - started) / len(pictures)
    seen = seen._replace(labels=np.repeat(np.arange(len(sample)), list(map(len, sample))))
    found = held_out(closed_form, torch.from_numpy(seen.features), seen)
    return Tried(name, found.accuracy, cost) if found else None

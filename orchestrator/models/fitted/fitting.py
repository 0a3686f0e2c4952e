"""Fits a classifier: from a backbone, from an exported model, or by extending an earlier one."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from metatrail.algorithms.core import to_inputs
from metatrail.datasets.cache import default_cache
from metatrail.datasets.files.duplicates import with_one_label, without_identical
from metatrail.datasets.sharding import backbone
from metatrail.datasets.sources.own.labelled_image import composed
from metatrail.datasets.types import ImageClass, Picture
from metatrail.orchestrator.errors import Refusal, nearest
from metatrail.orchestrator.models.fitted.backbone_choice import AUTO, choose
from metatrail.orchestrator.models.fitted.backbone_graph import backbone_graph
from metatrail.orchestrator.models.fitted.calibration import FOLDS, calibrated, held_out
from metatrail.orchestrator.models.fitted.card import Calibration, Card
from metatrail.orchestrator.models.fitted.classifier import (
    FittedClassifier,
    is_classifier,
    open_classifier,
)
from metatrail.orchestrator.models.fitted.encoder import Encoder, Graph
from metatrail.orchestrator.models.fitted.heads import Head, by_adapting, closed_form
from metatrail.orchestrator.models.fitted.seen import Seen, read
from metatrail.orchestrator.models.model import Model, load
from metatrail.orchestrator.models.paths import PathLike
from metatrail.orchestrator.models.support import (
    Classes,
    Support,
    labelled_images,
    reading_from,
    require_two,
    with_levels,
    with_lone_class,
)

EARLIER = "an image of the classifier"  # in place of its path, which is not kept
FALSE_ALARMS = 0.05
ADAPTED_FOLDS = 5  # an adaptation takes seconds


class Start(NamedTuple):
    """What is fitted to."""

    name: str
    encoder: Encoder  # without a head
    adapting: Model | None = None  # a model that has to be given the support itself


def fit(
    model: PathLike | Model | FittedClassifier,
    support: Support | None = None,
    *settings: str,
    drop: Sequence[str] = (),
    false_alarms: float | None = None,
    trust_code: bool = False,
) -> FittedClassifier:
    """`model` is a backbone's name or `auto`, an exported model, or a classifier to extend.

    `settings` are the `data.KEY=VALUE` that say how the support is read. `drop` names classes to
    take out of the classifier first. `false_alarms` is the share of the classes' own images that
    may be called unknown.
    """
    if false_alarms is not None and not 0 < false_alarms < 1:
        raise Refusal(f"The rate of false alarms must lie between 0 and 1, not {false_alarms}.")
    if not isinstance(model, Model | FittedClassifier) and is_classifier(model):
        model = open_classifier(model)
    earlier = model if isinstance(model, FittedClassifier) else None
    if earlier is None and (drop or support is None):
        raise Refusal(
            "Only a classifier has classes to keep or drop. Give --support, and no --drop."
        )
    reading, kept = reading_from(settings), kept_classes(earlier, drop) if earlier else []
    support = with_lone_class(support) if earlier else support
    given = [] if support is None else labelled_images(support, reading)
    classes = merged(kept, given, skip=reading.unmatched == "skip")
    require_two(classes)

    if model == AUTO:
        pictures = [each for one in classes for each in one.train]
        levels = with_levels({}, pictures, reading).get("levels", {})
        model, why = choose([each.train for each in classes], levels, default_cache())
        logging.getLogger(__name__).warning("\n".join(why))
    start = start_of(model, trust_code)
    new = [each for one in classes for each in one.train if each.path != EARLIER]
    before = start.encoder.preprocessing
    encoder = replace(start.encoder, preprocessing=with_levels(before, new, reading))
    if (
        earlier
        and not before.get("levels", {}).items() <= encoder.preprocessing.get("levels", {}).items()
    ):
        raise Refusal("These images need another range of levels. Fit to all images anew.")
    known = encoded(encoder, classes, earlier.seen if earlier else None)
    encoder.unload()  # which makes room for the fit

    labels, stored = [each.name for each in classes], torch.from_numpy(known.features)
    fit_head = by_adapting(start.adapting, labels) if start.adapting else closed_form
    asked = false_alarms or (earlier.card.asked_false_alarms if earlier else FALSE_ALARMS)
    found = held_out(fit_head, stored, known, ADAPTED_FOLDS if start.adapting else FOLDS)
    calibration = calibrated(found, asked, are_cosines=not start.adapting)
    head = head_graph(fit_head(stored, known.labels), calibration, stored[:1].clone())
    card = Card(
        source=start.name,
        labels=labels,
        preprocessing=encoder.preprocessing,
        calibration=calibration,
        asked_false_alarms=asked,
    )
    if start.adapting:
        known = known._replace(features=np.empty((len(stored), 0), np.float32))
    return FittedClassifier(card, encoder.followed_by("head", head), known)


def kept_classes(earlier: FittedClassifier, drop: Sequence[str]) -> Classes:
    if not earlier.seen.features.size:
        raise Refusal(
            "This classifier cannot be changed without its old images, since "
            f"{earlier.card.source} adapts its network to them.\nFit the exported model again, to "
            "old and new images together. One from a backbone has no such need."
        )
    dropped = {composed(label) for label in ([drop] if isinstance(drop, str) else drop)}
    for label in dropped.difference(earlier.labels):
        raise Refusal(f"The classifier has no class {label}. {nearest(label, earlier.labels)}")
    members: list[list[Picture]] = [[] for _ in earlier.labels]
    for label, digest in zip(earlier.seen.labels, earlier.seen.digest_texts(), strict=True):
        members[label].append(Picture(EARLIER, digest=digest))
    classes = map(ImageClass, earlier.labels, members)
    return [each for each in classes if each.name not in dropped]


def merged(kept: Classes, given: Classes, skip: bool) -> Classes:
    """Each image once, in an order that owes nothing to when it came."""
    members: dict[str, list[Picture]] = {}
    for each in (*kept, *given):
        members.setdefault(composed(str(each.name)), []).extend(each.train)
    classes = [ImageClass(x, sorted(members[x], key=lambda p: p.digest)) for x in sorted(members)]
    classes, disputed = with_one_label(classes, skip)
    for left_out in disputed:
        logging.getLogger(__name__).warning(f"Left out. {left_out}")
    return [each for each in without_identical(classes)[0] if each.train]


def start_of(model: PathLike | Model | FittedClassifier, trust: bool) -> Start:
    if isinstance(model, FittedClassifier):
        graphs = {name: x for name, x in model.encoder.graphs.items() if name != "head"}
        return Start(model.card.source, replace(model.encoder, graphs=graphs))
    if isinstance(model, Model):
        return of_model(model)
    path = Path(model).expanduser()
    if path.is_dir() and not (path / "config.json").exists():
        return of_model(load(path, trust))
    described = backbone.describe(str(model), default_cache())
    graphs = {"backbone": backbone_graph(described, default_cache())}
    return Start(path.absolute().name, Encoder({"backbone": described}, graphs))


def of_model(model: Model) -> Start:
    model.require_images()
    name, encoder = model.card.spec.learner.name, Encoder(model.card.preprocessing, {})
    shape, dtype = model.card.spec.data.input_shape, torch.uint8
    if described := model.card.preprocessing.get("backbone"):
        encoder = encoder.followed_by("backbone", backbone_graph(described, default_cache()))
        dtype = torch.float32
    if (embed := model.embedder()) is None:
        return Start(name, encoder, adapting=model)
    network = graph_of(lambda x: embed(to_inputs(x)[None])[0], torch.zeros(1, *shape, dtype=dtype))
    return Start(name, encoder.followed_by("network", network))


def encoded(encoder: Encoder, classes: Classes, earlier: Seen | None) -> Seen:
    """Class by class. Only new images are read."""
    labelled = [(label, picture) for label, each in enumerate(classes) for picture in each.train]
    new = [picture for _, picture in labelled if picture.path != EARLIER]
    parts = [
        *([earlier] if earlier else []),
        *([read(encoder, new, "Reading", len(labelled))] if new else []),
    ]
    both = parts[0] if len(parts) == 1 else Seen(*map(np.concatenate, zip(*parts, strict=True)))
    rows = {digest: row for row, digest in enumerate(both.digest_texts())}
    ordered = both.take(np.array([rows[picture.digest] for _, picture in labelled]))
    return ordered._replace(labels=np.array([label for label, _ in labelled]))


def head_graph(head: Head, calibration: Calibration, example: Tensor) -> Graph:
    def answer(stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, familiarity = head(stored)
        chances = (calibration.sharpness * scores).softmax(1)
        return chances, familiarity, familiarity >= calibration.threshold

    with torch.no_grad():
        if not answer(example)[0].isfinite().all():
            raise Refusal(
                "The model diverged on these support images. Try another learner's model."
            )
    return graph_of(answer, example, ("probabilities", "familiarity", "known"))


def graph_of(
    function: Callable[[Tensor], object], example: Tensor, outputs: Sequence[str] = ("outputs",)
) -> Graph:
    from metatrail.orchestrator.models.fitted import tracing  # slow to import

    return Graph(tracing.serialised(tracing.trace(function, example, outputs)))

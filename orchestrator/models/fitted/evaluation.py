"""How well a classifier does on labelled images that it has not seen."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binomtest, mannwhitneyu

from metatrail.datasets.files.duplicates import without_identical
from metatrail.datasets.sources.own.labelled_image import composed
from metatrail.datasets.specs import SKIP, Choice, DataError, some
from metatrail.datasets.types import LeftOut, Picture
from metatrail.orchestrator.models.fitted.classifier import Answer, FittedClassifier
from metatrail.orchestrator.models.fitted.encoder import Array
from metatrail.orchestrator.models.fitted.seen import are_copies, sketches_of
from metatrail.orchestrator.models.paths import PathLike
from metatrail.orchestrator.models.support import (
    Support,
    labelled_images,
    reading_from,
    with_lone_class,
)

BINS, TOP, MOST_PAIRS = 10, 5, 20
KEEP_COPIES = "data.near_copies=keep"


class Marked(NamedTuple):
    picture: Picture
    truth: str
    answer: Answer
    in_top: bool


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Any]  # as in evaluation.json
    marked: list[Marked] = field(repr=False)
    classifier: FittedClassifier = field(repr=False)

    def __str__(self) -> str:
        (low, high), scores = self.scores["accuracy_interval"], self.scores
        lines = [
            f"Accuracy {scores['accuracy']:.1f}% (95% interval {low:.1f} to {high:.1f}) on "
            f"{scores['images']:,} images; chance is {scores['chance']:.1f}%.",
            f"Top-5 {scores['top5_accuracy']:.1f}%, calibration error "
            f"{scores['calibration_error']:.3f}, false alarms {scores['false_alarms']:.1%}.",
        ]
        if scores["unknown_images"]:
            lines.append(
                f"Of {scores['unknown_images']:,} images of other classes "
                f"({some(scores['unknown_classes'], 3)}), {scores['unknown_found']:.1%} got "
                f"known=no; AUROC {scores['unknown_auroc']:.3f}."
            )
        return "\n".join(lines)

    def save(self, folder: PathLike) -> None:
        """Writes evaluation.json and evaluation.html."""
        from metatrail.orchestrator.models.fitted.evaluation_page import write_evaluation

        write_evaluation(self, Path(folder).expanduser())


def evaluate(classifier: FittedClassifier, images: Support, settings: Sequence[str]) -> Evaluation:
    reading = reading_from([each for each in settings if each != KEEP_COPIES])
    classes, _ = without_identical(labelled_images(with_lone_class(images), reading))
    truths = {picture: composed(str(each.name)) for each in classes for picture in each.train}
    digests = set(classifier.seen.digest_texts())
    own = [picture for picture in truths if picture.digest in digests]
    pictures = [picture for picture in truths if picture.digest not in digests]
    if own and not (pictures and reading.unmatched == "skip"):
        raise DataError(
            f"{len(own):,} of these images are in the classifier's support, and would raise its "
            f"score: {some(own)}.\nEvaluate on images that it has not seen.",
            [Choice(SKIP, "leave them out")] if pictures else [],
        )
    if {truths[picture] for picture in pictures}.isdisjoint(classifier.labels):
        raise DataError(
            f"None of these classes ({some(sorted(set(truths.values())))}) is one of the "
            f"classifier's ({some(classifier.labels)}). Give them the same names."
        )

    marked, thumbnails = [], []
    for picture, found in classifier.encoder.all(pictures, "Labelling"):
        best = classifier.answer(str(picture), found, TOP)
        in_top = any(each.label == truths[picture] for each in best)
        marked.append(Marked(picture, truths[picture], best[0], in_top))
        thumbnails.append(found.thumbnail)
    copies = set() if KEEP_COPIES in settings else near_copies(classifier, marked, thumbnails)
    left_out = LeftOut.of("Images of the support", own)
    left_out += LeftOut.of("Near-copies of support images", sorted(map(str, copies)))
    for each in left_out:
        logging.getLogger(__name__).warning(f"Left out. {each}")
    marked = [each for each in marked if each.picture not in copies]
    scores = scores_of(marked, classifier.labels) | {"left_out": len(own) + len(copies)}
    return Evaluation(scores, marked, classifier)


def near_copies(
    classifier: FittedClassifier, marked: list[Marked], thumbnails: list[bytes]
) -> set[Picture]:
    """Those that were resized or recompressed from a support image of their class."""
    seen, sketches = classifier.seen, sketches_of([each.picture for each in marked], thumbnails)
    own = {label: seen.sketches[seen.labels == n] for n, label in enumerate(classifier.labels)}
    known = [(each, x) for each, x in zip(marked, sketches, strict=True) if each.truth in own]
    copies = {each.picture for each, x in known if are_copies(x, own[each.truth]).any()}
    if len(copies) > len(known) / 2:
        raise DataError(
            f"{len(copies):,} of these images are near-copies of the classifier's support: "
            f"{some(sorted(map(str, copies)))}.\nEvaluate on images that it has not seen.",
            [
                Choice(
                    {"data.near_copies": "keep"}, "if they are distinct and differ in fine detail"
                )
            ],
        )
    return copies


def scores_of(marked: list[Marked], labels: list[str]) -> dict[str, Any]:
    classes = set(labels)
    known = [each for each in marked if each.truth in classes]
    others = [each for each in marked if each.truth not in classes]
    right = np.array([each.answer.label == each.truth for each in known])
    interval = binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
    sizes = Counter(each.truth for each in known)
    hits = Counter(each.truth for each in known if each.answer.label == each.truth)
    pairs = Counter((x.truth, x.answer.label) for x in known if x.answer.label != x.truth)
    bins = calibration_bins(np.array([each.answer.probability for each in known]), right)
    gaps = (each["images"] * abs(each["right"] - each["probability"]) for each in bins)
    scores = {
        "images": len(known),
        "classes": len(labels),
        "accuracy": 100 * float(right.mean()),
        "accuracy_interval": [100 * float(end) for end in interval],
        "chance": 100 / len(labels),
        "top5_accuracy": 100 * sum(each.in_top for each in known) / len(known),
        "calibration_error": sum(gaps) / len(known),
        "false_alarms": sum(not each.answer.known for each in known) / len(known),
        "unknown_images": len(others),
    }
    if others:
        familiar, strange = ([x.answer.familiarity for x in part] for part in (known, others))
        wins = float(mannwhitneyu(familiar, strange, method="asymptotic").statistic)
        scores["unknown_auroc"] = wins / (len(known) * len(others))
        scores["unknown_found"] = sum(not each.answer.known for each in others) / len(others)
    return scores | {
        "unknown_classes": sorted({each.truth for each in others}),
        "recall": {x: {"images": sizes[x], "percent": 100 * hits[x] / sizes[x]} for x in sizes},
        "confused": [
            {"label": truth, "taken_for": guess, "images": count}
            for (truth, guess), count in pairs.most_common(MOST_PAIRS)
        ],
        "calibration": bins,
    }


def calibration_bins(chances: Array, right: Array) -> list[dict[str, float]]:
    """Of equal width, by the top label's probability."""
    places = np.minimum((chances * BINS).astype(int), BINS - 1)
    return [
        {
            "images": int((inside := places == place).sum()),
            "probability": float(chances[inside].mean()),
            "right": float(right[inside].mean()),
        }
        for place in np.unique(places)
    ]

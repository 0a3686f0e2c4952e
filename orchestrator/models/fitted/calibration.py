"""Probabilities and a threshold for unknown images, from support images held out in turn."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from metatrail.algorithms.whitening import USUAL_SHARPNESS
from metatrail.orchestrator.models.fitted.card import Calibration
from metatrail.orchestrator.models.fitted.encoder import Array
from metatrail.orchestrator.models.fitted.heads import IMAGES_AT_ONCE, FitHead
from metatrail.orchestrator.models.fitted.seen import Seen, are_copies

ENOUGH = 2000  # held-out images
FOLDS = 10
USUAL_THRESHOLD = 0.2  # suits one photo of each class, when nothing can be held out


class HeldOut(NamedTuple):
    scores: Tensor
    familiarity: Tensor
    labels: Tensor

    @property
    def accuracy(self) -> float:
        return 100 * float((self.scores.argmax(1) == self.labels).double().mean())


def held_out(fit: FitHead, stored: Tensor, seen: Seen, count: int = FOLDS) -> HeldOut | None:
    """The answers for images that a fit to the others has not seen."""
    found, total = [], 0
    for out in folds(seen, count):
        head, rows = fit(stored[~out], seen.labels[~out]), np.flatnonzero(out)
        rows = rows[np.argsort(seen.groups[rows], kind="stable")[:ENOUGH]]
        with torch.no_grad():
            for part in torch.from_numpy(rows).split(IMAGES_AT_ONCE):
                found.append((*head(stored[part]), torch.from_numpy(seen.labels)[part]))
        if (total := total + len(rows)) >= ENOUGH:
            break
    return HeldOut(*map(torch.cat, zip(*found, strict=True))) if found else None


def folds(seen: Seen, count: int) -> Iterator[Array]:
    """Masks that keep a class's groups and near-copies together, and never take all of it."""
    turns, taken = np.full(len(seen.labels), -1), 0
    for label in np.unique(seen.labels):
        rows = np.flatnonzero(seen.labels == label)
        units = units_of(seen.groups[rows], seen.sketches[rows])
        if units.any():
            turns[rows] = (taken + units) % count
            taken += units.max() + 1
    return (turns == turn for turn in range(min(count, taken)))


def units_of(groups: Array, sketches: Array) -> Array:
    """Numbers from 0, shared by the images of a group and by near-copies."""
    units = groups.copy()
    for row in range(len(units)):
        if (copies := are_copies(sketches[row], sketches[:row])).any():
            units[np.isin(units, units[:row][copies])] = units[row]
    return np.unique(units, return_inverse=True)[1]


def calibrated(found: HeldOut | None, false_alarms: float, are_cosines: bool) -> Calibration:
    usual = USUAL_SHARPNESS if are_cosines else 1.0
    if found is None:
        return Calibration(sharpness=usual, threshold=USUAL_THRESHOLD)
    # A new image falls below the k-th lowest of n with a chance of k / (n + 1).
    count = len(found.labels)
    rank = max(int(false_alarms * (count + 1)), 1)
    return Calibration(
        held_out=count,
        accuracy=found.accuracy,
        sharpness=sharpness_of(found, usual),
        threshold=float(found.familiarity.kthvalue(rank).values),
        false_alarms=rank / (count + 1),
    )


def sharpness_of(found: HeldOut, usual: float) -> float:
    """Temperature scaling of the chance that the top label is right.

    Targets are softened as by Platt (1999), so that a few right answers do not make it certain.
    """
    scores, doubt = found.scores.double(), 1 / (len(found.labels) + 2)
    best, chosen = scores.max(1, keepdim=True)
    targets = torch.where(chosen[:, 0] == found.labels, 1 - doubt, doubt)
    rivals = (scores - best).scatter(1, chosen, -math.inf)

    def loss(log_factor: float) -> float:
        odds = -(rivals * usual * math.exp(log_factor)).logsumexp(1)
        return float(torch.binary_cross_entropy_with_logits(odds, targets.double()).mean())

    return usual * math.exp(minimize_scalar(loss, bounds=(-7, 7), method="bounded").x)

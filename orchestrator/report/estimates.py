"""Statistics of plain values: means, intervals, ranks and paired differences."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NORMAL_95 = 1.96


class BySeed(dict[int, list[float]]):
    """For each seed, one value for each task or episode."""

    influence: dict[int, float] | None = None
    """How far each test image moves the mean, where all seeds are scored on the same ones."""


class Estimate(NamedTuple):
    mean: float
    ci95: float | None  # half the width of the interval; None for a single value
    n: int

    @property
    def excludes_zero(self) -> bool:
        return self.ci95 is not None and abs(self.mean) > self.ci95


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def interval(values: Sequence[float]) -> Estimate:
    count = len(values)
    if count < 2:
        return Estimate(mean(values), None, count)
    from scipy.special import stdtrit  # slow to import, and a sweep of one seed may not need it

    with np.errstate(invalid="ignore", over="ignore"):
        error = np.std(values, ddof=1) / np.sqrt(count)
    return Estimate(mean(values), float(stdtrit(count - 1, 0.975) * error), count)


def over_seeds(values: BySeed) -> Estimate:
    """Seeds that share their test images share that sample's error, so it is added."""
    found = interval([mean(of_seed) for of_seed in values.values()])
    if found.ci95 is None or values.influence is None:
        return found
    sampling = NORMAL_95 * math.hypot(*values.influence.values())
    return found._replace(ci95=math.hypot(found.ci95, sampling))


def paired(ours: BySeed, theirs: BySeed) -> BySeed:
    """Differences on the same tasks of the same seeds."""
    gaps = BySeed(
        (seed, [a - b for a, b in zip(values, theirs[seed], strict=True)])
        for seed, values in ours.items()
        if len(theirs.get(seed, ())) == len(values)
    )
    if ours.influence and theirs.influence:
        gaps.influence = {
            row: x - theirs.influence.get(row, 0) for row, x in ours.influence.items()
        }
    return gaps


def stacked(learners: Sequence[BySeed]) -> dict[int, np.ndarray]:
    """For each seed that all learners share, values by learner and task."""
    seeds = [seed for seed in learners[0] if all(seed in other for other in learners)]
    return {seed: np.array([values[seed] for values in learners]) for seed in seeds}


def ranks(learners: Sequence[BySeed]) -> list[BySeed]:
    """Each learner's rank on each task: 1 for the highest value, with ties averaged."""
    found: list[BySeed] = [BySeed() for _ in learners]
    for seed, values in stacked(learners).items():
        for of_learner, own in zip(found, values, strict=True):
            of_learner[seed] = ((values > own).sum(0) + ((values == own).sum(0) + 1) / 2).tolist()
    return found


def rand_index(pathways: Sequence[Sequence[int]], domains: Sequence[str]) -> float:
    """The adjusted Rand index of two ways to group the same tasks."""
    from sklearn.metrics import adjusted_rand_score  # slow to import, and seldom needed

    return float(adjusted_rand_score(domains, [str(pathway) for pathway in pathways]))

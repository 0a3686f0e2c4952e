import math

import numpy as np
import pytest
from scipy import stats
from stored_sweep import spec_of, trial_of

from metatrail.orchestrator.report.analysis import edges
from metatrail.orchestrator.report.estimates import BySeed, interval, over_seeds, paired, ranks
from metatrail.orchestrator.storage.schema import Range, Study


@pytest.mark.parametrize("count", [2, 3, 10, 600])
def test_interval_is_students(count):
    values = np.random.default_rng(count).normal(50, 7, count)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert interval(values.tolist()) == pytest.approx(((low + high) / 2, (high - low) / 2, count))


def test_each_seed_counts_once_however_many_tasks_it_has():
    quantile = math.tan(math.pi * 0.475)  # with one degree of freedom, t is Cauchy
    assert over_seeds(BySeed({1: [0, 0, 0], 2: [10]})) == pytest.approx((5, 5 * quantile, 2))
    assert over_seeds(BySeed({1: [1, 3]})) == (2, None, 1)


def test_differences_pair_equal_seeds():
    ours, theirs = {1: [5, 7], 2: [1, 1], 3: [9, 9]}, {2: [0, 3], 1: [4, 4]}
    assert paired(BySeed(ours), BySeed(theirs)) == {1: [1, 3], 2: [1, -2]}


def test_ranks_average_ties():
    values = np.random.default_rng(0).integers(0, 3, (5, 40))
    found = ranks([{7: row.tolist()} for row in values])
    assert [rank[7] for rank in found] == stats.rankdata(-values, axis=0).tolist()


@pytest.mark.parametrize(
    ("searched", "rate", "edge"),
    [
        (Range(low=1e-4, high=1), 1.2e-4, "low"),
        (Range(low=1e-4, high=1), 1e-2, None),
        (Range(low=1e-4, high=1, log=False), 1e-2, "low"),
        (Range(low=1e-4, high=1), 3.0, "high"),
        (Range(values=[0.1, 0.2, 0.4]), 0.4, "high"),
        (Range(values=[0.1, 0.2, 0.4]), 0.2, None),
        (Range(values=[0.1, 0.2]), 0.2, None),
    ],
)
def test_a_winner_on_the_edge(searched, rate, edge):
    winner = trial_of(spec_of("stream", "nt", "search", 0, rate))
    assert edges(Study(learner="nt", space={"beta1": searched}), winner).get("beta1") == edge

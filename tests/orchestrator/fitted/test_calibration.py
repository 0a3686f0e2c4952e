"""The head and its calibration, on features whose truth is known."""

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from sklearn.metrics.pairwise import cosine_similarity

from metatrail.orchestrator.models.fitted.calibration import calibrated, folds, held_out
from metatrail.orchestrator.models.fitted.heads import closed_form
from metatrail.orchestrator.models.fitted.seen import Seen


def clouds(seed, classes, shots, size):
    """Support and queries, which vary most along a few axes."""
    random = np.random.default_rng(seed)
    means, noise = random.normal(size=(classes, size)), 1.5 + 6 * (np.arange(size) < 3)
    labels = [np.repeat(np.arange(classes), count) for count in (shots, 60)]
    return [
        (torch.tensor(means[y] + noise * random.normal(size=(len(y), size))), y) for y in labels
    ]


def distinct(labels):
    sketches = np.random.default_rng(0).integers(256, size=(len(labels), 32), dtype=np.uint8)
    return Seen(labels, None, np.arange(len(labels)), sketches, None)


@pytest.mark.parametrize("size", [8, 50])  # fewer features than images, and more
def test_the_head_is_the_nearest_mean_under_a_shrunk_covariance(size):
    (support, labels), (queries, _) = clouds(0, 5, 4, size)
    means = support.numpy().reshape(5, 4, size).mean(1)
    covariance = np.cov((support.numpy() - means[labels]).T)
    shrunk = 0.6 * covariance + 0.4 * np.eye(size) * np.trace(covariance) / size
    white = fractional_matrix_power(shrunk, -0.5).real
    expected = cosine_similarity(*((x - means.mean(0)) @ white for x in (queries.numpy(), means)))
    np.testing.assert_allclose(closed_form(support, labels)(queries)[0], expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_probabilities_and_false_alarms_hold_on_new_images(seed):
    (support, labels), (queries, truth) = clouds(seed, 40, 25, 32)
    found = calibrated(held_out(closed_form, support, distinct(labels), 10), 0.1, True)
    scores, familiarity = closed_form(support, labels)(queries)
    chances, chosen = (found.sharpness * scores).softmax(1).max(1)
    assert chances.mean() == pytest.approx((chosen.numpy() == truth).mean(), abs=0.06)
    assert (familiarity < found.threshold).double().mean() == pytest.approx(0.1, abs=0.04)


def test_a_fold_parts_no_group_or_copies_and_leaves_every_class_an_image():
    seen = distinct(np.array([0, 0, 0, 0, 1, 1, 1, 2, 3, 3]))
    seen.groups[1], seen.groups[9] = seen.groups[0], seen.groups[8]
    seen.sketches[5] = seen.sketches[4]
    taken = sorted(np.flatnonzero(mask).tolist() for mask in folds(seen, 10))
    assert taken == [[0, 1], [2], [3], [4, 5], [6]]

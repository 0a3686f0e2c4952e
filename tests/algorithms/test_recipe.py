"""The general settings of the modern recipe: augmentation, views, Muon and running statistics."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from configured import configured
from reference import plain_outputs, random_batch, random_weights
from torch.nn import functional

from metatrail.algorithms.augmentation import Augmentation
from metatrail.algorithms.core import Batch, Episodes, Key
from metatrail.algorithms.episodic.fixed_statistics import mean_statistics
from metatrail.algorithms.episodic.proto_maml import ProtoMAML
from metatrail.algorithms.episodic.protonet import ProtoNet
from metatrail.algorithms.gradients import trainable
from metatrail.algorithms.networks import Network
from metatrail.algorithms.optimisers import orthogonal, updated
from metatrail.algorithms.weights import per_task

pytestmark = pytest.mark.usefixtures("float64")
KEY, NETWORK = Key(("test",)), Network((8, 10, 3), 4, 2)


def test_mirroring_alone_flips_some_images_and_leaves_the_others():
    batch = random_batch(NETWORK, 0, 2, 50, 3)
    found = Augmentation(mirror=True)(batch, KEY)
    kept, flipped = (
        torch.isclose(found.inputs, each).flatten(2).all(-1)
        for each in (batch.inputs, batch.inputs.flip(3))
    )
    assert (kept ^ flipped).all() and 30 < flipped.sum() < 70
    assert found.targets is batch.targets


@pytest.mark.parametrize("jitter", [0.05, 0.3])
def test_jitter_is_an_affine_map_within_its_bound_and_repeats_under_one_key(jitter):
    """Each pixel holds its own coordinates, so the result shows where it was taken from."""
    along = (torch.arange(40.0) + 0.5) / 20 - 1
    grid = torch.stack(torch.meshgrid(along, along, indexing="xy"), -1)
    batch = Batch(grid.expand(1, 60, -1, -1, -1), torch.zeros(1, 60, 1))
    found = Augmentation(jitter)(batch, KEY).inputs
    middle = torch.cat([grid, torch.ones(40, 40, 1)], -1)[15:25, 15:25].flatten(0, 1)
    taken = found[0, :, 15:25, 15:25].flatten(1, 2)
    maps = torch.linalg.pinv(middle) @ taken
    torch.testing.assert_close(middle @ maps, taken)
    assert 0.95 * jitter < (maps - torch.eye(3, 2)).abs().max() <= jitter
    assert torch.equal(found, Augmentation(jitter)(batch, KEY).inputs)
    assert not torch.equal(found, Augmentation(jitter)(batch, KEY / 1).inputs)


def test_colour_scales_each_image_s_saturation_contrast_and_brightness_within_its_bound():
    images = 0.4 + random_batch(NETWORK, 0, 2, 100, 3).inputs.sigmoid() / 5  # none will be clipped
    found = Augmentation(colour=0.4)(Batch(images, torch.zeros(2, 100, 1)), KEY).inputs

    def measured(x):
        grey = x.mean(-1)
        tint = (x - grey[..., None]).flatten(2).norm(dim=-1)
        level, spread = grey.mean((2, 3)), grey.std((2, 3))
        return torch.stack([tint / spread, spread / level, level]).flatten(1)

    factors = measured(found) / measured(images)
    assert ((factors.amax(1) > 1.35) & (factors.amin(1) < 0.65)).all()
    assert (factors - 1).abs().max() <= 0.4
    assert (factors.corrcoef() - torch.eye(3)).abs().max() < 0.25


def test_recoloured_pixels_stay_between_0_and_1():
    images = random_batch(NETWORK, 0, 1, 20, 3).inputs.gt(0.5).double()
    found = Augmentation(colour=0.8)(Batch(images, torch.zeros(1, 20, 1)), KEY).inputs
    assert (found.min(), found.max()) == (0, 1)


def test_features_of_a_backbone_are_not_augmented():
    batch = random_batch(Network((5,)), 0, 2, 4, 3)
    assert Augmentation(0.2, True, colour=0.2)(batch, KEY) is batch


def test_a_prediction_is_the_mean_over_moved_and_mirrored_views():
    weights = random_weights(NETWORK, 0, 3)
    known, tests = (random_batch(NETWORK, n, 1, n, 3).inputs for n in (4, 5))
    padded = torch.from_numpy(np.pad(tests[0], [(0, 0), (1, 1), (1, 1), (0, 0)], "edge"))
    views = [tests[0], padded[:, 2:, 2:].flip(2), padded[:, :-2, :-2]]
    expected = sum(plain_outputs(NETWORK, weights, view, known[0]) for view in views) / 3
    network = replace(NETWORK, augment=Augmentation(mirror=True, views=3))
    torch.testing.assert_close(network.predictor(per_task(weights, 1), known)(tests)[0], expected)


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (32, 1, 3, 3)])
def test_a_muon_direction_is_close_to_the_polar_factor(shape):
    kernel = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    kernel *= torch.logspace(0, -1.5, shape[0]).view(-1, 1, 1, 1)
    left, _, right = torch.linalg.svd(kernel.flatten(1), full_matrices=False)
    polar = (left @ right).flatten()
    assert torch.cosine_similarity(kernel.flatten(), polar, 0) < 0.95
    assert orthogonal(kernel).flatten() @ polar / polar.norm() > 0.97
    assert not orthogonal(kernel * 0).any()


def test_muon_turns_kernels_downhill_by_a_fixed_angle_and_leaves_the_rest_to_adam():
    start = random_weights(NETWORK, 0, 3)
    slopes = {name: (40 * value).cos() for name, value in start.items()}
    muon, adam = (updated(trainable(start), slopes, 0.002, by) for by in ("muon", "adam"))
    for name, before in start.items():
        after = muon["weights"][name]
        if before.dim() < 4:
            assert torch.equal(after, adam["weights"][name])
            continue
        torch.testing.assert_close(after.norm(), before.norm())
        assert (after - before).norm() / before.norm() == pytest.approx(0.02, rel=0.05)
        assert ((after - before) * slopes[name]).sum() < 0


def test_muon_leaves_learned_step_sizes_free_to_grow():
    start = {"step.1.weight": torch.full((4, 4, 3, 3), 0.03)}
    slopes = {"step.1.weight": -torch.ones(4, 4, 3, 3)}
    moved = updated(trainable(start), slopes, 0.002, "muon")["weights"]
    torch.testing.assert_close(moved["step.1.weight"], start["step.1.weight"] + 0.002)


@pytest.mark.parametrize(
    "build", [ProtoNet, partial(configured, ProtoMAML, alpha=0.1, inner_steps=1, test_steps=0)]
)
def test_prototypes_are_taken_over_the_same_views_as_queries(build):
    network = replace(NETWORK, augment=Augmentation(mirror=True, views=4))
    learner = build(network=network, beta=0.01, sharpness=1.0)
    images = random_batch(network, 0, 1, 3, 3).inputs
    state = learner.init(KEY)
    logits = learner.adapt(state, Batch(images, torch.eye(3)[None]), KEY)(images)[0]
    features = network.embedder(per_task(state["weights"], 1), images)(images)[0]
    expected = -torch.cdist(features, features).square()
    torch.testing.assert_close(logits.log_softmax(-1), expected.log_softmax(-1))


def test_statistics_are_the_mean_over_batches_of_all_their_images():
    weights, batches, seen = random_weights(NETWORK, 0, 3), [], []
    for seed in range(2):
        support, query = (random_batch(NETWORK, 2 * seed + n, 2, 3, 3) for n in range(2))
        batches.append(Episodes(support, query))
        planes = torch.cat([support.inputs, query.inputs]).flatten(0, 1).movedim(-1, 1)
        maps = functional.conv2d(planes, weights["0.weight"], padding=1)
        seen.append(torch.stack(torch.var_mean(maps, (0, 2, 3), correction=0)))
    found = mean_statistics(NETWORK, {"weights": weights}, batches)
    kept = torch.stack([found["0.variance"], found["0.mean"]])
    torch.testing.assert_close(kept, (seen[0] + seen[1]) / 2)


def test_running_statistics_take_the_place_of_the_support_set_s():
    weights = random_weights(NETWORK, 0, 3)
    training, support, tests = (random_batch(NETWORK, n, 1, 5, 3).inputs for n in range(3))
    kept = per_task(weights | NETWORK.statistics(weights, training[0]), 1)
    expected = plain_outputs(NETWORK, weights, tests[0], training[0])
    torch.testing.assert_close(NETWORK.predictor(kept, support)(tests)[0], expected)
    torch.testing.assert_close(NETWORK.viewed(kept, tests), NETWORK.embedder(kept, support)(tests))

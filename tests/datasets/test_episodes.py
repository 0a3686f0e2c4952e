import numpy as np
import pytest
import torch
from sample_data import numbered_classes
from scipy.stats import chisquare

from metatrail.algorithms.core import Key
from metatrail.datasets.catalog import load, needs_ray, survey
from metatrail.datasets.sampling.episodes import largest_alphabet, sampler
from metatrail.datasets.specs import DataSpec, Shape

KEY = Key((0,))


@pytest.fixture
def images():
    """Classes 0 to 5 train, 6 to 9 validate, 10 to 16 test. An input is (row, class)."""
    data = numbered_classes([[9, 5, 6, 7, 30, 5], [6] * 4, [6, 7, 8, 9, 10, 11, 12]])
    return sampler(data, DataSpec(source="x", ways=3, shots=2, queries=3), "cpu")


@pytest.fixture
def regression(cache):
    surveyed = survey(DataSpec(source="regression"), "few_shot", None, None, cache)
    assert not needs_ray(surveyed, cache) and surveyed.input_shape == (10,)
    return sampler(load(surveyed, cache), surveyed.spec, "cpu")


def assert_no_row_twice(episodes):
    rows = torch.cat([episodes.support.inputs, episodes.query.inputs], 1)[..., 0]
    assert (rows.sort().values.diff() > 0).all()


def test_training_episodes_list_distinct_images_label_by_label(images):
    episodes = images.training(KEY, 200)
    assert_no_row_twice(episodes)
    assert set(episodes.classes.flatten().tolist()) == set(range(6))
    for batch, each in ((episodes.support, 2), (episodes.query, 3)):
        assert (batch.targets == torch.eye(3).repeat_interleave(each, 0)).all()
        assert (batch.inputs[..., 1] == episodes.classes.repeat_interleave(each, 1)).all()
    assert torch.equal(images.training(KEY, 200).query.inputs, episodes.query.inputs)
    assert not torch.equal(images.training(KEY / 1, 200).query.inputs, episodes.query.inputs)


def test_each_class_takes_each_label_and_each_image_each_place_equally_often(images):
    episodes = images.training(KEY, 2000)
    pairs = episodes.classes * 3 + torch.arange(3)
    assert chisquare(np.bincount(pairs.flatten(), minlength=18)).pvalue > 1e-3
    for rows in (episodes.support.inputs[:, ::2, 0], episodes.query.inputs[:, 2::3, 0]):
        assert chisquare(np.bincount(rows[rows < 9].long(), minlength=9)).pvalue > 1e-3
    query = images.held_out("test", KEY, Shape(3, 1), range(2000)).query
    labels, classes = query.targets.argmax(-1), query.inputs[..., 1].long() - 10
    assert chisquare(np.bincount(classes[:, 0] * 3 + labels[:, 0], minlength=21)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("split", "ways", "classes"), [("validation", 2, range(6, 10)), ("test", 7, range(10, 17))]
)
def test_held_out_episodes_use_their_own_classes_and_true_labels(split, ways, classes, images):
    episodes = images.held_out(split, KEY, Shape(ways, 1), range(50))
    assert_no_row_twice(episodes)
    behind = episodes.support.inputs[..., 1]
    assert episodes.classes is None and set(behind.flatten().tolist()) == set(classes)
    assert (behind.sort().values.diff() > 0).all()
    labels = episodes.query.targets.argmax(-1)
    assert torch.equal(behind.gather(1, labels), episodes.query.inputs[..., 1])


@pytest.mark.parametrize("source", ["images", "regression"])
def test_an_episode_does_not_depend_on_its_chunk(source, request):
    draw = request.getfixturevalue(source).held_out
    whole, part = (draw("test", KEY, Shape(4, 2), each) for each in (range(9), range(3, 5)))
    for a, b in zip([*whole.support, *whole.query], [*part.support, *part.query], strict=True):
        assert torch.equal(a[3:5], b)
    other = draw("validation", KEY, Shape(4, 2), range(9))
    assert not torch.equal(other.query.inputs, whole.query.inputs)


def test_a_gallery_takes_what_the_test_classes_have(images):
    gallery = images.gallery(KEY, 10, 20)
    assert gallery.targets.shape == (1, 7 * 6, 7) and gallery.inputs[..., 1].min() == 10


def test_regression_tasks_are_standard_normal_linear_maps(regression, float64):
    support, query, classes = regression.training(KEY, 200)
    assert (support.inputs.shape, support.targets.shape, classes) == (
        (200, 5, 10),
        (200, 5, 5),
        None,
    )
    pad = torch.nn.ConstantPad1d((0, 1), 1.0)
    maps = torch.linalg.lstsq(pad(query.inputs), query.targets).solution
    torch.testing.assert_close(pad(support.inputs) @ maps, support.targets)
    for values in (maps[:, :-1], maps[:, -1], query.inputs):
        assert abs(values.mean()) < 0.1 and abs(values.std() - 1) < 0.1


def test_an_episode_within_an_alphabet_draws_on_one_that_is_large_enough():
    data = numbered_classes([[4] * 3, [4] * 3, [4] * 9])
    assert largest_alphabet(data) == 0
    alphabets = "......aaabbccccc"
    data.classes[:] = [c._replace(domain=a) for c, a in zip(data.classes, alphabets, strict=False)]
    spec = DataSpec(source="x", ways=3, shots=1, queries=1, within_alphabet=True)
    drawn = sampler(data, spec, "cpu").held_out("test", KEY, Shape(3, 1), range(40))
    classes = drawn.support.inputs[..., 1].int().tolist()
    assert {"".join(alphabets[n] for n in episode) for episode in classes} == {"aaa", "ccc"}
    assert largest_alphabet(data) == 4

import numpy as np
import pytest
from sample_data import load_without_ray, survey_folder, write_classes

from metatrail.datasets.catalog import survey
from metatrail.datasets.resolve import task_sizes
from metatrail.datasets.sampling.streams import stream
from metatrail.datasets.specs import DataSpec


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, cache = tmp_path_factory.mktemp("images"), tmp_path_factory.mktemp("cache")
    write_classes(root, {f"{domain}/{domain}{i}": 25 for domain in "xy" for i in range(6)})
    surveyed = survey_folder(root, "online", cache, ways=3)
    return load_without_ray(surveyed, cache), surveyed.spec


def rows(tasks, side):
    return {row for task in tasks for row in getattr(task, side).rows.tolist()}


def test_no_search_touches_a_test_image_of_any_seed(folder):
    test = rows(stream(*folder, 0, "test", "cpu"), "held_out")
    assert len(test) == 12 * 5
    for seed in range(5):
        final, search = (stream(*folder, seed, split, "cpu") for split in ("test", "validation"))
        assert rows(final, "held_out") == test
        assert not rows(final, "train") & test
        assert not rows(search, "train") & rows(search, "held_out")
        assert rows(search, "train") | rows(search, "held_out") == rows(final, "train")
        assert [5 * len(task.held_out) for task in search] == [len(task.train) for task in final]


def test_labels_name_the_same_class_on_both_sides(folder):
    data, _ = folder
    owner = {row: each for each in data.classes for part in each.parts for row in part}
    for task in stream(*folder, 1, "test", "cpu"):
        for side in (task.train, task.held_out):
            names = np.array(task.name.split(", "))[side.labels]
            assert [owner[row].name for row in side.rows] == list(names)
            assert {owner[row].domain for row in side.rows} == {task.domain}


def test_domains_come_in_turn_with_the_same_tasks(folder):
    data, spec = folder
    spec = spec.model_copy(update={"ways": 2, "tasks": 6})
    shuffled = stream(data, spec, 1, "test", "cpu")
    in_turn = stream(data, spec.model_copy(update={"in_turn": 2}), 1, "test", "cpu")
    assert "".join(task.domain for task in in_turn) in ("xxyyxy", "yyxxyx")
    assert {task.name for task in in_turn} == {task.name for task in shuffled}


def test_the_seed_decides_the_cut_the_order_and_the_labels(folder):
    streams = [stream(*folder, seed, "test", "cpu") for seed in (0, *range(30))]
    assert all(
        np.array_equal(a.train.rows, b.train.rows) for a, b in zip(*streams[:2], strict=True)
    )
    tasks = [task.name.split(", ") for each in streams for task in each]
    assert {names.index("x0") for names in tasks if "x0" in names} == {0, 1, 2}
    assert len({frozenset(names) for names in tasks}) > 20
    assert {each[0].domain for each in streams} == {"x", "y"}


def test_position_tells_nothing_of_a_label(folder):
    tasks = [task for seed in range(100) for task in stream(*folder, seed, "test", "cpu")]
    labels = np.array([task.held_out.labels for task in tasks])
    assert np.abs(labels.mean(0) - 1).max() < 0.17  # four standard errors
    assert abs((labels[:, 0] == labels[:, 1]).mean() - 4 / 14) < 0.1


def test_samples_are_balanced_nested_and_apart_from_the_scored_images(folder):
    data, spec = folder

    def first(samples, split):
        (task,) = stream(
            data, spec.model_copy(update={"samples": samples, "tasks": 1}), 0, split, "cpu"
        )
        return task

    assert sorted(np.bincount(first(10, "test").train.labels)) == [3, 3, 4]
    assert set(first(10, "test").train.rows) < set(first(30, "test").train.rows)
    for samples, trained in ((10, 10), (60, 48)):
        task = first(samples, "validation")
        assert (len(task.train), len(task.held_out)) == (trained, 12)
        assert not set(task.train.rows) & set(task.held_out.rows)


def test_a_cut_uses_every_class():
    for classes in range(2, 40):
        for ways in range(2, classes + 1):
            sizes = task_sizes(classes, ways)
            assert sum(sizes) == classes and min(sizes) >= 2 and max(sizes) <= max(ways, 3)
            assert classes % ways or set(sizes) == {ways}


def test_the_demo_stream_has_each_real_digit_in_one_task_under_its_label(cache):
    from sklearn.datasets import load_digits

    surveyed = survey(DataSpec(source="rainbow_digits"), "online", None, None, cache)
    tasks = stream(load_without_ray(surveyed, cache), surveyed.spec, 0, "test", "cpu")
    assert (surveyed.input_shape, surveyed.outputs, surveyed.shared_labels) == (
        (16, 16, 3),
        10,
        True,
    )
    assert [(len(task.train), len(task.held_out)) for task in tasks] == [(100, 40)] * 12
    assert all(task.name.split("/")[1] == task.domain for task in tasks)
    sides = [side for task in tasks for side in (task.train, task.held_out)]
    numbers = [
        int(surveyed.shards.jobs[row].picture.path.split()[1]) for s in sides for row in s.rows
    ]
    assert len(set(numbers)) == 12 * 140
    assert np.array_equal(load_digits().target[numbers], np.concatenate([s.labels for s in sides]))

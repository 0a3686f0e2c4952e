"""The photos of one patient stay on one side of every split and of every episode."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from own_images import save
from sample_data import load_without_ray, noise, survey_folder, write

from metatrail.algorithms.core import Key
from metatrail.datasets.sampling.episodes import sampler
from metatrail.datasets.specs import DataSpec, Shape
from metatrail.datasets.splits import split_by_group
from metatrail.datasets.types import Data, ImageClass


def clinic(root, patient_of, column="patient_id"):
    """6 classes of 24 photos. A photo's name begins with its patient's."""
    cells = []
    for label in "abcdef":
        for number in range(24):
            patient = patient_of(label, number)
            path = write(root / f"{patient}_{label}{number}.png", noise(f"{label}{number}"))
            cells.append([path.name, label, patient])
    return save(root / "labels.csv", ["path", "label", column], cells)


def sides(surveyed):
    found = defaultdict(set)
    for each in surveyed.rows:
        for part, rows in enumerate(each.parts):
            for row in rows:
                found[surveyed.shards.jobs[row].picture.path.split("/")[-1].split("_")[0]].add(part)
    return Counter(map(len, found.values()))


@pytest.mark.parametrize("kind", ["online", "few_shot"])
@pytest.mark.parametrize("patient", ["{0}{1}", "p{1}"], ids=["in one class", "in all classes"])
def test_no_patient_is_in_two_splits(kind, patient, root, cache):
    table = clinic(root, lambda label, number: patient.format(label, number // 2))
    surveyed = survey_folder(table, kind, cache)
    assert sides(surveyed).keys() == {1}
    assert "Groups: from the column patient_id of labels.csv." in surveyed.account
    used = sum(len(part) for each in surveyed.rows for part in each.parts)
    assert used + sum(each.count for each in surveyed.left_out) == 144
    assert (used < 144) == (kind == "few_shot" and patient == "p{1}")
    if kind == "online":
        assert {tuple(map(len, each.parts)) for each in surveyed.rows} == {(16, 4, 4)}
        assert max(sides(survey_folder(table, kind, cache, drop="group"))) > 1


def test_folders_and_a_named_column_give_the_same_groups(root, tmp_path, cache):
    table = clinic(root, lambda label, number: f"{label}{number // 3}", column="Tier")
    for path in root.glob("*.png"):
        patient = path.name.split("_")[0]
        write(tmp_path / "tree" / patient[0] / patient / path.name, path.read_bytes())
    by_column = survey_folder(table, "few_shot", cache, group_column="Tier")
    by_folder = survey_folder(tmp_path / "tree", "few_shot", cache, layout="CLASS/GROUP")
    assert by_column.fingerprint == by_folder.fingerprint
    assert by_column.fingerprint != survey_folder(table, "few_shot", cache).fingerprint
    assert len(set(load_without_ray(by_column, cache).groups)) == 48


def test_groups_of_one_change_nothing(root, cache):
    table = clinic(root, lambda label, number: f"{label}{number}")
    prints = (survey_folder(table, "online", cache, drop=x).fingerprint for x in ([], "group"))
    assert len(set(prints)) == 1


@pytest.mark.parametrize("seed", range(20))
def test_random_groups_are_split_whole_and_about_a_fifth_is_tested(seed):
    random = np.random.default_rng(seed)
    owners = random.integers(5, size=80)
    groups = random.choice(80, 600, p=random.dirichlet(np.full(80, 3.0)))
    labels = np.where(random.random(600) < 0.9, owners[groups], random.integers(5, size=600))
    classes = [ImageClass(str(n), np.flatnonzero(labels == n).tolist()) for n in range(5)]
    split = split_by_group(classes, list(map(str, groups)))
    parts = [[row for each in split for row in each.parts[part]] for part in range(3)]
    assert sorted(row for rows in parts for row in rows) == list(range(600))
    assert sum(len(set(groups[rows])) for rows in parts) == len(set(groups))
    assert all(all(each.parts) for each in split) and 90 <= len(parts[2]) <= 150


def test_an_episode_takes_one_image_of_a_group_and_any_of_them_alike():
    groups = np.repeat(np.arange(24), np.tile([1, 2, 3, 4], 6))[::-1].tolist()
    classes = [
        ImageClass(str(n), **{part: list(range(10 * n, 10 * n + 10))})
        for n, part in enumerate(["train", "train", "validation", "validation", "test", "test"])
    ]
    data = Data(np.arange(60, dtype=np.float32)[:, None], classes, groups=groups)
    drawn = sampler(data, DataSpec(source="x", ways=2, shots=1, queries=2), "cpu")
    key = Key((0,))
    for episodes in (
        drawn.training(key, 3000),
        drawn.held_out("test", key, Shape(2, 1), range(3000)),
    ):
        rows = np.hstack([episodes.support.inputs, episodes.query.inputs])[..., 0].astype(int)
        assert all(len({groups[row] for row in episode}) == 6 for episode in rows)
        counts = Counter(rows.ravel().tolist())
        shares = [count * groups.count(groups[row]) / 3000 for row, count in counts.items()]
        assert len(counts) == 20 and np.allclose(shares, 0.75, atol=0.1)

import unicodedata

import pyarrow.parquet
import pytest
from sample_data import load_without_ray, noise, pack, survey_folder, write, write_classes

from metatrail.datasets.sampling.streams import stream
from metatrail.datasets.specs import DataError

LABELS = ["007", "7", "NA", "1e3", "café", "=1+1"]


def names(surveyed, part="train"):
    return sorted(each.title for each in surveyed.rows if getattr(each, part))


def folders(surveyed, part):
    """The folders, two levels above the files, that a part's images come from."""
    rows = [row for each in surveyed.rows for row in getattr(each, part)]
    return {surveyed.shards.jobs[row].picture.path.split("/")[-3] for row in rows}


@pytest.mark.parametrize("format", ["zip", "tar", "gztar"])
def test_an_archive_or_its_folder_equals_the_unpacked_images(format, root, tmp_path, cache):
    write_classes(root / "top", dict.fromkeys(LABELS, 3))
    clean = survey_folder(root / "top", "online", cache)
    assert names(clean) == sorted(LABELS)
    for clutter in (".DS_Store", "__MACOSX/top/7/._0.png", "top/7/Thumbs.db", "top/README.txt"):
        write(root / clutter, "clutter")
    archive = pack(root, tmp_path / "download/set", format)
    for images in (archive, archive.parent):
        surveyed = survey_folder(images, "online", cache)
        assert surveyed.fingerprint == clean.fingerprint
        assert "Ignored, as not images (1): top/README.txt." in surveyed.account


def test_classes_named_like_splits_are_read_once_that_is_settled(root, cache):
    splits = ("train", "validation", "test")
    write_classes(root, {f"{split}/{split}{n}": 4 for split in splits for n in range(3)})
    with pytest.raises(DataError, match=r"data\.layout=SPLIT/CLASS"):
        survey_folder(root, "few_shot", cache)
    surveyed = survey_folder(root, "few_shot", cache, layout="SPLIT/CLASS")
    assert names(surveyed, "test") == ["test0", "test1", "test2"]


def test_domains_with_the_same_classes_share_their_labels(root, cache):
    write_classes(root, {f"{d}/{c}": 4 for d in ("photo", "sketch") for c in ("cat", "dog")})
    surveyed = survey_folder(root, "online", cache)
    assert surveyed.shared_labels and surveyed.spec.tasks == 2
    data = load_without_ray(surveyed, cache)
    tasks = [task for seed in range(5) for task in stream(data, surveyed.spec, seed, "test", "cpu")]
    assert {(task.domain, task.name) for task in tasks} == {
        ("photo", "cat, dog"),
        ("sketch", "cat, dog"),
    }
    with pytest.raises(DataError, match="cat, dog: each is in several folders"):
        survey_folder(root, "few_shot", cache)


def test_image_splits_are_kept_in_a_stream_and_merged_for_episodes(root, cache):
    write_classes(root, {f"{split}/{c}": 3 for split in ("Train", "valid", "test") for c in LABELS})
    write(root / "Train/7/leak.png", noise("test/7/0"))
    online = survey_folder(root, "online", cache)
    for part, folder in (("train", "Train"), ("validation", "valid"), ("test", "test")):
        assert folders(online, part) == {folder}
        assert sum(len(getattr(each, part)) for each in online.rows) == 18
    episodes = survey_folder(root, "few_shot", cache)
    assert [len(names(episodes, part)) for part in ("train", "validation", "test")] == [2, 2, 2]
    assert sorted(each.name for each in episodes.rows) == sorted(LABELS)


def test_class_splits_are_kept_and_a_missing_one_comes_from_training(root, cache):
    write_classes(root, dict.fromkeys(["test/x", "test/y", *(f"train/{c}" for c in "abcd")], 3))
    surveyed = survey_folder(root, "few_shot", cache)
    assert names(surveyed, "test") == ["x", "y"]
    assert sorted(names(surveyed) + names(surveyed, "validation")) == list("abcd")
    with pytest.raises(DataError, match="folder_few_shot"):
        survey_folder(root, "online", cache)
    write_classes(root, {"test/a": 2})
    with pytest.raises(DataError, match=r"some classes \(a\) and not others \(x, y\)"):
        survey_folder(root, "few_shot", cache)


@pytest.fixture
def rows(root):
    """(path, label) pairs of images that lie in one flat folder."""
    pairs = [(f"flat/é{i}.png", LABELS[i % 6]) for i in range(18)]
    for path, _ in pairs:
        write(root / path, noise(path))
    return pairs


def table(rows, header="path,label", line="{},{}", end="\n"):
    return end.join([header, *(line.format(*row) for row in rows)]) + end


SAVED = {
    "semicolons": lambda rows: table(rows, "path;label", "{};{}"),
    "tabs": lambda rows: table(rows, "path\tlabel", "{}\t{}"),
    "mark and CRLF": lambda rows: "\ufeff" + table(rows, end="\r\n"),
    "letter case": lambda rows: table(rows, "File Name, LABEL ", '{}, "{}"'),
    "blank rows": lambda rows: table(rows, end="\n,\n\n"),
    "title": lambda rows: "Our moths\n\n" + table(rows),
    "windows paths": lambda rows: table(rows, line=".\\{},{}").replace("/", "\\"),
    "accents apart": lambda rows: table((unicodedata.normalize("NFD", p), c) for p, c in rows),
    "other order": lambda rows: table(rows[::-1], "notes,label,path", "x,{1},{0}"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_equals_the_clean_one(form, rows, root, cache):
    clean = survey_folder(write(root / "labels.csv", table(rows)), "online", cache)
    assert names(clean) == sorted(LABELS)
    for images in (write(root / "labels.csv", SAVED[form](rows)), root):
        assert survey_folder(images, "online", cache).fingerprint == clean.fingerprint


def test_parquet_and_a_table_inside_an_archive_equal_the_csv(rows, root, cache):
    clean = survey_folder(write(root / "labels.csv", table(rows)), "few_shot", cache)
    (root / "labels.csv").unlink()
    paths, labels = zip(*rows, strict=True)
    columns = {"Path": paths, "label": pyarrow.array(labels).dictionary_encode()}
    pyarrow.parquet.write_table(pyarrow.table(columns), root / "labels.parquet")
    assert (
        survey_folder(root / "labels.parquet", "few_shot", cache).fingerprint == clean.fingerprint
    )
    archive = pack(root, root, "zip")
    assert survey_folder(archive, "few_shot", cache).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("tasks", "order"), [("spring autumn winter", "spring autumn winter"), ("10 2.0 1", "1 2.0 10")]
)
def test_a_tables_task_order_is_the_streams(tasks, order, rows, root, cache):
    lines = [(*row, tasks.split()[index % 3]) for index, row in enumerate(rows)]
    path = write(root / "labels.csv", table(lines, "path,label,task", "{},{},{}"))
    surveyed = survey_folder(path, "online", cache)
    data = load_without_ray(surveyed, cache)
    for seed in range(4):
        found = stream(data, surveyed.spec, seed, "test", "cpu")
        assert [(task.name, task.domain) for task in found] == [(n, "") for n in order.split()]

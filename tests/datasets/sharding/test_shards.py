import os
import pickle
import resource
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from sample_data import by_ray, encoded, noise, survey_folder, write, write_classes

from metatrail.datasets.catalog import load, needs_ray, survey
from metatrail.datasets.sharding import batches, pipeline, shards
from metatrail.datasets.sharding.batches import in_this_process
from metatrail.datasets.sharding.decoding import decode, read_inputs
from metatrail.datasets.specs import DataError, DataSpec

COUNTS = dict.fromkeys("abcdef", 12)


@pytest.fixture
def surveyed(root, cache):
    return survey_folder(write_classes(root, COUNTS), "online", cache)


def plain_rows(surveyed):
    return decode(surveyed.shards.jobs, surveyed.preprocessing).rows


def files(cache):
    return sorted(cache.glob("shards/rows-*/*.arrow"))


def names(jobs):
    return sorted("/".join(job.picture.path.split("/")[-2:]) for job in jobs)


def test_shards_may_come_in_any_order(surveyed, root, cache):
    surveyed.shards.fill(cache, lambda work: reversed(list(in_this_process(work))))
    data = load(surveyed, cache)
    assert len(files(cache)) == 5
    assert sum(path.stat().st_size for path in cache.glob("shards/*/*.arrow")) == pytest.approx(
        surveyed.shards.nbytes, rel=0.1
    )
    for each in data.classes:
        expected = read_inputs(list((root / each.name).iterdir()), surveyed.preprocessing)
        found = {data.inputs[row].tobytes() for part in each.parts for row in part}
        assert found == {image.tobytes() for image in expected}


def test_the_rows_are_indexed_as_an_array_is_and_travel_without_their_content(surveyed, cache):
    rows, expected = load(surveyed, cache).inputs, plain_rows(surveyed)
    assert (rows.shape, rows.dtype, rows.nbytes) == (expected.shape, np.uint8, expected.nbytes)
    random = np.random.default_rng(0)
    picks = [random.integers(-72, 72, random.integers(0, 4, rank)) for rank in (1, 2, 3) * 9]
    for index in (3, -1, slice(5, 60, 7), [2, 2], random.random(72) < 0.5, *picks):
        assert np.array_equal(rows[index], expected[index])
    rows[np.arange(72)].fill(0)
    assert len(packed := pickle.dumps(rows)) < rows.nbytes / 4
    assert np.array_equal(pickle.loads(packed), expected)


def test_the_turns_of_a_picture_are_rows_of_their_own(surveyed, cache):
    jobs = [
        job._replace(transforms=("", "90", "180")[: 1 + index % 3])
        for index, job in enumerate(surveyed.shards.jobs)
    ]
    plain = {**surveyed.shards.preprocessing, "thumbnails": False}
    load(surveyed, cache)
    turned = replace(surveyed.shards, jobs=jobs, preprocessing=plain)
    assert len(turned.missing(cache)) == 48
    assert np.array_equal(turned.load(cache)[0], decode(jobs, plain).rows)


def test_only_new_and_edited_images_are_decoded(surveyed, root, cache, tmp_path):
    load(surveyed, cache)
    before = {path: path.stat().st_mtime_ns for path in files(cache)}
    write(root / "a/new.png", noise("new"))
    write(root / "b/0.png", noise("edited"))
    (root / "c/0.png").unlink()
    grown = survey_folder(root.rename(tmp_path / "moved"), "few_shot", cache)
    assert names(grown.shards.missing(cache)) == ["a/new.png", "b/0.png"]
    assert np.array_equal(load(grown, cache).inputs, plain_rows(grown))
    assert len(files(cache)) == len(before) + 1
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_an_interruption_keeps_the_shards_that_were_done(surveyed, cache):
    def interrupted(work):
        yield from list(in_this_process(work))[:2]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        surveyed.shards.fill(cache, interrupted)
    assert surveyed.shards.missing(cache) == surveyed.shards.jobs[32:]


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_shard_alone_is_made_again(seed, surveyed, cache):
    load(surveyed, cache)
    random, path = np.random.default_rng(seed), files(cache)[0]
    good, status = bytearray(path.read_bytes()), path.stat()
    place = random.integers(len(good) if seed % 2 else 400)  # the header is worth a closer look
    good[place] ^= 1 << random.integers(8)
    path.write_bytes(good[:place] if seed % 3 == 0 else good)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert 0 < len(surveyed.shards.missing(cache)) <= 16
    assert np.array_equal(load(surveyed, cache).inputs, plain_rows(surveyed))
    assert not needs_ray(surveyed, cache)


def test_a_file_that_changes_after_the_survey_is_not_cached(surveyed, root, cache):
    original = (root / "a/0.png").read_bytes()
    write(root / "a/0.png", noise("edited"))
    with pytest.raises(DataError, match=r"a/0\.png changed"):
        load(surveyed, cache)
    write(root / "a/0.png", original)
    assert np.array_equal(load(surveyed, cache).inputs, plain_rows(surveyed))


def test_shards_that_other_code_decoded_are_not_used(surveyed, cache, monkeypatch):
    load(surveyed, cache)
    monkeypatch.setattr(shards, "decoder_hash", lambda: "changed")
    assert needs_ray(surveyed, cache) and not surveyed.shards.has_thumbnails(cache)


def test_more_shards_are_mapped_than_files_can_be_open(surveyed, cache, monkeypatch):
    monkeypatch.setattr(batches, "SHARD_BYTES", 1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))  # noqa: PTH208
    try:
        rows = np.asarray(load(surveyed, cache).inputs)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(files(cache)) == 72 and np.array_equal(rows, plain_rows(surveyed))


@pytest.mark.ray
@pytest.mark.parametrize("alone", [True, False])
def test_ray_gives_the_rows_and_thumbnails_of_a_plain_loop(alone, embedded_ray, surveyed, cache):
    progress = []
    surveyed.shards.fill(cache / "run", by_ray(alone=alone), lambda *done: progress.append(done))
    assert len(progress) == 5 and progress[-1] == (72, 72)
    assert not needs_ray(surveyed, cache / "run") and surveyed.shards.has_thumbnails(cache / "run")
    assert np.array_equal(load(surveyed, cache / "run").inputs, plain_rows(surveyed))
    assert np.array_equal(*map(surveyed.shards.thumbnails, (cache, cache / "run")))


@pytest.mark.ray
def test_damage_that_only_decoding_shows_is_named_and_costs_one_shard(embedded_ray, root, cache):
    whole = encoded(noise("damaged", (64, 64)))
    write(write_classes(root, COUNTS) / "a/damaged.png", whole[:200] + whole[-12:])
    found = survey(DataSpec(source="folder", size=8), "online", None, root, cache).shards
    for look in (lambda cache: found.fill(cache, by_ray()), found.thumbnails):
        with pytest.raises(DataError, match=r"\(1\).*damaged\.png"):
            look(cache)
    assert "a/damaged.png" in names(found.missing(cache)) and len(found.missing(cache)) <= 16


@pytest.mark.ray
def test_a_private_ray_keeps_no_process_that_has_decoded(embedded_ray, surveyed, cache, tmp_path):
    """Trials cannot reuse one, so its memory would be lost to them."""
    import psutil  # Ray brings it

    class Noting(pipeline.Decode):
        def __call__(self, block):
            (tmp_path / f"{os.getpid()}.pid").touch()
            return super().__call__(block)

    with mock.patch.object(pipeline, "Decode", Noting):
        surveyed.shards.fill(cache / "run", by_ray())
    pids, deadline = [int(x.stem) for x in tmp_path.glob("*.pid")], time.monotonic() + 20
    while any(map(psutil.pid_exists, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert pids and not any(map(psutil.pid_exists, pids))

"""The cache's bound, and `metatrail cache`."""

import subprocess
import sys

import numpy as np
import pytest
from sample_data import noise, pack, survey_folder, write, write_classes

from metatrail.datasets.catalog import load, needs_ray
from metatrail.datasets.files import inventory
from metatrail.orchestrator.cli.main import main

HOLDER = """
import sys
from pathlib import Path
from metatrail.datasets.files import inventory
cache = Path(sys.argv[1])
inventory.hold(cache, [each.path for each in inventory.entries(cache)])
print(flush=True)
input()
"""


@pytest.fixture
def used(root, cache):
    """As by a sweep that has ended. Each size has shards of its own."""
    write_classes(root, dict.fromkeys("abcdef", 4))

    def use(size):
        load(surveyed := survey_folder(root, "online", cache, size=size), cache)
        inventory.release(cache)
        return surveyed

    return use


def size_of(cache):
    return sum(each.size for each in inventory.entries(cache))


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["cache", *map(str, arguments)])
    assert ended.value.code == 0
    return capsys.readouterr().out


def test_what_was_used_longest_ago_makes_room(used, cache):
    first, second = used(62), used(63)
    inventory.set_limit(cache, limit := int(1.2 * size_of(cache)))
    used(62)
    third = used(64)
    assert size_of(cache) <= limit
    assert [needs_ray(each, cache) for each in (first, second, third)] == [False, True, False]


def test_data_beyond_the_limit_is_kept_whole_while_it_is_used(used, root, cache):
    inventory.set_limit(cache, 1)
    rows = load(survey_folder(root, "online", cache, size=16), cache).inputs
    inventory.evict(cache, 0)
    assert np.asarray(rows).shape == (24, 16, 16, 3)


def test_another_processs_shards_stay_until_it_is_killed(used, cache, capsys):
    used(8)
    before, pipes = size_of(cache), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, cache], **pipes) as holder:
        holder.stdout.readline()
        assert " now " in command(capsys, cache, "--clear") and size_of(cache) == before > 0
        holder.kill()
    command(capsys, cache, "--clear")
    assert size_of(cache) == 0


def test_the_command_lists_and_bounds_only_what_comes_back(used, root, cache, capsys, tmp_path):
    used(8)
    survey_folder(pack(root, tmp_path / "photos", "tar"), "online", cache)
    inventory.release(cache)
    kept = [cache / name / "mine/0.png" for name in ("archives", "shards", "downloads")]
    for path in kept:
        write(path, noise(0))
    listed = command(capsys, cache)
    assert "decoded images, 2 shards" in listed and "the images of photos.tar" in listed
    assert "beyond 1.0 kB" in command(capsys, cache, "--limit", 1e-6)
    assert size_of(cache) == 0 and all(path.exists() for path in kept)

"""Listing takes time and memory in proportion to the rows.

METATRAIL_ROWS=1000000 pytest -s tests/datasets/own/test_scale.py prints the manual's figures.
"""

import json
import os
import subprocess
import sys
import zipfile

import pytest

ROWS = int(os.environ.get("METATRAIL_ROWS", 30_000))
MEASURE = """
import gc, json, os, resource, sys, time
from pathlib import Path
from metatrail.datasets.sources.own.collection import read_collection
from metatrail.datasets.specs import Reading

def used():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time(), peak * (1 if sys.platform == "darwin" else 1024)

if os.fork():  # or the peak would start at that of the tests' process
    sys.exit(os.wait()[1])
gc.set_threshold(50_000)  # as the command does
path, before = Path(sys.argv[1]), used()
rows = read_collection(path, Reading(), path.parent, as_stream=True).rows
cost = [now - then for now, then in zip(used(), before)]
print(json.dumps([len(rows), len({row.label for row in rows}), *cost]))
"""
# The path of image `n` in class `c`, where `i` counts within the class, and its row in a table.
LAYOUTS = {
    "class folders": ("{c}/{i}.jpg", None),
    "paths": ("images/{n}.jpg", "images/{n}.jpg,{c}"),
    "bare ids": ("batch_{i}/x{n}.jpg", "x{n},{c}"),
    "namesakes": ("photos/{c}/{i}.jpg", "{i}.jpg,{c}"),
}


def measured(layout, count, folder):
    """Seconds of CPU and bytes, in a process of its own. Listing opens none of the images."""
    path, line = LAYOUTS[layout]
    cells = [{"n": n, "c": f"kind{n // 20}", "i": n % 20} for n in range(count)]
    with zipfile.ZipFile(archive := folder / f"{count}.zip", "w") as file:
        for each in cells:
            file.writestr(path.format(**each), b"")
        if line:
            file.writestr(
                "labels.csv", "\n".join(["path,label", *(line.format(**x) for x in cells)])
            )
    rows, classes, *cost = json.loads(
        subprocess.check_output([sys.executable, "-c", MEASURE, archive])
    )
    assert (rows, classes) == (count, count // 20)
    print(f"\n{layout}, {count:,} rows: {cost[0]:.1f} s, {cost[1] / 1e6:.0f} MB")
    return cost


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ten_times_the_rows_cost_about_ten_times_as_much(layout, tmp_path):
    few_seconds, _ = measured(layout, ROWS // 10, tmp_path)
    seconds, memory = measured(layout, ROWS, tmp_path)
    assert seconds < 30 * few_seconds  # work on pairs of rows would take 100 times as long
    assert 0 < memory < 3000 * ROWS

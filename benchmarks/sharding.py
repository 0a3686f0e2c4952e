"""From image files to shards: 12-megapixel photos, thumbnails, and a sweep on 9 GB of them.

python -m benchmarks.sharding [photos] [thumbnails] [large]
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from threading import Event, Thread

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.timing import Row, Timing
from metatrail.datasets.catalog import Data, Survey, load, screened, survey
from metatrail.datasets.sharding import pipeline
from metatrail.datasets.sharding.pipeline import Workers
from metatrail.datasets.specs import DataSpec
from metatrail.orchestrator.execution.local import connect

CORES, SIZE, CLASSES = 2, 84, 20


def sharding(device: str, counts: tuple[int, ...] = (400, 1_000, 10_000)) -> Iterator[Row]:
    """The rows of `make bench`. The first count only starts Ray Data, which is the warm-up."""
    with tempfile.TemporaryDirectory() as scratch, connect(cpus=CORES):
        warm_up, *times = (
            shard(write_thumbnails(Path(scratch), count), Path(scratch, "cache"))[2]
            for count in counts
        )
    for count, seconds in zip(counts[1:], times, strict=True):
        yield Row(f"sharding_{count}", Timing(seconds, warm_up))


def photos(count: int = 400) -> None:
    """Our survey and sharding, against Pillow's open, convert and resize on as many cores."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "images")
        megabytes = write_photos(root, count) / count / 1e6
        print(f"{count} JPEGs of 4000x3000 pixels and {megabytes:.1f} MB, {CORES} cores")
        started = time.perf_counter()
        with connect(cpus=CORES):
            print(
                f"  starting Ray, which a sweep does anyway: {time.perf_counter() - started:.1f} s"
            )
            surveyed, data, ours = shard(root, Path(scratch, "cache"))
        assert surveyed.shards is not None
        paths = [job.picture.path for job in surveyed.shards.jobs]
        with ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
            list(pool.map(plain, paths[:CORES]))  # the processes' start is not counted either
            started = time.perf_counter()
            expected = np.stack(list(pool.map(plain, paths, chunksize=8)))
            peer = time.perf_counter() - started
        difference = np.abs(np.asarray(data.inputs, float) - expected).mean()
        assert difference < 1, "the two do not give the same images"
        print(f"  plain Pillow {peer:.1f} s: {peer / ours:.1f} times ours")
        print(f"  mean difference {difference:.2f} of 255")


def thumbnails(counts: tuple[int, ...] = (10_000, 100_000)) -> None:
    """Memory of the driver and all of Ray's processes, which should not hold the shards."""
    with tempfile.TemporaryDirectory() as scratch, connect(cpus=CORES):
        for count in counts:
            root = write_thumbnails(Path(scratch), count)
            print(f"{count:,} JPEGs of {SIZE}x{SIZE} pixels")
            with memory_samples() as samples:
                surveyed, data, _ = shard(root, Path(scratch, "cache"))
            print(f"  shards {data.inputs.nbytes / 1e6:.0f} MB, peak {max(samples) / 1e6:.0f} MB")
            started = time.perf_counter()
            survey(surveyed.spec, "few_shot", None, root, Path(scratch, "cache"))
            print(f"  survey again {time.perf_counter() - started:.1f} s")


def large(count: int = 430_000) -> None:
    """Memory of a whole sweep, from listing the files to the report, with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        root = write_thumbnails(Path(scratch), count)
        print(f"{count:,} JPEGs, which decode to {count * SIZE * SIZE * 3 / 1e9:.1f} GB")
        settings = ["experiment=folder_few_shot", "budget=smoke", f"data.size={SIZE}"]
        settings += [f"workers={CORES}", f"images={root}", f"out={scratch}/out"]
        command = [Path(sys.executable).with_name("metatrail"), "run", *settings]
        with memory_samples() as samples:
            subprocess.run([*command, f"cache={scratch}/cache"], check=True)
        print(f"  peak {max(samples) / 1e9:.2f} GB")


def shard(root: Path, cache: Path) -> tuple[Survey, Data, float]:
    started = time.perf_counter()
    surveyed = survey(DataSpec(source="folder", size=SIZE), "few_shot", None, root, cache)
    listed = time.perf_counter()
    assert surveyed.shards is not None
    workers = Workers(CORES, gpu_share=0, alone=True)
    surveyed.shards.fill(cache, partial(pipeline.decoded, workers=workers, tick=lambda: None))
    decoded = time.perf_counter()
    surveyed = screened(surveyed, cache)
    data = load(surveyed, cache)
    ended = time.perf_counter()
    print(
        f"  survey {listed - started:.1f} s, sharding {decoded - listed:.1f} s, "
        f"near-copies {ended - decoded:.1f} s"
    )
    return surveyed, data, ended - started


def plain(path: str) -> NDArray[np.uint8]:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.LANCZOS))


def blotches(seed: int, size: tuple[int, int]) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(16, 240, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def write_thumbnails(scratch: Path, count: int) -> Path:
    root = scratch / str(count)
    for index in range(count):
        save(blotches(index, (SIZE, SIZE)), root, index)
    return root


def write_photos(root: Path, count: int) -> int:
    """Grain gives the files a phone photo's size, on which the time to decode them depends."""
    grain = np.random.default_rng(0).integers(0, 16, (3000, 4000, 1), np.uint8)
    total = 0
    for index in range(count):
        photo = Image.fromarray(np.asarray(blotches(index, (4000, 3000))) + grain)
        total += save(photo, root, index).stat().st_size
    return total


def save(image: Image.Image, root: Path, index: int) -> Path:
    path = root / str(index % CLASSES) / f"{index}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=90)
    return path


@contextmanager
def memory_samples() -> Iterator[list[int]]:
    """Of this process and its children: shared pages count once, and mapped files do not."""
    import psutil  # Ray brings it

    samples, done = [], Event()

    def watch() -> None:
        while not done.wait(0.5):
            family = (psutil.Process(), *psutil.Process().children(recursive=True))
            samples.append(sum(resident_bytes(process.pid) for process in family))

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def resident_bytes(pid: int) -> int:
    with suppress(OSError):  # it has ended
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
    return 0


if __name__ == "__main__":
    for name in sys.argv[1:] or ["photos", "thumbnails"]:
        {"photos": photos, "thumbnails": thumbnails, "large": large}[name]()

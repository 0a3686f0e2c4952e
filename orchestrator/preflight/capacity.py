"""Whether a sweep fits this machine's memory and disk, and how many trials do at a time."""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal
from threadpoolctl import threadpool_limits

from metatrail.datasets.catalog import Survey
from metatrail.datasets.files import inventory
from metatrail.datasets.sharding.batches import table_of
from metatrail.datasets.sharding.decoding import BATCH, decode
from metatrail.datasets.sharding.shards import Shards
from metatrail.datasets.types import ImageClass
from metatrail.orchestrator.config.schema import Config
from metatrail.orchestrator.errors import Refusal, SweepError
from metatrail.orchestrator.execution import cluster, local
from metatrail.orchestrator.execution.placement import local_gpu_share
from metatrail.orchestrator.preflight.checks import with_stages
from metatrail.orchestrator.search.plan import first_spec
from metatrail.orchestrator.storage.schema import OnlineTraining, TrialSpec

RAY_BYTES = 1_500_000_000  # Ray's own processes and the driver
IMAGE_BYTES = 2_000  # what the driver knows of one
IDLE_TRIAL_BYTES = 500_000_000  # a worker with PyTorch loaded
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
OUT_OF_MEMORY = 3  # the probe's exit code


class Sample(NamedTuple):
    """A trial for the probe to try."""

    spec: TrialSpec
    source: str | None
    classes: list[ImageClass[int]]


class Cost(NamedTuple):
    search_seconds: float  # of one trial run to its end
    final_seconds: float
    state_bytes: int
    peak_bytes: int  # of a worker that has run this trial and those probed before it


def machine_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no container, or no limit
            limits.append(int(Path(file).read_text()))
    return min(limits)


def distinct_shards(surveys: Iterable[Survey]) -> list[Shards]:
    """The experiments of a grid often share theirs."""
    return list({each.shards.key: each.shards for each in surveys if each.shards}.values())


def fixed_bytes(surveys: Iterable[Survey]) -> int:
    """Shards do not count: they are mapped, and the system drops their pages when it needs to."""
    return RAY_BYTES + IMAGE_BYTES * sum(len(each.jobs) for each in distinct_shards(surveys))


def missing_bytes(config: Config, surveys: Iterable[Survey]) -> int:
    return sum(each.bytes_of(each.missing(config.cache)) for each in distinct_shards(surveys))


def decoding_seconds(config: Config, surveys: Iterable[Survey]) -> float:
    """On one core, for all that the cache lacks, from one batch of each data set."""
    seconds = 0.0
    for shards in distinct_shards(surveys):
        if jobs := shards.missing(config.cache):
            with threadpool_limits(1):
                decode(jobs[:1], shards.preprocessing)  # loads the backbone
                started = time.process_time()
                table_of(jobs[:BATCH], shards.preprocessing)
            seconds += (time.process_time() - started) * max(len(jobs) / BATCH, 1)
    return seconds


def check_data(config: Config, surveys: list[Survey]) -> None:
    """Refuse data that could not be kept, before it is decoded."""
    if missing := missing_bytes(config, surveys):
        inventory.check_room(config.cache, missing, "The decoded data")


def trials_that_fit(config: Config, surveys: dict[str, Survey]) -> int | None:
    """None if memory sets no limit. Only trials that may be large are measured."""
    check_data(config, list(surveys.values()))
    if not runs_on_these_cpus(config):
        return None
    largest = max(rough_bytes(sample.spec) for sample in samples(config, surveys))
    if fixed_bytes(surveys.values()) + wanted_workers(config) * largest < machine_bytes():
        return None
    try:
        return workers_for(config, surveys, measured(config, surveys))
    except SweepError:  # a learner that raises is reported by its trials, while the others go on
        return None


def runs_on_these_cpus(config: Config) -> bool:
    return not (cluster.is_wanted() or local_gpu_share(config.running.gpus_per_trial)[0])


def wanted_workers(config: Config) -> int:
    cpus = local.usable_cpus()
    return 1 if config.running.workers == 0 else min(config.running.workers or cpus, cpus)


def workers_for(config: Config, surveys: dict[str, Survey], costs: list[Cost]) -> int:
    fitting = (machine_bytes() - fixed_bytes(surveys.values())) // costs[-1].peak_bytes
    if fitting < 1:
        raise too_large(surveys)
    return min(fitting, wanted_workers(config))


def rough_bytes(spec: TrialSpec) -> int:
    """On the high side: the first layer's maps of the largest batch, many times over."""
    if spec.network.is_users_own:
        return machine_bytes()  # only a measurement can tell
    data, training = spec.data.spec, spec.training
    if isinstance(training, OnlineTraining):
        images = max(256, 4 * training.batch_size, training.finetune_batch_size)
    else:
        ways = max([training.meta_batch * spec.data.outputs, *(data.test_ways or [])])
        images = ways * (max([data.shots or 1, *(data.test_shots or [])]) + (data.queries or 1))
    positions, width = math.prod(spec.data.input_shape[:-1]), max(spec.network.width, 32)
    maps = images * positions * width * (3 + int(spec.learner.options.get("inner_steps", 1)))
    weights = width**2 * spec.network.depth
    if spec.network.body == "resnet12":  # four unpooled maps a stage, and stages that widen
        maps, weights = 8 * maps, 80 * weights
    return IDLE_TRIAL_BYTES + 12 * maps + 2000 * weights


def samples(config: Config, surveys: dict[str, Survey]) -> list[Sample]:
    return [
        Sample(
            first_spec(each, learner, surveys[each.name]), learner.source, surveys[each.name].rows
        )
        for each in with_stages(config)
        for learner in each.learners
    ]


def measured(config: Config, surveys: dict[str, Survey]) -> list[Cost]:
    """The cost of each of `samples`, from a process that cannot take this one down with it."""
    room = machine_bytes() - fixed_bytes(surveys.values())
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "samples")
        file.write_bytes(pickle.dumps(samples(config, surveys)))
        # Libraries reserve address space that they never fill, for which the limit has to allow.
        arguments = [
            "-P",
            "-m",
            "metatrail.orchestrator.preflight.probe",
            str(file),
            str(room + RAY_BYTES),
        ]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        ended = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True)
        if ended.returncode in (OUT_OF_MEMORY, -signal.SIGKILL):
            raise too_large(surveys)
        if ended.returncode:
            raise SweepError(f"A step on noise failed:\n{ended.stderr.decode(errors='replace')}")
        costs: list[Cost] = pickle.loads(file.read_bytes())
    return costs


def too_large(surveys: dict[str, Survey]) -> Refusal:
    room = machine_bytes() - fixed_bytes(surveys.values())
    return Refusal(
        f"One trial needs more memory than the {decimal(room)} that this machine's "
        f"{decimal(machine_bytes())} leave beside Ray.\n"
        "Lower data.size or network.width: memory grows with the width and the size squared."
    )

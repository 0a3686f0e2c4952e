"""What a sweep costs beside its training, at the usual size and at ten times that. No peers."""

import json
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.episodic import OPTIONS
from benchmarks.processes import METATRAIL, run
from benchmarks.timing import Row, Timing, interleaved, seconds
from metatrail.algorithms.core import Key
from metatrail.algorithms.episodic.maml import MAML
from metatrail.algorithms.networks import Network
from metatrail.datasets import catalog
from metatrail.datasets.sampling.episodes import sampler
from metatrail.datasets.specs import DataSpec, Shape
from metatrail.datasets.types import Data, ImageClass
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.search.plan import first_spec
from metatrail.orchestrator.storage.checkpoint import pack, unpack
from metatrail.orchestrator.storage.schema import Trial
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.trial.scoring import score_episodes

KEY = Key((0,))
TRIAL_TITLES = ("ray::TrialActor", "ray::ResourceTrainable")  # between steps, and in one
SLEEPING = [
    "run",
    "experiment=regression",
    "budget=smoke",
    f"learners=[{Path(__file__).with_name('sleeper.py')}]",
    "gpus_per_trial=0",
]


def maml(network: Network) -> MAML:
    return MAML(network=network, inner_steps=1, second_order=True, **OPTIONS | {"alpha": 0.03})


def startup(device: str) -> list[Row]:
    commands = {
        "startup_help": partial(run, METATRAIL, "--help"),
        "startup_list": partial(run, METATRAIL, "list"),
        "startup_refusal": partial(run, METATRAIL, "run", "seeeds=2", code=2),
    }
    return [Row(name, timing) for name, timing in interleaved(dict(commands), 3).items()]


def evaluation(device: str) -> Iterator[Row]:
    """Episodes of 5 ways, with one support and one query image each."""
    images = KEY.generator().integers(0, 256, (2000, 28, 28, 1), np.uint8)
    rows = [list(range(start, start + 20)) for start in range(0, len(images), 20)]
    data = Data(images, [ImageClass(str(each[0]), each, each, each) for each in rows])
    drawn = sampler(data, DataSpec(source="folder", ways=5, shots=1, queries=1), device)
    learner = maml(Network((28, 28, 1), depth=3, device=device))
    score = partial(score_episodes, learner, learner.init(KEY), drawn, "test", Shape(5, 1))
    score(60, KEY, False)
    for count in (600, 6000):
        yield Row(f"evaluation_{count}", Timing(seconds(partial(score, count, KEY, False))))


def checkpoints(device: str) -> Iterator[Row]:
    """Packed, hashed, written to the disk, read back and unpacked."""
    (experiment,) = loading.load(["experiment=regression", "learners=[maml]"]).experiments
    with tempfile.TemporaryDirectory() as folder:
        survey = catalog.survey(experiment.data, "few_shot", None, None, Path(folder))
        spec, store = first_spec(experiment, experiment.learners[0], survey), Store(folder)
        trial = Trial(id=spec.id, spec=spec, created_ms=0, updated_ms=0, code="")
        state = maml(Network((28, 28, 1), width=64, device=device)).init(KEY)

        def round_trip(copies: int) -> None:
            store.save_trial(trial, pack([state] * copies))
            unpack(store.checkpoint(trial) or b"", device)

        runs = {f"checkpoint_{len(pack([state] * n)) / 1e6:.0f}MB": n for n in (1, 10)}
        timed = interleaved({name: partial(round_trip, n) for name, n in runs.items()}, 5)
    yield from (Row(name, timing) for name, timing in timed.items())


def bookkeeping(device: str, counts: tuple[int, ...] = (30, 300)) -> Iterator[Row]:
    """Trials that do no work: the sweep, the same command again, and the report made anew."""
    for count in counts:
        with tempfile.TemporaryDirectory() as out:
            command = [METATRAIL, *SLEEPING, f"search.trials={count}", f"out={out}"]
            cost = run(*command)
            assert len(Store(out).trial_ids()) == count + 1
            yield Row(f"empty_trials_{count}", Timing(cost.seconds))
            print(f"  {cost.seconds / count:.3f} s a trial; driver {cost.peak_bytes / 1e6:.0f} MB")
            yield Row(f"resume_{count}", Timing(run(*command).seconds))
            Path(out, "report.html").unlink()
            yield Row(f"report_{count}", Timing(run(METATRAIL, "report", out).seconds))


def scale(device: str) -> Iterator[Row]:
    return bookkeeping(device, (100, 1000))


def overhead(device: str) -> Iterator[Row]:
    """Eight trials and two seeds that each sleep for a minute, on two workers.

    None is stopped, and none waits for another's score, as those of a climb do.
    """
    settings = ["training.steps=120", "learner.sleeper.seconds=0.5", "seeds=2", "workers=2"]
    settings += ["search=sobol", "search.trials=8", "search.rungs=[]"]
    with tempfile.TemporaryDirectory() as out:
        cost = run(METATRAIL, *SLEEPING, *settings, f"out={out}")
        trials = [json.loads(path.read_bytes()) for path in Path(out).glob("trials/*/trial.json")]
    assert [trial["progress"]["step"] for trial in trials] == [120] * 10
    yield Row("minute_trials", Timing(cost.seconds))
    began, ended = min(t["created_ms"] for t in trials), max(t["updated_ms"] for t in trials)
    outside = cost.seconds - (ended - began) / 1000
    print(f"  {1 - 5 * 60 / cost.seconds:.1%} of it is not the trials' sleep")
    print(f"  {outside:.1f} s lie before the first trial and after the last")


def trial_memory(device: str) -> Iterator[Row]:
    """The first steps of a paper-sized run on each 28-pixel set, from METATRAIL_DATA."""
    import ray  # noqa: F401  (it brings psutil)

    import psutil  # isort: skip

    if "METATRAIL_DATA" not in os.environ:
        print("trial_memory needs METATRAIL_DATA, a data_root with Rainbow MNIST and Omniglot")
        return
    short = {
        "rainbow_mnist": ["learners=[osml]", "data.tasks=3", "training.finetune_steps=5"],
        "omniglot": ["learners=[hml]", "training.steps=2", "training.validation_episodes=2"],
    }
    short["rainbow_mnist"] += ["learner.osml.meta_steps=2", "learner.osml.search_steps=2"]
    short["omniglot"] += ["training.test_episodes=4", "training.variant_episodes=0"]
    common = ["budget=paper", "search.trials=1", "seeds=1", "gpus_per_trial=0"]
    common.append(f"data_root={os.environ['METATRAIL_DATA']}")
    for name, settings in short.items():
        with tempfile.TemporaryDirectory() as out, ThreadPoolExecutor(1) as pool:
            command = [METATRAIL, "run", f"experiment={name}", *common, *settings, f"out={out}"]
            running, peak = pool.submit(run, *command), 0
            while wait([running], 0.2).not_done:
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        if "".join(process.cmdline()).startswith(TRIAL_TITLES):
                            peak = max(peak, process.memory_info().rss)
            yield Row(f"memory_{name}", Timing(running.result().seconds))
            assert peak, "no trial's process was seen"
            print(f"  the trial's process held at most {peak / 1e6:.0f} MB")

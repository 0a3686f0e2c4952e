"""`metatrail check`: all of a run's refusals, the facts of its data, and what it would cost."""

import resource
import sys
import time
from typing import NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from metatrail.algorithms.allocator import keep_freed_memory
from metatrail.algorithms.core import Key
from metatrail.datasets import catalog
from metatrail.datasets.catalog import Data, Survey
from metatrail.datasets.contact_sheet import write_contact_sheet
from metatrail.orchestrator import preflight, proposals, runtime
from metatrail.orchestrator.assembly import build_learner, build_network
from metatrail.orchestrator.config import Config, ExperimentConfig
from metatrail.orchestrator.display import duration
from metatrail.orchestrator.packing import pack
from metatrail.orchestrator.plan import changed, first_spec
from metatrail.orchestrator.protocols import FewShotProtocol, OnlineProtocol
from metatrail.orchestrator.records import FewShotTraining, TrialSpec
from metatrail.orchestrator.roster import LearnerConfig
from metatrail.orchestrator.store import Store

NOISE_ROWS = 256
PROBED_STEPS = 10  # of a fine-tune; an online learner's other loops are cut in proportion
RAY_BYTES = 1_500_000_000  # Ray's own processes and the driver


class Cost(NamedTuple):
    search_seconds: float  # of one trial run to its end
    final_seconds: float
    state_bytes: int


def print_check(config: Config, console: Console) -> None:
    def say(line: str) -> None:
        console.print(Text(line), soft_wrap=True)

    store = Store(config.out)
    preflight.check_folder(store)
    surveys = preflight.survey_data(config)
    preflight.check_machine(config, surveys)
    torch.set_num_threads(1)
    keep_freed_memory()
    table = Table("experiment", "learner", "trials", "one final run", "in all", box=None)
    seconds, disk = 0.0, 0
    for experiment in preflight.with_stages(config):
        survey = surveys[experiment.name]
        say(f"{experiment.name}:")
        for line in (*survey.facts, *survey.notes):
            say(f"  {line}")
        sheet = store.folder / f"samples-{experiment.name}.png"
        store.folder.mkdir(parents=True, exist_ok=True)
        write_contact_sheet(survey, sheet)
        say(f"  Sample tasks: {sheet}")
        noise, is_stage = noise_like(survey), experiment not in config.experiments
        for learner in experiment.learners:
            cost = probe(first_spec(experiment, learner, survey), learner, noise)
            trials = 0 if is_stage else trial_count(experiment, learner)
            total = whole_runs(trials, experiment) * cost.search_seconds
            total += cost.search_seconds if is_stage else experiment.seeds * cost.final_seconds
            seconds, disk = seconds + total, disk + (experiment.seeds + 2) * cost.state_bytes
            name = "(pre-training)" if is_stage else learner.spec.name
            cells = (name, str(trials or "-"), duration(cost.final_seconds), duration(total))
            table.add_row(experiment.name, *map(Text, cells))

    workers = config.running.workers or runtime.usable_cpus()
    shards = sum(survey.shard_bytes for survey in surveys.values())
    missing = sum(s.shard_bytes for s in surveys.values() if catalog.needs_ray(s, config.cache))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    console.print("", table)
    say(
        f"Time: about {duration(seconds / workers)} on {workers} cores of this CPU, from a "
        "few steps on noise. Decoding comes on top, and so does the growth of osml and dpm."
    )
    say(f"Memory: about {decimal(RAY_BYTES + shards + workers * peak)}.")
    say(
        f"Disk: about {decimal(disk)} in {store.folder}; {decimal(missing)} more in {config.cache}."
    )
    say("No problems found.")


def trial_count(experiment: ExperimentConfig, learner: LearnerConfig) -> int:
    search = experiment.search
    count = search.trials if search.method == "optuna" else len(proposals.up_front(learner, search))
    return count if count and count > 1 else 0


def whole_runs(trials: int, experiment: ExperimentConfig) -> float:
    """What a halved search costs, in runs of full length."""
    ends = [*sorted(experiment.search.rungs), 1.0]
    return sum(
        max(trials * experiment.search.keep**rung, min(trials, 1)) * (end - start)
        for rung, (start, end) in enumerate(zip([0.0, *ends], ends, strict=False))
    )


def noise_like(survey: Survey) -> Data:
    """Data of the right shape that needs no decoding."""
    values = np.random.default_rng(0).random((NOISE_ROWS, *survey.input_shape), np.float32)
    inputs = (values * 255).astype(np.uint8) if values.ndim == 4 else values
    classes = [each.map(lambda rows: [row % NOISE_ROWS for row in rows]) for each in survey.rows]
    return Data(inputs, classes, survey.listing.ordered, survey.shared_labels, survey.regression)


def probe(spec: TrialSpec, learner: LearnerConfig, noise: Data) -> Cost:
    """Time the second step of a run, which is past any warm-up. Nothing of it is kept."""
    training, scale = spec.training, 1.0
    if not isinstance(training, FewShotTraining):
        scale = max(training.finetune_steps / PROBED_STEPS, 1.0)
        loops = {
            name: max(round(int(value) / scale), 1)
            for name, value in spec.learner.options.items()
            if name in {"meta_steps", "search_steps"}
        }
        spec = changed(
            spec,
            training=training.model_copy(
                update={"finetune_steps": round(training.finetune_steps / scale)}
            ),
            learner=spec.learner.model_copy(update={"options": spec.learner.options | loops}),
        )
    network, key = build_network(spec, "cpu"), Key(("check",))
    built = build_learner(spec, network, learner.source)
    state = built.init(key)

    if not isinstance(training, FewShotTraining):
        stream = OnlineProtocol(spec, built, network, noise)
        for step in range(2):
            tasks, started = stream.tasks[: step + 1], time.process_time()
            state, _ = built.learn(state, tasks, key)
            built.adapt(state, tasks[-1], key)
        seconds = (time.process_time() - started) * scale * spec.steps
        return Cost(seconds, seconds * (1 + len(spec.learner.variants)), len(pack(state)))

    episodes = FewShotProtocol(spec, built, network, noise)
    for _ in range(2):
        started = time.process_time()
        state, _ = built.learn(state, episodes.lesson(key), key)
    learning, started = (time.process_time() - started) * spec.steps, time.process_time()
    for shape in episodes.shapes:
        episodes.score(state, {}, "validation", shape, 2)
    per_episode = (time.process_time() - started) / 2
    search = learning + per_episode * training.validation_episodes * len(spec.milestones)
    variants = len(spec.learner.variants)
    choosing = training.validation_episodes * len(spec.learner.test_grid) * (1 + variants)
    tested = training.test_episodes + variants * training.variant_episodes + choosing
    longer = 2 if spec.learner.test_grid else 1  # most entries of the grid take several steps
    return Cost(search, search + per_episode * tested * longer, len(pack(state)))

"""Measures a few steps of each trial on noise. It runs in a process of its own: see capacity.py."""

import pickle
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch

from metatrail.algorithms.core import Key
from metatrail.algorithms.engine.process import choose_matrix_products, keep_freed_memory
from metatrail.algorithms.options import marked
from metatrail.datasets.sampling.episodes import ImageSampler
from metatrail.datasets.types import Data
from metatrail.orchestrator.preflight.capacity import OUT_OF_MEMORY, Cost, Sample
from metatrail.orchestrator.search.plan import changed
from metatrail.orchestrator.storage.checkpoint import pack
from metatrail.orchestrator.storage.schema import FewShotTraining, OnlineTraining, TrialSpec
from metatrail.orchestrator.trial.build import build_learner, build_network, learner_class
from metatrail.orchestrator.trial.few_shot_protocol import FewShotProtocol
from metatrail.orchestrator.trial.online_protocol import OnlineProtocol

NOISE_ROWS = 32
PROBED_STEPS = 10  # of a fine-tune; an online learner's other loops are cut in proportion


def noise_like(sample: Sample) -> Data:
    """Data of the right shape that needs no decoding."""
    facts = sample.spec.data
    values = np.random.default_rng(0).random((NOISE_ROWS, *facts.input_shape), np.float32)
    inputs = (values * 255).astype(np.uint8) if values.ndim == 4 else values
    classes = [each.map(lambda rows: [row % NOISE_ROWS for row in rows]) for each in sample.classes]
    return Data(inputs, classes, False, facts.shared_labels, facts.regression)


def online_cost(spec: TrialSpec, source: str | None, noise: Data) -> Cost:
    """From the second task, which is past any warm-up."""
    training = spec.training
    assert isinstance(training, OnlineTraining)
    names = marked(learner_class(spec.learner.target, source), "steps")
    # A user's learner that marks no loop may still have one, which we could not cut.
    scale = max(training.finetune_steps / PROBED_STEPS, 1) if names or not source else 1
    options = spec.learner.options
    loops = {name: max(round(int(options[name]) / scale), 1) for name in names}
    steps = round(training.finetune_steps / scale)
    spec = changed(
        spec,
        training=training.model_copy(update={"finetune_steps": steps}),
        learner=spec.learner.model_copy(update={"options": spec.learner.options | loops}),
    )
    network, key = build_network(spec, "cpu"), Key(("check",))
    learner = build_learner(spec, network, source)
    state, stream = learner.init(key), OnlineProtocol(spec, learner, network, noise)
    for step in range(2):
        tasks, started = stream.tasks[: step + 1], time.process_time()
        state, _ = learner.learn(state, tasks, key)
        learned = time.process_time()
        learner.adapt(state, tasks[-1], key)
    adapting = (time.process_time() - learned) * scale * spec.steps
    seconds = (time.process_time() - started) * scale * spec.steps
    reviews = (training.reviews + 1) / 2 if training.reviews else 0  # in passes over the stream
    final = seconds + adapting * (len(spec.learner.variants) + reviews)
    return Cost(seconds, final, len(pack(state)), peak_bytes())


def few_shot_cost(spec: TrialSpec, source: str | None, noise: Data) -> Cost:
    """From the second step, which is past any warm-up."""
    training = spec.training
    assert isinstance(training, FewShotTraining)
    network, key = build_network(spec, "cpu"), Key(("check",))
    learner = build_learner(spec, network, source)
    state, episodes = learner.init(key), FewShotProtocol(spec, learner, network, noise)
    for _ in range(2):
        started = time.process_time()
        state, _ = learner.learn(state, episodes.lesson(key), key)
    learning, started = (time.process_time() - started) * spec.steps, time.process_time()
    state = episodes.with_statistics(state, key)
    learning += (time.process_time() - started) * len(spec.milestones)
    started = time.process_time()
    for shape in episodes.shapes:
        episodes.score(state, {}, "validation", shape, 2)
    per_episode = (time.process_time() - started) / 2
    search = learning + per_episode * training.validation_episodes * len(spec.milestones)
    variants = len(spec.learner.variants)
    choosing = training.validation_episodes * len(spec.learner.test_grid) * (1 + variants)
    tested: float = training.test_episodes
    if (fixed := episodes.fixed_features(state)) and isinstance(episodes.sampler, ImageSampler):
        tested *= fixed.share_embedded(episodes.sampler, episodes.shapes, training.test_episodes)
    tested += variants * training.variant_episodes + choosing
    longer = 2 if spec.learner.test_grid else 1  # most entries of the grid take several steps
    return Cost(search, search + per_episode * tested * longer, len(pack(state)), peak_bytes())


def peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux starts a child's ru_maxrss at its parent's.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def main(file: Path, most_bytes: int) -> None:
    """Replaces the samples in the file, which our parent has just written, with their costs."""
    torch.set_num_threads(1)
    keep_freed_memory()
    resource.setrlimit(
        resource.RLIMIT_DATA, (most_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1])
    )
    costs = []
    try:
        for sample in pickle.loads(file.read_bytes()):
            choose_matrix_products(large=len(sample.spec.data.input_shape) == 3)
            measure = online_cost if sample.spec.kind == "online" else few_shot_cost
            costs.append(measure(sample.spec, sample.source, noise_like(sample)))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "alloc" in str(error):
            sys.exit(OUT_OF_MEMORY)
        raise
    file.write_bytes(pickle.dumps(costs))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

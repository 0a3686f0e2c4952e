"""Tiny data sets that every learner can learn in a second, and trials on them without Ray."""

import numpy as np

from metatrail.datasets.catalog import Data, Survey
from metatrail.datasets.types import ImageClass
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.config.layers import choices
from metatrail.orchestrator.config.learners import defaults
from metatrail.orchestrator.search.plan import Plan, changed, first_spec
from metatrail.orchestrator.search.trial_queue import TrialQueue
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.trial.loop import run_trial
from metatrail.orchestrator.trial.messages import Job

SIDE = 8
ONLINE = [name for name in choices("learner") if defaults(name)["kind"] == "online"]
FEW_SHOT = [name for name in choices("learner") if name not in ONLINE]
SMALL = {
    "online": [
        "experiment=folder_stream",
        "network.width=8",
        "network.depth=2",
        "recipe=plain",
        "data.tasks=5",
        "data.ways=3",
        "training.batch_size=6",
        "training.finetune_steps=6",
        "training.finetune_batch_size=12",
    ],
    "few_shot": [
        "experiment=folder_few_shot",
        "network.width=8",
        "network.depth=2",
        "recipe=plain",
        "data.ways=3",
        "data.queries=2",
        "data.test_ways=[2,3,7]",
        "data.test_shots=[1]",
        "training.steps=4",
        "training.meta_batch=2",
        "training.validation_episodes=2",
        "training.test_episodes=6",
        "training.variant_episodes=2",
    ],
}
SHORT_LOOPS = {"meta_steps": 2, "search_steps": 2, "hidden": 8, "warm_up": 1, "cool_down": 1}


def images(prototypes, each, random, noise):
    """Noisy copies of blocky patterns, class by class."""
    large = prototypes.repeat(2, 1).repeat(2, 2).repeat(each, 0)
    return ((large + random.normal(0, noise, large.shape)).clip(0, 1) * 255).astype(np.uint8)


def stream_data(shared_labels=False, noise=0.15):
    random = np.random.default_rng(0)
    prototypes = random.random((15, SIDE // 2, SIDE // 2, 3))
    if shared_labels:
        prototypes = np.tile(prototypes[:3], (5, 1, 1, 1))
    classes = []
    for n in range(15):
        rows = list(range(20 * n, 20 * n + 20))
        name, task = (str(n % 3), f"task{n // 3}") if shared_labels else (str(n), "")
        classes.append(ImageClass(name, rows[:8], rows[8:12], rows[12:], task=task))
    return Data(images(prototypes, 20, random, noise), classes, shared_labels=shared_labels)


def few_shot_data(noise=0.15):
    """Only the red channel tells classes apart, which a meta-learner has to find out."""
    random = np.random.default_rng(0)
    inputs = images(random.random((80, SIDE // 2, SIDE // 2, 3)), 8, random, noise)
    inputs[..., 1:] = images(random.random((640, SIDE // 2, SIDE // 2, 2)), 1, random, 0)
    parts = ["train"] * 60 + ["validation"] * 10 + ["test"] * 10
    classes = [
        ImageClass(str(n), **{part: list(range(8 * n, 8 * n + 8))}) for n, part in enumerate(parts)
    ]
    return Data(inputs, classes)


def toy_data(kind):
    return stream_data() if kind == "online" else few_shot_data()


def toy_config(learners, *overrides):
    contents = [defaults(name) for name in learners]
    loops = [
        f"learner.all.{k}={v}" for k, v in SHORT_LOOPS.items() if any(k in c for c in contents)
    ]
    names = f"learners=[{','.join(learners)}]"
    kind = "online" if contents[0]["kind"] == "online" else "few_shot"
    return loading.load([*SMALL[kind], names, *loops, *overrides])


def toy_survey(experiment, data):
    return Survey(
        spec=experiment.data,
        kind=experiment.kind,
        fingerprint="toy",
        input_shape=data.inputs.shape[1:],
        outputs=3,
        classes=60 * (experiment.kind == "few_shot"),
        shared_labels=data.shared_labels,
        preprocessing={"size": SIDE, "grey": False, "invert": False},
    )


def toy_spec(name, *overrides, data=None, **changes):
    (experiment,) = toy_config([name], *overrides).experiments
    learner = experiment.learners[-1]
    spec = first_spec(
        experiment, learner, toy_survey(experiment, data or toy_data(experiment.kind))
    )
    if learner.sized_by:
        spec = changed(spec, network=spec.network.model_copy(update={"blocks": [2, 3]}))
    return changed(spec, **changes)


def with_options(spec, **options):
    learner = spec.learner.model_copy(update={"options": spec.learner.options | options})
    return changed(spec, learner=learner)


def last_update(spec, data=None, **job):
    *_, last = run_trial(Job(spec, **job), data or toy_data(spec.kind))
    return last


def outcome(progress):
    """Everything in a trial's progress that does not depend on the clock."""
    timed = {"seconds": True, "wall_seconds": True, "curve": {"__all__": {"time_ms"}}}
    return progress.model_dump(exclude=timed)


def toy_plan(folder, learners, *overrides, data=None):
    loaded = toy_config(learners, f"out={folder}", *overrides)
    (experiment,) = loaded.experiments
    data = data or toy_data(experiment.kind)
    surveys = {experiment.name: toy_survey(experiment, data)}
    plan = Plan(loaded, surveys, TrialQueue(Store(folder), loaded.running))
    plan.advance()
    plan.queue.store.save_sweep(plan.sweep)
    return plan, data


def drive(plan, data, workers=1, random=None, stop_after=None, loop=run_trial):
    """What Tune does, in this process: `workers` trials advance in a random interleaving."""
    active, started = {}, []
    while not plan.finished and stop_after != 0:
        while len(active) < workers and (entry := plan.queue.reserve()):
            job = plan.queue.start(entry.spec.id)
            active[job.spec.id] = loop(job, data)
            started.append(job.spec.id)
        trial_id = list(active)[random.integers(len(active)) if random else 0]
        if not plan.record(trial_id, next(active[trial_id])):
            del active[trial_id]
        stop_after = stop_after and stop_after - 1
    return started

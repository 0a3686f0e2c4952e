"""Small stores of made-up results, for testing what reads a store without training anything."""

import numpy as np

from metatrail.datasets.specs import DataSpec
from metatrail.orchestrator.storage.model_folder import write_model
from metatrail.orchestrator.storage.schema import (
    DataFacts,
    Embedding,
    Experiment,
    FewShotTraining,
    LearnerSpec,
    ModelCard,
    NetworkSpec,
    OnlineTraining,
    Point,
    Progress,
    Range,
    Result,
    Study,
    Sweep,
    Trial,
    TrialSpec,
)
from metatrail.orchestrator.storage.store import Store

START_MS = 1_700_000_000_000
DOMAINS = ("red", "green", "blue")
SHAPES = ("5w1s", "20w1s")


def spec_of(experiment, learner, phase, seed, rate, tasks=6, samples=None):
    """Of the experiments `stream`, `shots` and `regression`."""
    if experiment == "stream":
        data = DataSpec(source="made_up", tasks=tasks, samples=samples)
        training = OnlineTraining(
            batch_size=4, finetune_steps=2, finetune_batch_size=4, sample_ladder=[10]
        )
    else:
        data = DataSpec(source="made_up", ways=5, shots=1, test_ways=[5, 20])
        training = FewShotTraining(
            steps=8,
            meta_batch=2,
            schedule="cosine",
            validation_episodes=4,
            test_episodes=10,
            variant_episodes=10,
        )
    return TrialSpec(
        experiment=experiment,
        kind="online" if experiment == "stream" else "few_shot",
        phase=phase,
        seed=seed,
        learner=LearnerSpec(name=learner, target="made.Up", options={"beta1": rate, "steps": 3}),
        network=NetworkSpec(width=8, depth=4, smoothing=0, transductive=False),
        training=training,
        data=DataFacts(
            spec=data,
            fingerprint="f00d",
            input_shape=[1, 8, 8],
            outputs=5,
            classes=10,
            shared_labels=True,
            regression=experiment == "regression",
        ),
    )


def trial_of(spec, status="done", steps=None, domains=DOMAINS):
    """The same spec gives the same numbers, and fewer steps the start of them."""
    random = np.random.default_rng(int(spec.id, 16))
    steps = spec.steps if steps is None else steps
    level = 60 + 3 * len(spec.learner.name) % 25
    accuracy = (level + np.linspace(-8, 8, spec.steps) + random.normal(0, 3, spec.steps)).round()
    accuracy = accuracy[:steps].tolist()
    progress = Progress(step=steps, seconds=steps * level / 100, gradients=steps * level**2)
    progress.curve = [
        Point(
            step=n,
            time_ms=START_MS + 1000 * n,
            score=float(np.mean(accuracy[:n])),
            metrics={"accuracy": value, "loss": 1 / n},
        )
        for n, value in enumerate(accuracy, 1)
    ]
    if spec.kind == "online":
        _fill_stream(progress, spec, accuracy, domains, random)
    elif spec.phase == "final" and status == "done":
        _fill_episodes(progress, spec, level, random)
    times = {"created_ms": START_MS, "updated_ms": START_MS}
    return Trial(id=spec.id, spec=spec, code="c0de", status=status, progress=progress, **times)


def _fill_stream(progress, spec, accuracy, domains, random):
    progress.task_names = [f"task {n}" for n in range(len(accuracy))]
    progress.task_domains = [domains[n % len(domains)] for n in range(len(accuracy))]
    if spec.learner.name == "osml":
        for n, point in enumerate(progress.curve):
            domain = n % len(domains)
            progress.pathways.append([0, domain // 2, domain, domain * int(random.random() > 0.2)])
            for layer, used in enumerate(zip(*progress.pathways, strict=True), 1):
                point.metrics[f"blocks/layer{layer}"] = len(set(used))
    if spec.phase != "final":
        return
    measured = {
        "accuracy": accuracy,
        "samples_to_90": [10.0 if value > 75 else 40.0 for value in accuracy],
        "missed_90": [0.0 if value > 75 else 100.0 for value in accuracy],
    }
    for metric, values in measured.items():
        for setting in dict.fromkeys(["overall", *filter(None, progress.task_domains)]):
            pairs = zip(values, progress.task_domains, strict=True)
            own = [value for value, domain in pairs if setting in {"overall", domain}]
            progress.results.append(Result(variant="", setting=setting, metric=metric, values=own))


def _fill_episodes(progress, spec, level, random):
    if spec.data.regression:
        variants = ["", "steps=1", "steps=5"]
        means = {"mse": level / 10, "least_squares_mse": 5}
        means |= {"query_error_ratio": level, "support_error_ratio": level / 4}
    else:
        variants, means = ["", "head=random"], {"accuracy": level}
        labels = np.repeat(np.arange(5), 10)
        points = random.normal(0, 3, (5, 6))[labels] + random.normal(0, 1, (50, 6))
        progress.embedding = Embedding(points=points.tolist(), labels=labels.tolist())
    progress.results = [
        Result(
            variant=variant,
            setting=shape,
            metric=metric,
            values=(mean * random.normal(1 - 0.2 * n, 0.05, 10)).tolist(),
            chosen={"test_steps": 5},
        )
        for variant in variants
        for n, shape in enumerate(SHAPES)
        for metric, mean in means.items()
    ]


def stored_sweep(folder, experiments=None, trials=3, seeds=2, domains=DOMAINS, notes=(), **stream):
    """A finished sweep. `experiments` names the learners of each. The last trial wins."""
    store, made = Store(folder), []
    for name, learners in (experiments or {"stream": ["osml", "nt"]}).items():
        studies = []
        for learner in learners:
            rates = np.geomspace(1e-3, 1e-1, max(trials, 2)).tolist()
            search = [spec_of(name, learner, "search", 0, r, **stream) for r in rates[:trials]]
            finals = [
                spec_of(name, learner, "final", seed, rates[-1], **stream)
                for seed in range(1, seeds + 1)
            ]
            for spec in [*search, *finals]:
                lost = spec in search[:1] and trials > 1
                status, steps = ("stopped", 2) if lost else ("done", None)
                store.save_trial(trial_of(spec, status, steps, domains))
            studies.append(
                Study(
                    learner=learner,
                    space={"beta1": Range(low=1e-3, high=1e-1)},
                    search=[spec.id for spec in search],
                    rungs=[2, finals[0].steps] if finals else [],
                    winner=search[-1].id if search else None,
                    finals=[spec.id for spec in finals],
                )
            )
        kind = "online" if name == "stream" else "few_shot"
        made.append(Experiment(name=name, kind=kind, notes=list(notes), studies=studies))
    store.save_sweep(Sweep(name="made_up", budget="quick", overrides=[], experiments=made))
    return store


def export_models(store, weights=b"weights"):
    empty = {"preprocessing": {}, "notes": [], "labels": [], "adaptations": {}, "replays": False}
    for name, study in store.sweep().models.items():
        trial = store.trial(study.finals[0])
        card = ModelCard(
            trial=trial.id, created_ms=trial.created_ms, spec=trial.spec, exported=True, **empty
        )
        store.remove(f"models/{name}")
        write_model(store.folder / "models" / name, card, weights, None)

"""The two ways to run and score a learner: along a stream, and on few-shot episodes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metatrail.algorithms.core import (
    Episodes,
    HasPathways,
    Key,
    Learner,
    Metrics,
    Predictor,
    State,
    Task,
    can_recall,
)
from metatrail.algorithms.engine.metering import meter
from metatrail.algorithms.engine.replay.threads import threads
from metatrail.algorithms.engine.replay.turns import turns
from metatrail.algorithms.episodic.running_statistics import has_one_body
from metatrail.algorithms.networks import Network
from metatrail.algorithms.weights import per_task
from metatrail.datasets.sampling.episodes import largest_alphabet, sampler
from metatrail.datasets.sampling.streams import stream
from metatrail.datasets.specs import Shape, Split
from metatrail.datasets.types import Data
from metatrail.orchestrator.storage.schema import (
    Embedding,
    FewShotTraining,
    OnlineTraining,
    Options,
    Progress,
    Result,
    TrialSpec,
)
from metatrail.orchestrator.trial.scoring import attempted, score_episodes, score_of, task_marks

WITHIN_ALPHABET = "episodes=within_alphabet"  # a variant of the test, which every learner takes
PROFICIENT = 90.0  # the accuracy by which OSML's paper measures sample efficiency
EMBEDDED_WAYS, EMBEDDED_SHOTS, EMBEDDED_COMPONENTS = 20, 10, 24


class Stepped(NamedTuple):
    state: State
    score: float | None  # None between the points of the curve
    metrics: Metrics


def core_seconds() -> float:
    return time.thread_time() + threads.seconds_saved


def card_seconds() -> float:
    return time.perf_counter() - turns.seconds_waited


@contextmanager
def counted(progress: Progress, spec: TrialSpec, device: str) -> Iterator[None]:
    """Add the time and gradients of the enclosed work to the learner's cost."""
    # Its own time, so that a learner is not charged for whatever else the machine did.
    clock = core_seconds if device == "cpu" else card_seconds
    started, gradients = clock(), meter.gradients
    with meter.watch() if spec.learner.is_users_own else nullcontext():
        yield
    progress.seconds += clock() - started
    progress.gradients += meter.gradients - gradients


def learn(
    learner: Learner[Any, Any], state: State, lesson: object, key: Key
) -> tuple[State, Metrics]:
    return attempted(lambda: learner.learn(state, lesson, key / "learn"), key)


class OnlineProtocol:
    """Each task is learned, then scored: a search on held-out training images, a final on tests."""

    def __init__(self, spec: TrialSpec, learner: Any, network: Network, data: Data) -> None:
        assert isinstance(spec.training, OnlineTraining)
        self.spec, self.learner, self.ladder = spec, learner, spec.training.sample_ladder
        self.network = network
        self.split: Split = "test" if spec.phase == "final" else "validation"
        self.stream = stream(data, spec.data.spec, spec.seed, self.split, network.device)
        told = getattr(learner, "is_oracle", False)
        self.tasks = [
            replace(each.train, domain=each.domain if told else None) for each in self.stream
        ]
        reviews = spec.training.reviews if spec.phase == "final" else 0
        self.review_steps = {-(-spec.steps * n // reviews) for n in range(1, reviews + 1)}

    def step(self, state: State, progress: Progress, key: Key) -> Stepped:
        current, seen = self.stream[progress.step], self.tasks[: progress.step + 1]
        with counted(progress, self.spec, self.network.device):
            learned, metrics = learn(self.learner, state, seen, key)
            marks = self.marks(self.learner, learned, current.train, current.held_out, key)
            reached = percent(marks)
        name = f"{self.split}_accuracy"
        score = fmean([*(point.metrics[name] for point in progress.curve), reached])
        found = {**metrics, name: reached, f"mean_{name}": score}

        if self.spec.phase == "final":
            progress.test_rows.append(current.held_out.rows.tolist())
            record_marks(progress, "", current.domain, marks)
            for variant, options in self.spec.learner.variants.items():
                departed = replace(self.learner, **options)
                marks = self.marks(departed, learned, current.train, current.held_out, key)
                record_marks(progress, variant, current.domain, marks)
            if self.ladder:
                needed = self.samples_needed(state, seen, current.held_out, reached, key)
                censored = needed or len(current.train)
                record(progress, "", current.domain, "samples_to_90", censored)
                record(progress, "", current.domain, "missed_90", 0.0 if needed else 100.0)

        progress.task_names.append(current.name)
        progress.task_domains.append(current.domain)
        if isinstance(self.learner, HasPathways):
            progress.pathways = self.learner.pathways(learned)
        return Stepped(learned, score, found)

    def marks(self, learner: Any, state: State, train: Task, held_out: Task, key: Key) -> Tensor:
        return self.marks_of(partial(learner.adapt, state, train), held_out, key / "adapt")

    def marks_of(self, adapt: Callable[[Key], Predictor], held_out: Task, key: Key) -> Tensor:
        return attempted(lambda: task_marks(adapt(key), held_out, self.network.transductive), key)

    def samples_needed(
        self, before: State, seen: list[Task], held_out: Task, with_all: float, key: Key
    ) -> int | None:
        """The least size on the ladder that reaches 90%, from the state before this task."""
        *earlier, task = seen
        for size in sorted(size for size in self.ladder if size < len(task)):
            fewer = task.first(size)
            learned, _ = learn(self.learner, before, [*earlier, fewer], key)
            if percent(self.marks(self.learner, learned, fewer, held_out, key)) >= PROFICIENT:
                return size
        return len(task) if with_all >= PROFICIENT else None

    def review(self, state: State, progress: Progress) -> Iterator[None]:
        """Score every task so far again, one at a time, skipping those already done."""
        if not (progress.step in self.review_steps and can_recall(self.learner)):
            return
        scores = progress.reviews.setdefault(progress.step, [])
        for place in range(len(scores), progress.step):
            # The key of its arrival, so that only what was learned since can change its score.
            task, key = self.stream[place], Key((self.spec.seed, place, "adapt"))
            recall = partial(self.learner.recall, state, task.train, place)
            scores.append(percent(self.marks_of(recall, task.held_out, key)))
            yield

    def finish(self, state: State, progress: Progress) -> Iterator[None]:
        yield from self.review(state, progress)
        at_end = progress.reviews.get(progress.step, [])
        for point, domain, final in zip(
            progress.curve, progress.task_domains, at_end, strict=False
        ):
            record(progress, "", domain, "final_accuracy", final)
            record(progress, "", domain, "forgetting", point.metrics["test_accuracy"] - final)


def percent(marks: Tensor) -> float:
    return float(marks.mean() * 100)


def record(progress: Progress, variant: str, domain: str, metric: str, value: float) -> None:
    """One task's value, overall and for its domain."""
    for setting in dict.fromkeys(["overall", domain or "overall"]):
        result_for(progress, variant, setting, metric).values.append(value)


def record_marks(progress: Progress, variant: str, domain: str, marks: Tensor) -> None:
    record(progress, variant, domain, "accuracy", percent(marks))
    digits = "".join("1" if mark == 1 else "0" for mark in marks.tolist())
    result_for(progress, variant, "overall", "accuracy").correct.append(digits)


class FewShotProtocol:
    """Meta-train, with a curve on validation classes; a final run then meets the test classes."""

    def __init__(self, spec: TrialSpec, learner: Any, network: Network, data: Data) -> None:
        assert isinstance(spec.training, FewShotTraining)
        self.spec, self.learner, self.network = spec, learner, network
        self.training, self.points = spec.training, set(spec.milestones)
        self.sampler = sampler(data, spec.data.spec, network.device)
        self.data = data
        all_ways, all_shots = spec.data.spec.test_ways or [], spec.data.spec.test_shots or []
        self.shapes = [Shape(ways, shots) for shots in all_shots for ways in all_ways]

    def step(self, state: State, progress: Progress, key: Key) -> Stepped:
        at_point = progress.step + 1 in self.points
        with counted(progress, self.spec, self.network.device):
            learner = self.annealed(progress.step)
            state, metrics = learn(learner, state, self.lesson(key), key)
            if at_point:  # reading waits for a GPU, so that its queued work is counted too
                metrics = {name: float(value) for name, value in metrics.items()}
        if not at_point:
            return Stepped(state, None, metrics)
        cooled = self.cooled(state, progress.step + 1, key / "cooldown")
        scores = {shape: self.validate(cooled, {}, shape) for shape in self.shapes}
        name, sign = ("mse", -1) if self.spec.data.regression else ("accuracy", 1)
        mean = fmean(scores.values())
        found = {f"validation_{name}/{shape}": sign * score for shape, score in scores.items()}
        return Stepped(state, mean, {**metrics, **found, f"validation_{name}": sign * mean})

    def lesson(self, key: Key) -> Episodes:
        episodes = self.sampler.training(key / "episodes", self.training.meta_batch)
        return self.network.augment.episodes(episodes, key / "augment")

    def annealed(self, step: int, share: float = 1.0) -> Any:
        if not self.spec.is_annealed:
            return self.learner
        share *= (1 + math.cos(math.pi * step / self.training.steps)) / 2
        rates = {name: getattr(self.learner, name) * share for name in self.spec.learner.annealed}
        return replace(self.learner, **rates)

    def cooled(self, state: State, step: int, key: Key) -> State:
        """At a rung, the state once its rates have fallen to zero, as they will by the end.

        Until then a high rate scores worse than it deserves, and would be stopped.
        """
        length = self.spec.cooldowns.get(step, 0)
        for n in range(length):
            learner = self.annealed(step, 1 - n / length)
            state, _ = learn(learner, state, self.lesson(key / n), key / n)
        return state

    def score(
        self,
        state: State,
        options: Options,
        split: Split,
        shape: Shape,
        count: int,
        within_alphabet: bool = False,
    ) -> dict[str, list[float]]:
        learner, key = replace(self.learner, **options), Key((self.spec.seed, "score"))
        regression = self.spec.data.regression
        source = self.sampler
        if within_alphabet:
            spec = self.spec.data.spec.model_copy(update={"within_alphabet": True})
            source = sampler(self.data, spec, self.network.device)
        return score_episodes(learner, state, source, split, shape, count, key, regression)

    def validate(self, state: State, options: Options, shape: Shape) -> float:
        count = self.training.validation_episodes
        if classes := sum(bool(each.validation) for each in self.data.classes):
            shape = shape._replace(ways=min(shape.ways, classes))  # there may be more to test on
        return score_of(self.score(state, options, "validation", shape, count))

    def review(self, state: State, progress: Progress) -> Iterator[None]:
        yield from ()  # episodes are not met again

    def finish(self, state: State, progress: Progress) -> Iterator[None]:
        """Score the test classes, one shape and variant at a time, skipping those already done."""
        if self.spec.phase != "final":
            return
        for variant, departure, shape in self.tests():
            if any((r.variant, r.setting) == (variant, str(shape)) for r in progress.results):
                continue
            chosen = self.best_adaptation(state, departure, shape)
            count = self.training.variant_episodes if variant else self.training.test_episodes
            scores = self.score(state, chosen, "test", shape, count, variant == WITHIN_ALPHABET)
            for metric, values in scores.items():
                result = result_for(progress, variant, str(shape), metric)
                result.values, result.chosen = values, chosen
            yield
        progress.embedding = self.embedding(state)

    def tests(self) -> Iterator[tuple[str, Options, Shape]]:
        """Each variant's name and options, with each shape that it can take."""
        yield from (("", {}, shape) for shape in self.shapes)
        if not self.training.variant_episodes:
            return
        for variant, departure in self.spec.learner.variants.items():
            for shape in self.shapes:
                if departure.get("head") != "trained" or shape.ways == self.spec.data.outputs:
                    yield variant, departure, shape
        for shape in self.shapes:
            if (
                shape.ways <= largest_alphabet(self.data)
                and not self.spec.data.spec.within_alphabet
            ):
                yield WITHIN_ALPHABET, {}, shape

    def best_adaptation(self, state: State, departure: Options, shape: Shape) -> Options:
        """Steps that suit 10 ways can wreck 50, so each shape chooses on validation classes."""
        merged = (entry | departure for entry in self.spec.learner.test_grid or [{}])
        grid = list({tuple(sorted(entry.items())): entry for entry in merged}.values())
        if len(grid) == 1:
            return grid[0]
        scores = [self.validate(state, entry, shape) for entry in grid]
        scores = [score if math.isfinite(score) else -math.inf for score in scores]
        return grid[scores.index(max(scores))]

    @torch.no_grad()
    def embedding(self, state: State) -> Embedding | None:
        """Unadapted features of test classes, for a learner whose state is one set of weights."""
        if self.spec.data.regression or not has_one_body(state):
            return None
        ways = min(EMBEDDED_WAYS, max(shape.ways for shape in self.shapes))
        images = self.sampler.gallery(Key((self.spec.seed, "gallery")), ways, EMBEDDED_SHOTS)
        features = self.network.features(per_task(state["weights"], 1), images.inputs)[0]
        left, sizes, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
        points = (left * sizes)[:, :EMBEDDED_COMPONENTS].double().round(decimals=3)
        return Embedding(points=points.tolist(), labels=images.targets[0].argmax(-1).tolist())


def result_for(progress: Progress, variant: str, setting: str, metric: str) -> Result:
    """The result with this name, added if it is new."""
    for result in progress.results:
        if (result.variant, result.setting, result.metric) == (variant, setting, metric):
            return result
    progress.results.append(Result(variant=variant, setting=setting, metric=metric, values=[]))
    return progress.results[-1]

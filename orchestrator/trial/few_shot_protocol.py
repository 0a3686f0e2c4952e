"""How a learner is run and scored on few-shot episodes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from metatrail.algorithms.core import (
    Episodes,
    Key,
    State,
)
from metatrail.algorithms.episodic.ensemble import all_bodies
from metatrail.algorithms.episodic.fixed_statistics import (
    has_fixed_body,
    has_one_body,
    mean_statistics,
)
from metatrail.algorithms.episodic.hml_plus import HMLPlus
from metatrail.algorithms.episodic.protonet import ProtoNet
from metatrail.algorithms.networks import Network
from metatrail.algorithms.weights import per_task
from metatrail.datasets.sampling.episodes import ImageSampler, largest_alphabet, sampler
from metatrail.datasets.specs import Shape, Split
from metatrail.datasets.types import Data
from metatrail.orchestrator.storage.schema import (
    Embedding,
    FewShotTraining,
    Options,
    Progress,
    TrialSpec,
)
from metatrail.orchestrator.trial.fixed_features import FixedFeatures
from metatrail.orchestrator.trial.scoring import attempted, score_episodes, score_of
from metatrail.orchestrator.trial.steps import Stepped, counted, learn, result_for

WITHIN_ALPHABET = "episodes=within_alphabet"  # a variant of the test, which every learner takes
STATISTICS_IMAGES = 1000
EMBEDDED_WAYS, EMBEDDED_SHOTS, EMBEDDED_COMPONENTS = 20, 10, 24


class FewShotProtocol:
    """Meta-train, with a curve on validation classes; a final run then meets the test classes."""

    def __init__(self, spec: TrialSpec, learner: Any, network: Network, data: Data) -> None:
        assert isinstance(spec.training, FewShotTraining)
        self.spec, self.learner, self.network = spec, learner, network
        self.training, self.points = spec.training, set(spec.milestones)
        self.sampler = sampler(data, spec.data.spec, network.device)
        self.data = data
        self.fixed: FixedFeatures | None = None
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
        cooled = self.with_statistics(cooled, key / "statistics")
        if progress.step + 1 == self.spec.steps:  # where there is no cooldown
            state = cooled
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

    def with_statistics(self, state: State, key: Key) -> State:
        """Those of the training images, if test images are to be normalised by them."""
        is_wanted = self.network.running_statistics and self.network.convolutional
        if not (is_wanted and has_fixed_body(self.learner, state)):
            return state
        tasks = self.training.meta_batch
        first = self.sampler.training(key, tasks)
        images = tasks * (first.support.inputs.shape[1] + first.query.inputs.shape[1])
        others = range(1, math.ceil(STATISTICS_IMAGES / images))
        batches = [first, *(self.sampler.training(key / n, tasks) for n in others)]
        found = attempted(lambda: mean_statistics(self.network, state, batches), key)
        return {**state, "statistics": found}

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
        fixed = self.fixed_features(state)
        if fixed and isinstance(source, ImageSampler) and fixed.pays(source, split, shape, count):
            learner, state, source = fixed.in_place_of(learner, source, split)
        return score_episodes(learner, state, source, split, shape, count, key, regression)

    def fixed_features(self, state: State) -> FixedFeatures | None:
        """They are kept for the state's other shapes. Any other learner may need the pixels."""
        is_fixed = type(self.learner) in (HMLPlus, ProtoNet) and not self.network.transductive
        if not (is_fixed and "features.mean" in state.get("statistics", ())):
            return None
        if self.fixed is None or self.fixed.state is not state:
            self.fixed = FixedFeatures(self.network, state)
        return self.fixed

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
        features = self.network.features(per_task(all_bodies(state), 1), images.inputs)[0]
        left, sizes, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
        points = (left * sizes)[:, :EMBEDDED_COMPONENTS].double().round(decimals=3)
        return Embedding(points=points.tolist(), labels=images.targets[0].argmax(-1).tolist())

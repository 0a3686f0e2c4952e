"""Frozen features and a closed-form head: the baseline that meta-learning on a backbone must beat.

All that it learns from other classes is how images vary within a class. It takes no gradient
step, and serves streams as well as episodes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, State, Task
from metatrail.algorithms.networks import Network
from metatrail.algorithms.options import Amount
from metatrail.algorithms.whitening import USUAL_SHARPNESS, whitened_cosines

MOST_FEATURES = 4096  # of more, such as raw pixels, no covariance is kept
MOST_IMAGES = 8192  # of one task


@dataclass(frozen=True, kw_only=True)
class Frozen:
    network: Network
    transfer: Amount  # the weight of other classes' covariance, beside an identity of equal trace

    def init(self, key: Key) -> State:
        size = math.prod(self.network.input_shape)
        return {"scatter": self.network.zeros(size, size)} if size <= MOST_FEATURES else {}

    def learn(
        self, state: State, lesson: Episodes | Sequence[Task], key: Key
    ) -> tuple[State, Metrics]:
        if not state:
            return state, {}
        inputs, targets = lesson.whole() if isinstance(lesson, Episodes) else as_batch(lesson[-1])
        residuals = means_and_residuals(inputs.flatten(2), targets)[1].flatten(0, 1)
        return {"scatter": state["scatter"].addmm(residuals.mT, residuals)}, {}

    def embedder(self, state: State) -> Predictor:
        """Features in which the other classes varied about equally in all directions."""
        if not state:
            return lambda inputs: inputs.flatten(2)
        scatter = state["scatter"]
        identity = torch.eye(len(scatter), device=scatter.device)
        shrunk = identity + self.transfer * scatter / scatter.diagonal().mean().clamp(min=1e-9)
        root = torch.linalg.cholesky_ex(shrunk, upper=True).L
        whitening = torch.linalg.solve_triangular(root, identity, upper=True)
        return lambda inputs: inputs.flatten(2) @ whitening

    def adapt(self, state: State, examples: Batch | Task, key: Key) -> Predictor:
        inputs, targets = as_batch(examples) if isinstance(examples, Task) else examples
        embed = self.embedder(state)
        cosines = whitened_cosines(*means_and_residuals(embed(inputs), targets))
        return lambda queries: USUAL_SHARPNESS * cosines(embed(queries))

    def recall(self, state: State, task: Task, place: int, key: Key) -> Predictor:
        return self.adapt(state, task, key)


def as_batch(task: Task) -> Batch:
    kept = task.first(MOST_IMAGES)
    return kept.take(np.arange(len(kept)))


def means_and_residuals(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    means = targets.mT @ features / targets.sum(1).clamp(min=1)[..., None]
    return means, features - targets @ means

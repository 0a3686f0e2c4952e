"""The last stage of a classifier, fitted to rows of features or pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields

import numpy as np
import torch
from torch import Tensor

from metatrail.algorithms.core import Predictor, Task, Weights, to_inputs
from metatrail.algorithms.networks import Network
from metatrail.algorithms.whitening import whitened_cosines
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models.fitted.encoder import Array
from metatrail.orchestrator.models.model import Model

Head = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From stored rows to scores, `[n, classes]`, and familiarity, `[n]`."""
FitHead = Callable[[Tensor, Array], Head]
"""From stored rows and their labels, among which is every class."""

IMAGES_AT_ONCE = 64


def closed_form(features: Tensor, labels: Array) -> Head:
    """An image is as familiar as it is like the nearest class."""
    if not features.isfinite().all():
        raise Refusal("The model diverged on these support images. Try another learner's model.")
    rows, counts = torch.from_numpy(labels), torch.from_numpy(np.bincount(labels))
    sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, rows, features)
    means = sums / counts[:, None]
    cosines = whitened_cosines(means[None], means[rows].sub_(features)[None])

    def head(queries: Tensor) -> tuple[Tensor, Tensor]:
        scores = cosines(queries[None])[0]
        return scores, scores.amax(1)

    return head


def by_adapting(model: Model, names: Sequence[str]) -> FitHead:
    """The learner's own logits. Those can be high for anything, so familiarity is by features."""

    def fit(stored: Tensor, labels: Array) -> Head:
        watched = Watching(**{each.name: getattr(model, each.name) for each in fields(model)})
        predict = watched.adapted(names, Task(stored, np.arange(len(stored)), labels, len(names)))
        embed = watched.embedders[-1] if watched.embedders else predict
        parts = (embed(to_inputs(part)[None])[0] for part in stored.split(IMAGES_AT_ONCE))
        with torch.no_grad():
            by_features = closed_form(torch.cat(list(parts)), labels)

        def head(queries: Tensor) -> tuple[Tensor, Tensor]:
            inputs = to_inputs(queries)[None]
            return predict(inputs)[0], by_features(embed(inputs)[0])[1]

        return head

    return fit


@dataclass(frozen=True)
class WatchedNetwork(Network):
    embedders: list[Predictor] = field(default_factory=list, compare=False, repr=False)

    def embedder(self, weights: Weights, training_inputs: Tensor) -> Predictor:
        self.embedders.append(super().embedder(weights, training_inputs))
        return self.embedders[-1]


@dataclass(frozen=True)
class Watching(Model):
    """A model that notes the features behind its learner's predictors."""

    embedders: list[Predictor] = field(default_factory=list)

    @property
    def network(self) -> Network:
        plain = super().network
        settings = {each.name: getattr(plain, each.name) for each in fields(plain)}
        return WatchedNetwork(**settings, embedders=self.embedders)

"""Episodes of features, so that an image goes through the network once and not in each episode.

That gives the same scores where neither the weights nor the statistics depend on the support.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metatrail.algorithms.core import Key, State, gathered
from metatrail.algorithms.episodic.fixed_statistics import body_for
from metatrail.algorithms.networks import Network
from metatrail.datasets.sampling.episodes import ImageSampler
from metatrail.datasets.specs import Shape, Split
from metatrail.orchestrator.trial.scoring import attempted, count_at_once

MOST_VALUES = 2**26  # 256 MB


class FixedFeatures:
    def __init__(self, network: Network, state: State) -> None:
        self.network, self.state = network, state
        self.size: int = len(state["statistics"]["features.mean"])
        self.by_split: dict[Split, Tensor] = {}

    def pays(self, sampler: ImageSampler, split: Split, shape: Shape, episodes: int) -> bool:
        images = len(sampler.tables[split].rows)
        return images < episodes * sampler.images_in(shape) and images * self.size <= MOST_VALUES

    def share_embedded(self, sampler: ImageSampler, shapes: list[Shape], episodes: int) -> float:
        """Of the images in so many test episodes of each shape, those that meet the network."""
        drawn = {shape: episodes * sampler.images_in(shape) for shape in shapes}
        plain = [n for shape, n in drawn.items() if not self.pays(sampler, "test", shape, episodes)]
        once = len(sampler.tables["test"].rows) if len(plain) < len(drawn) else 0
        return (sum(plain) + once) / sum(drawn.values())

    def in_place_of(
        self, learner: Any, sampler: ImageSampler, split: Split
    ) -> tuple[Any, State, ImageSampler]:
        """The learner and state without their body, and the same episodes after it."""
        if split not in self.by_split:
            self.by_split[split] = self.embedded(sampler, split)
        bodiless = Network((self.size,), depth=0, device=self.network.device)
        centre = {"features.mean": self.state["statistics"]["features.mean"]}
        return (
            replace(learner, network=bodiless),
            {"weights": {}, "statistics": centre},
            sampler.of_features(split, self.by_split[split]),
        )

    def embedded(self, sampler: ImageSampler, split: Split) -> Tensor:
        rows, key = sampler.tables[split].rows, Key(("features",))
        first = gathered(sampler.pool, rows[:1])[None]
        embed = self.network.embedder(body_for(self.state, 1), first)
        parts = np.array_split(rows, -(-len(rows) // count_at_once(first.device, first.numel())))
        batches = (gathered(sampler.pool, part)[None] for part in parts)
        return torch.cat([attempted(partial(embed, images), key)[0] for images in batches])

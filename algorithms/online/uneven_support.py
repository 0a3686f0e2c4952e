"""The last stage of an exported online model, whose support set may have any shape.

A stream's fine-tune suits the stream's tasks: a few classes, in the proportions of their test
images. In a support set the number of images says nothing of how common a class is.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from metatrail.algorithms.core import Batch, Key, Predictor, Task, Weights
from metatrail.algorithms.cosine import nearest_mean
from metatrail.algorithms.online.setup import SAMPLE_SIZE, Setup
from metatrail.algorithms.weights import per_task

DRAWS_PER_CLASS = 96  # that a fine-tune makes at least, however many classes there are
# A fine-tune learns so few images by heart, and then gives all others to the larger classes.
FEW_IMAGES, MUCH_LARGER = 16, 1.5


@dataclass(frozen=True)
class SupportSetup(Setup):
    def sample(self, task: Task, key: Key, size: int = SAMPLE_SIZE) -> Batch:
        sizes = class_sizes(task)
        if is_lopsided(task):
            return super().sample(task.first(sizes.min() * len(sizes)), key, size)
        if np.ptp(sizes) == 0:
            return super().sample(task, key, size)
        return task.take(task.balanced(key, size)[0], max(self.outputs, task.ways))

    def finetune(self, weights: Weights, task: Task, rate: float, key: Key) -> Weights:
        needed = DRAWS_PER_CLASS * task.ways // self.finetune_batch_size
        steps = max(self.finetune_steps, needed if task.ways > self.outputs else 0)
        return Setup.finetune(replace(self, finetune_steps=steps), weights, task, rate, key)

    def finetuned(self, weights: Weights, task: Task, rate: float, key: Key) -> Predictor:
        """A lopsided task's fine-tune sees few of its images. So class means, which take in all,
        get a say that grows as the smallest class shrinks."""
        tuned = super().finetuned(weights, task, rate, key)
        if not is_lopsided(task):
            return tuned
        images = self.sample(task, key / "statistics").inputs
        embed = self.network.embedder(per_task(weights, 1), images)
        parts = np.array_split(np.arange(len(task)), -(-len(task) // SAMPLE_SIZE))
        features = torch.cat([embed(task.take(part).inputs) for part in parts], 1)
        targets = torch.eye(task.ways)[None, task.labels]
        fits = [nearest_mean(features[:, at], targets[:, at]) for at in task.even_batches()]

        def predict(inputs: Tensor) -> Tensor:
            queries = embed(inputs)
            by_means = torch.stack([fit(queries) for fit in fits]).mean(0)
            return by_means.lerp(tuned(inputs), class_sizes(task).min() / FEW_IMAGES)

        return predict


def class_sizes(task: Task) -> np.ndarray:
    return np.unique(task.labels, return_counts=True)[1]


def is_lopsided(task: Task) -> bool:
    sizes = class_sizes(task)
    return bool(sizes.min() < FEW_IMAGES and sizes.max() > MUCH_LARGER * sizes.min())

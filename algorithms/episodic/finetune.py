"""Fine-tune: ordinary training on all training classes at once, then a new head and SGD.

It sees the same images as the meta-learners, without their grouping into tasks.
"""

from dataclasses import dataclass

import torch

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Rate, State
from metatrail.algorithms.episodic.adaptation import Head, adapted_predictor, with_test_head
from metatrail.algorithms.gradients import descend, trainable
from metatrail.algorithms.networks import Network


@dataclass(frozen=True)
class Finetune:
    network: Network
    outputs: int
    classes: int  # training classes; none in regression
    alpha: Rate  # fine-tune
    beta: Rate  # pre-training
    head: Head = "zero"
    test_steps: int = 1
    test_scale: float = 1.0  # a test step's size, as a multiple of alpha

    def init(self, key: Key) -> State:
        head = self.network.new_head(key, self.classes or self.outputs, "random")
        return trainable(self.network.new_body(key) | head)

    def learn(self, state: State, episodes: Episodes, key: Key) -> tuple[State, Metrics]:
        state, loss, _ = descend(self.network.loss, state, self.beta, self.pooled(episodes))
        return state, {"loss": loss}

    def pooled(self, episodes: Episodes) -> Batch:
        """All examples as one batch, labelled by training class."""
        inputs, targets = (torch.cat(both, 1) for both in zip(*episodes[:2], strict=True))
        if episodes.classes is not None:
            classes = episodes.classes.gather(1, targets.argmax(-1))
            everyone = torch.arange(self.classes, device=classes.device)
            targets = (classes[..., None] == everyone).to(inputs.dtype)
        return Batch(inputs.flatten(0, 1)[None], targets.flatten(0, 1)[None])

    def adapt(self, state: State, support: Batch, key: Key) -> Predictor:
        weights = with_test_head(self.network, state["weights"], support, self.head, key)
        rate = self.alpha * self.test_scale
        return adapted_predictor(self.network, weights, support, rate, self.test_steps)

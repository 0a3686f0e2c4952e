"""Our own learners and plain training, on the engine and on PyTorch's layers.

These take one wide task a step, so their peer is the same learner on another network. Both sides
pay alike for sampling, augmentation and the optimiser.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import plain
from benchmarks.episodic import BETA, KEY, WAYS, episodes
from benchmarks.online import stream
from benchmarks.timing import WARM_UP_CALLS, Contest, Row, Run, compare, interleaved
from metatrail.algorithms.augmentation import Augmentation
from metatrail.algorithms.core import Key, Weights
from metatrail.algorithms.engine.replay.threads import threads
from metatrail.algorithms.episodic.hml_plus import HMLPlus
from metatrail.algorithms.gradients import Objective, Step
from metatrail.algorithms.networks import Network
from metatrail.algorithms.online.osml_plus import OSMLPlus
from metatrail.algorithms.online.setup import Setup
from metatrail.algorithms.optimisers import Rates, Trainable, updated
from metatrail.algorithms.weights import per_task

CLASSES = 64


@dataclass(frozen=True)
class PlainNetwork(Network):
    """Conv blocks for one task, in channels-last memory and with plain autograd."""

    def features(
        self, weights: Weights, inputs: Tensor, statistics: Weights | None = None
    ) -> Tensor:
        assert not statistics
        own = {name: value.squeeze(0) for name, value in weights.items()}
        maps = plain.planes(inputs.squeeze(0), channels_last=True)
        for layer in range(self.depth):
            maps = plain.normalised(own, f"{layer}.", maps)
            pools = layer < self.depth - self.unpooled
            maps = (functional.max_pool2d(maps, 2) if pools else maps).relu()
        return maps.permute(0, 2, 3, 1).flatten(1)[None]

    def descend(self, objective: Objective, state: Trainable, rate: Rates, *inputs: object) -> Step:
        leaves = {name: x.detach().requires_grad_() for name, x in state["weights"].items()}
        loss = objective(per_task(leaves, 1), *inputs)
        assert isinstance(loss, Tensor)
        grads = dict(zip(leaves, torch.autograd.grad(loss, [*leaves.values()]), strict=True))
        return Step(updated(state, grads, rate, self.optimiser), loss.detach().mean(), {})


def modern(side: int, width: int, unpooled: int, device: str) -> Network:
    augment = Augmentation(jitter=0.2, mirror=True)
    network = Network((side, side, 3), width, device=device, unpooled=unpooled, augment=augment)
    return replace(network, optimiser="muon")


def hml_plus_step(device: str) -> list[Row]:
    network = modern(48, 64, 1, device)
    return compare("hml_plus_step", lambda small: hml_plus(network, small), 7)


def osml_plus_task(device: str) -> list[Row]:
    network = modern(32, 32, 1, device)
    return compare("osml_plus_task", lambda small: osml_plus(network, small), 3)


def idle_cores(device: str) -> list[Row]:
    """The step of `hml_plus_step`, once it is recorded, on two cores and on one."""
    step = hml_plus(modern(48, 64, 1, device), small=False).ours
    for _ in range(WARM_UP_CALLS):
        step()

    def on(cores: int) -> None:
        threads.count = cores
        step()
        threads.count = 1

    timings = interleaved({"two": partial(on, 2), "one core": partial(on, 1)}, 21)
    return [Row("idle_cores", timings.pop("two"), timings)]


def on_both(network: Network, run_on: Callable[[Network], Run]) -> Contest:
    settings: dict[str, Any] = {name: getattr(network, name) for name in network.__match_args__}
    return Contest(run_on(network), {"channels-last": run_on(PlainNetwork(**settings))})


def hml_plus(network: Network, small: bool) -> Contest:
    tasks = 2 if small else 4
    classes = torch.arange(tasks * WAYS, device=network.device).view(tasks, WAYS)
    drawn = episodes(network, tasks, 1, 1 if small else 5)._replace(classes=classes)

    def run_on(network: Network) -> Run:
        learner = HMLPlus(
            network=network, classes=CLASSES, beta=BETA, contrast=10.0, against="classes"
        )
        state = learner.init(KEY)

        def step() -> Weights:
            nonlocal state
            state = learner.learn(state, network.augment.episodes(drawn, KEY), KEY)[0]
            return dict(state["weights"])

        return step

    return on_both(network, run_on)


def osml_plus(network: Network, small: bool) -> Contest:
    """Replay and the fine-tune for the third task of a stream, at the quick budget's lengths."""
    tasks = stream(network, 3, 20 if small else 400)

    def run_on(network: Network) -> Run:
        setup = Setup(network, tasks[0].ways, False, 20, 2 if small else 100, 32)
        rates: dict[str, Any] = {"beta3": 0.004, "beta5": 0.0025, "contrast": 10.0}
        learner = OSMLPlus(
            setup=setup,
            meta_steps=2 if small else 125,
            meta_batch=8,
            task_images=8,
            focus=1.0,
            sharing=0.6,
            most_blocks=6,
            separation=0.5,
            buffer=100,
            finetune=True,
            **rates,
        )
        state = learner.init(KEY)
        for count in (1, 2):
            state = replace(learner, meta_steps=0).learn(state, tasks[:count], Key((count,)))[0]

        def learn() -> Weights:
            body = learner.learn(state, tasks, KEY)[0]["bodies"][0]
            return setup.finetune(body, tasks[-1], learner.beta5, KEY)

        return learn

    return on_both(network, run_on)

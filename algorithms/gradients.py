"""The one inner loop, and the one outer step: a task-batched gradient followed by Adam."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from metatrail.algorithms.core import Batch, Weights
from metatrail.algorithms.networks import Network, per_task, select, without

Rates = float | Tensor | Mapping[str, float] | Weights
"""One step size, or one for each weight by name."""


@dataclass
class WorkMeter:
    """Counts gradient evaluations: one for each task in each backward pass."""

    gradients: int = 0


meter = WorkMeter()


class Losses(NamedTuple):
    """What an objective returns when one loss for each task is not enough."""

    main: Tensor  # [tasks]; trains every weight that `own` does not claim
    own: Mapping[str, Tensor] = {}  # by prefix of name: a loss that alone trains those weights
    kept: Mapping[str, Tensor] = {}  # per-task results to hand back, such as adapted heads


Objective = Callable[..., Tensor | Losses]
"""`objective(weights, *per_task)`. Every tensor going in or out has a leading task axis."""


class Trainable(TypedDict):
    """Weights without a task axis, and Adam's memory of them."""

    weights: Weights
    mean: Weights
    square: Weights
    steps: Tensor


class Step(NamedTuple):
    trainable: Trainable
    loss: Tensor
    kept: Weights


def differentiate(losses: Tensor, weights: Weights, **options: bool) -> Weights:
    """Gradients of the summed per-task losses."""
    meter.gradients += len(losses)
    found = torch.autograd.grad(losses.sum(), list(weights.values()), **options)  # type: ignore[arg-type]
    return dict(zip(weights, found, strict=True))


@torch.enable_grad()
def inner_loop(
    network: Network,
    weights: Weights,
    support: Batch,
    rate: Rates,
    steps: int,
    *,
    second_order: bool = False,
    fixed: Weights | None = None,
) -> Weights:
    """SGD on each task's support loss. `fixed` weights take part but are not adapted.

    The result is differentiable in `weights`, `rate` and `fixed`; at first order the inner
    gradients count as constants.
    """
    fixed = fixed or {}
    for _ in range(steps):
        at = {
            name: value if second_order and value.requires_grad else value.detach().requires_grad_()
            for name, value in weights.items()
        }
        slopes = differentiate(network.loss(at | fixed, support), at, create_graph=second_order)
        weights = {name: weights[name] - _rate_of(rate, name) * slopes[name] for name in weights}
    return weights | fixed


@torch.enable_grad()
def gradient(
    objective: Objective, weights: Weights, *inputs: Any
) -> tuple[Tensor, Weights, Weights]:
    """The objective's mean over tasks, its gradient, and the per-task results that it kept."""
    tasks = len(next(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)))
    leaves = {name: value.detach().requires_grad_() for name, value in weights.items()}
    losses = objective(per_task(leaves, tasks), *inputs)
    main, own, kept = losses if isinstance(losses, Losses) else Losses(losses)
    slopes: Weights = {}
    for prefix, loss in own.items():
        slopes |= differentiate(loss / tasks, select(leaves, prefix), retain_graph=True)
    slopes |= differentiate(main / tasks, without(leaves, *own))
    return main.detach().mean(), slopes, {name: value.detach() for name, value in kept.items()}


def trainable(weights: Weights) -> Trainable:
    zeros = {name: torch.zeros_like(value) for name, value in weights.items()}
    steps = next(iter(weights.values())).new_zeros(())
    return Trainable(weights=weights, mean=zeros, square=zeros, steps=steps)


def adam(state: Trainable, slopes: Weights, rate: Rates) -> Trainable:
    """One step of Adam with PyTorch's defaults."""
    steps = state["steps"] + 1
    mean_bias, square_bias = 1 - 0.9**steps, 1 - 0.999**steps
    weights, mean, square = {}, {}, {}
    for name, value in state["weights"].items():
        mean[name] = state["mean"][name].lerp(slopes[name], 0.1)
        square[name] = state["square"][name].lerp(slopes[name].square(), 0.001)
        spread = (square[name] / square_bias).sqrt() + 1e-8
        weights[name] = value - _rate_of(rate, name) / mean_bias * mean[name] / spread
    return Trainable(weights=weights, mean=mean, square=square, steps=steps)


def descend(objective: Objective, state: Trainable, rate: Rates, *inputs: Any) -> Step:
    """One Adam step on the objective's mean over tasks."""
    loss, slopes, kept = gradient(objective, state["weights"], *inputs)
    return Step(adam(state, slopes, rate), loss, kept)


def _rate_of(rate: Rates, name: str) -> float | Tensor:
    return rate[name] if isinstance(rate, Mapping) else rate

"""How a gradient moves the weights: plain steps, Adam, and Muon for convolution kernels."""

from collections.abc import Mapping
from typing import Literal, TypedDict

import torch
from torch import Tensor

from metatrail.algorithms.core import Weights
from metatrail.algorithms.weights import is_matrix, is_of_body

Optimiser = Literal["adam", "muon"]

Rates = float | Tensor | Mapping[str, float | Tensor]
"""One step size, or one for each weight by name."""

TURN = 10  # Muon's angle for a rate of 1. With it, the rates that suit Adam suit Muon too
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Trainable(TypedDict):
    """Weights without a task axis, and the optimiser's memory of them."""

    weights: Weights
    mean: Weights
    square: Weights
    steps: Tensor


def updated(state: Trainable, grads: Weights, rate: Rates, optimiser: Optimiser) -> Trainable:
    """One step of Adam with PyTorch's defaults. Under `muon`, the blocks' kernels turn instead."""
    names, steps = list(state["weights"]), state["steps"] + 1
    new = [grads[name] for name in names]
    mean = torch._foreach_lerp([state["mean"][name] for name in names], new, 0.1)
    square = torch._foreach_mul([state["square"][name] for name in names], 0.999)
    torch._foreach_addcmul_(square, new, new, 0.001)
    spread = torch._foreach_div(square, 1 - 0.999**steps)
    torch._foreach_sqrt_(spread)
    torch._foreach_add_(spread, 1e-8)
    torch._foreach_mul_(spread, 1 - 0.9**steps)
    direction = dict(zip(names, torch._foreach_div(mean, spread), strict=True))
    means = dict(zip(names, mean, strict=True))
    kernels = [  # not, say, Meta-SGD's steps for them, whose size counts
        name
        for name in names
        if optimiser == "muon" and is_of_body(name) and is_matrix(name) and grads[name].dim() == 4
    ]
    sizes = {name: state["weights"][name].norm() for name in kernels}
    for name, size in sizes.items():
        direction[name] = orthogonal(means[name].lerp(grads[name], 0.1)) * (TURN * size)
    weights = stepped(state["weights"], direction, rate)
    # Batch norm hides a kernel's size, so one that grew would only learn more slowly.
    weights |= {name: weights[name] * (size / weights[name].norm()) for name, size in sizes.items()}
    return Trainable(
        weights=weights, mean=means, square=dict(zip(names, square, strict=True)), steps=steps
    )


def orthogonal(kernel: Tensor) -> Tensor:
    """Muon (Jordan et al., 2024): the kernel with about equal singular values, and a norm of 1."""
    rows = kernel.flatten(1)
    is_tall = len(rows) > rows.shape[1]
    wide = (rows.T if is_tall else rows) / (rows.norm() + 1e-12)
    # Each iteration multiplies by a polynomial of the Gram matrix, which is far smaller. So the
    # factors are gathered, and applied once.
    first, third, fifth = NEWTON_SCHULZ
    gram, gathered = wide @ wide.T, None
    for left in reversed(range(5)):
        factor = gram.addmm(gram, gram, beta=third, alpha=fifth)
        factor.diagonal().add_(first)
        gathered = factor if gathered is None else factor @ gathered
        gram = factor @ gram @ factor if left else gram
    assert gathered is not None
    even = rows @ gathered.T if is_tall else gathered @ rows
    unit: Tensor = even / (even.norm() + 1e-30)
    return unit.view_as(kernel)


def stepped(weights: Weights, grads: Weights, rate: Rates) -> Weights:
    moved = {}
    for name, value in weights.items():
        size = rate[name] if isinstance(rate, Mapping) else rate
        if isinstance(size, Tensor):
            moved[name] = value.addcmul(grads[name], size, value=-1)
        else:
            moved[name] = value.add(grads[name], alpha=-size)
    return moved

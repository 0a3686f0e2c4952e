"""The one inner loop, and the one outer step: a task-batched gradient followed by an update."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from metatrail.algorithms.core import Batch, Weights
from metatrail.algorithms.engine.chunks import joined, piece_size, pieces
from metatrail.algorithms.engine.convolution import laid_out
from metatrail.algorithms.engine.metering import meter
from metatrail.algorithms.engine.replay.recorded_steps import Replayer
from metatrail.algorithms.engine.replay.recorders import CudaRecorder, record_on_cpu
from metatrail.algorithms.optimisers import Optimiser, Rates, Trainable, stepped, updated
from metatrail.algorithms.weights import per_task, select, without

if TYPE_CHECKING:
    from metatrail.algorithms.networks import Network


class Losses(NamedTuple):
    """What an objective returns when one loss for each task is not enough."""

    main: Tensor  # [tasks]; trains every weight that `own` does not claim
    own: Mapping[str, Tensor] = {}  # by prefix of name: a loss that alone trains those weights
    kept: Mapping[str, Tensor] = {}  # per-task results to hand back, such as adapted heads


Objective = Callable[..., Tensor | Losses]
"""`objective(weights, *per_task)`. Every tensor going in or out has a leading task axis."""


class Step(NamedTuple):
    trainable: Trainable
    loss: Tensor
    kept: Weights


def differentiate(losses: Tensor, weights: Weights, **options: Any) -> Weights:
    """Gradients of the summed per-task losses; zero for a weight that they do not use."""
    with meter.engine_pass(len(losses)):
        found = torch.autograd.grad(
            losses.sum(), [*weights.values()], materialize_grads=True, **options
        )
    return dict(zip(weights, found, strict=True))


@torch.enable_grad()
def inner_loop(
    network: "Network",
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
    gradients count as constants. A rate that is a tensor has a task axis, or no axes.
    """
    fixed, tasks = fixed or {}, len(support.inputs)
    if not steps:
        return weights | fixed
    size = tasks if second_order else piece_size(tasks, support.inputs, weights=weights)
    adapted = []
    for own, batch, rates, held in pieces((weights, support, rate, fixed), tasks, size):
        grads_at = _grads_on(network, batch, second_order)
        own = {name: laid_out(value) for name, value in own.items()}
        if second_order:  # as views, weights computed from one another get partial derivatives
            own = {name: value.view_as(value) for name, value in own.items()}
        else:
            held = _detached(held)
        for _ in range(steps):
            at = {
                name: x if second_order and x.requires_grad else x.detach().requires_grad_()
                for name, x in own.items()
            }
            own = stepped(own, grads_at(at, held), rates)
        adapted.append(own)
    return joined(adapted) | fixed


def _grads_on(
    network: "Network", batch: Batch, second_order: bool
) -> Callable[[Weights, Weights], Weights]:
    """The gradient in some weights, beside others that are held. A huge batch goes in parts."""
    count = network.parts(batch.inputs)
    if count == 1:
        loss = network.loss_on(batch)
        return lambda at, held: differentiate(loss(at | held), at, create_graph=second_order)

    def in_parts(at: Weights, held: Weights) -> Weights:
        total = {name: torch.zeros_like(value) for name, value in at.items()}
        for n in range(count):  # with a stride, so that each part has the same mix of classes
            part = Batch(batch.inputs[:, n::count], batch.targets[:, n::count])
            grads = differentiate(network.loss_on(part)(at | held), at, create_graph=second_order)
            total = stepped(total, grads, -part.inputs.shape[1] / batch.inputs.shape[1])
        return total

    return in_parts


@torch.enable_grad()
def gradient(
    objective: Objective, weights: Weights, *inputs: Any
) -> tuple[Tensor, Weights, Weights]:
    """The objective's mean over tasks, its gradient, and the per-task results that it kept.

    Tasks are taken a few at a time.
    """
    leaves = tree_leaves(inputs, is_leaf=lambda node: isinstance(node, Batch))
    batches = [leaf.inputs for leaf in leaves if isinstance(leaf, Batch)]
    tasks = len((batches or [leaf for leaf in leaves if isinstance(leaf, Tensor)])[0])
    size = piece_size(tasks, *batches, weights=per_task(weights, 2))
    shared = {name: laid_out(value.detach()) for name, value in weights.items()}

    def of_piece(inputs: tuple[Any, ...], count: int) -> tuple[Weights, tuple[Tensor, Weights]]:
        leaves = {name: x.expand(count, *x.shape).requires_grad_() for name, x in shared.items()}
        losses = objective(leaves, *inputs)
        main, own, kept = losses if isinstance(losses, Losses) else Losses(losses)
        grads: Weights = {}
        for prefix, loss in own.items():
            grads |= differentiate(loss / tasks, select(leaves, prefix), retain_graph=True)
        grads |= differentiate(main / tasks, without(leaves, *own))
        return grads, (main.detach(), _detached(kept))

    total: Weights = {}
    results = []
    for place, piece in enumerate(pieces(inputs, tasks, size)):
        grads, result = of_piece(piece, min(size, tasks - place * size))
        for name, grad in grads.items():
            total[name] = total[name] + _over_tasks(grad) if place else _over_tasks(grad)
        results.append(result)
    main, kept = joined(results)
    return main.mean(), {name: total[name].contiguous() for name in weights}, kept


def shared(weights: Weights) -> Weights:
    """An objective's weights without their task axis, for a part that all its tasks use as one."""
    return {name: _Shared.apply(value) for name, value in weights.items()}


class _Shared(torch.autograd.Function):
    """`value[0]`, whose gradient would otherwise be padded with zeros for all other tasks."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        ctx.shape = value.shape
        return value[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        shape: torch.Size = ctx.shape
        return (grad / shape[0]).expand(shape)


def trainable(weights: Weights) -> Trainable:
    zeros = {name: torch.zeros_like(value) for name, value in weights.items()}
    steps = next(iter(weights.values())).new_zeros(())
    return Trainable(weights=weights, mean=zeros, square=zeros, steps=steps)


def descend(
    objective: Objective, state: Trainable, rate: Rates, *inputs: Any, by: Optimiser = "adam"
) -> Step:
    """One step on the objective's mean over tasks; a frequent one is recorded and replayed."""
    run: Callable[..., tuple[Step, int]] = REPLAYERS.get(state["steps"].device.type, counted_step)
    step, gradients = run(objective, rate, by, state, *inputs)
    meter.gradients += gradients
    return step


def counted_step(
    objective: Objective, rate: Rates, by: Optimiser, state: Trainable, *inputs: Any
) -> tuple[Step, int]:
    """`descend` as a pure function, which returns its work, since a replay runs no Python."""
    before = meter.gradients
    try:
        loss, grads, kept = gradient(objective, state["weights"], *inputs)
        return Step(updated(state, grads, rate, by), loss, kept), meter.gradients - before
    finally:
        meter.gradients = before


REPLAYERS = {
    "cuda": Replayer(counted_step, CudaRecorder(), patience=1),
    "cpu": Replayer(counted_step, record_on_cpu, patience=100),  # recording takes seconds
}


def _over_tasks(grad: Tensor) -> Tensor:
    """The sum, in the grad's own layout; a sum that transposes is several times slower."""
    if len(grad) == 1:
        return grad[0]
    if grad.stride(0) == 0:
        return grad[0] * len(grad)
    return torch.sum(grad, 0, out=torch.empty_like(grad[0]))


def _detached(weights: Mapping[str, Tensor]) -> Weights:
    return {name: value.detach() for name, value in weights.items()}

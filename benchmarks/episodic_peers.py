"""MAML and HML as users write them with `higher`, a loop over tasks, or `torch.func.vmap`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from benchmarks import plain
from benchmarks.plain import Parameters
from benchmarks.timing import Run

Loss = Callable[[Parameters], Tensor]
Data = tuple[Tensor, Tensor, Tensor, Tensor]  # support images and labels, then the query's


class Adapt(Protocol):
    def __call__(
        self, loss: Loss, weights: Parameters, names: list[str], rate: float
    ) -> Parameters:
        """One step of SGD on the named weights."""


@dataclass(frozen=True)
class Method:
    """`losses(adapt, weights, *one_task)` gives losses by the prefix of the weights they train."""

    losses: Callable[..., dict[str, Tensor]]
    second_order: bool = True


def maml(rate: float, steps: int, second_order: bool, body: plain.Body) -> Method:
    def losses(adapt: Adapt, weights: Parameters, *task: Tensor) -> dict[str, Tensor]:
        support = partial(plain.loss, images=task[0], labels=task[1], body=body)
        for _ in range(steps):
            weights = adapt(support, weights, list(weights), rate)
        return {"": plain.loss(weights, task[2], task[3], body=body)}

    return Method(losses, second_order)


def hml(alpha: float, ways: int) -> Method:
    def losses(adapt: Adapt, weights: Parameters, *task: Tensor) -> dict[str, Tensor]:
        def loss(at: Parameters, size: int, omega: bool, part: int) -> Tensor:
            images, labels = (x[: len(x) // ways * size] for x in task[part : part + 2])
            return plain.loss(at, images, labels, f"phi{size}.", omega)

        def adapted(at: Parameters, size: int, omega: bool = False) -> Parameters:
            names = [name for name in at if name[0].isdigit() or name.startswith(f"phi{size}.")]
            return adapt(partial(loss, size=size, omega=omega, part=0), at, names, alpha * size)

        found, main = {}, loss(adapted(weights, ways), ways, False, 2)
        for size in range(2, ways):
            fitted = adapted(weights, size)
            found[f"phi{size}."] = loss(fitted, size, False, 2)
            fitted |= {n: x.detach() for n, x in fitted.items() if n.startswith(f"phi{size + 1}.")}
            main = main + loss(adapted(fitted, size + 1, True), size + 1, True, 2)
        return found | {"": main}

    return Method(losses)


def accumulate(losses: dict[str, Tensor], weights: Parameters, tasks: int) -> None:
    """Add each loss's gradient to the weights that it trains; the last one takes the rest."""
    left = dict(weights)
    for prefix, loss in losses.items():
        own = [left.pop(name) for name in list(left) if name.startswith(prefix)]
        (loss.sum() / tasks).backward(inputs=own, retain_graph=bool(left))


def by_loop(method: Method, weights: Parameters, data: Data) -> None:
    """This is also learn2learn's method."""

    def adapt(loss: Loss, weights: Parameters, names: list[str], rate: float) -> Parameters:
        weights = weights | {name: weights[name].requires_grad_() for name in names}
        own = [weights[name] for name in names]
        slopes = torch.autograd.grad(loss(weights), own, create_graph=method.second_order)
        return weights | {n: weights[n] - rate * g for n, g in zip(names, slopes, strict=True)}

    for task in zip(*data, strict=True):
        accumulate(method.losses(adapt, weights, *task), weights, len(data[0]))


def by_vmap(method: Method, weights: Parameters, data: Data) -> None:
    def adapt(loss: Loss, weights: Parameters, names: list[str], rate: float) -> Parameters:
        own = {n: weights[n] if method.second_order else weights[n].detach() for n in names}
        slopes = torch.func.grad(lambda at: loss(weights | at))(own)
        return weights | {name: weights[name] - rate * slopes[name] for name in names}

    losses = torch.func.vmap(partial(method.losses, adapt, weights))(*data)
    accumulate(losses, weights, len(data[0]))


class Model(torch.nn.Module):
    """The plain network as a module, which is what `higher` patches."""

    def __init__(self, weights: Parameters) -> None:
        super().__init__()
        self.names = list(weights)
        for place, value in enumerate(weights.values()):
            self.register_parameter(f"p{place}", cast(torch.nn.Parameter, value))

    def forward(self, loss: Loss) -> Tensor:
        return loss({name: getattr(self, f"p{place}") for place, name in enumerate(self.names)})


def by_higher(method: Method, weights: Parameters, data: Data) -> None:
    import higher

    model, latest = Model(weights), {}

    def adapt(
        patched: Any, loss: Loss, at: Parameters, names: list[str], rate: float
    ) -> Parameters:
        values = [x.requires_grad_() for x in at.values()]
        sgd = torch.optim.SGD([weights[name] for name in names], rate)
        differentiable = higher.get_diff_optim(
            sgd, model.parameters(), patched, track_higher_grads=method.second_order
        )
        stepped = differentiable.step(patched(loss, params=values), params=values)
        latest.update(zip(at, stepped, strict=True))
        return dict(latest)

    for task in zip(*data, strict=True):
        patched = higher.monkeypatch(model, copy_initial_weights=False)
        losses = method.losses(partial(adapt, patched), weights, *task)
        if method.second_order:
            accumulate(losses, weights, len(data[0]))
        else:  # untracked steps cut the graph, so the adapted weights' gradient is handed over
            slopes = torch.autograd.grad(losses[""] / len(data[0]), list(latest.values()))
            torch.autograd.backward(list(weights.values()), slopes)


def stepper(
    by: Callable[[Method, Parameters, Data], None],
    method: Method,
    start: Parameters,
    data: Data,
    rate: float,
    capturable: bool = False,
) -> Run:
    """A meta-gradient and a step of Adam. Returns Adam's running mean of the gradient."""
    weights = plain.parameters(start)
    adam = torch.optim.Adam(weights.values(), rate, capturable=capturable, fused=True)

    def step() -> Parameters:
        adam.zero_grad()
        by(method, weights, data)
        adam.step()
        return {name: adam.state[value]["exp_avg"] for name, value in weights.items()}

    return step

"""Linear and bilinear maps that are closed under differentiation.

Their derivatives of every order are the same few kernels, on tensors in the same memory layout.
PyTorch's generic double backward would fall back on slower kernels and transposed copies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    """A linear map, whose gradient is its transpose."""

    forward: Callable[[Tensor], Tensor]
    transpose: Callable[[Tensor], Tensor]

    def __call__(self, inputs: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and inputs.requires_grad):
            return self.forward(inputs)
        outputs: Tensor = _Linear.apply(inputs, self)
        return outputs

    def transposed(self, grad: Tensor) -> Tensor:
        return Linear(self.transpose, self.forward)(grad)


class Bilinear(NamedTuple):
    """`c = f(a, b)`, as the gradients of `<c, f(a, b)>`. Each takes the other two in order."""

    in_a: Callable[[Tensor, Tensor], Tensor]
    in_b: Callable[[Tensor, Tensor], Tensor]
    in_c: Callable[[Tensor, Tensor], Tensor]  # f itself

    def __call__(self, first: Tensor, second: Tensor, wanted: int = 2) -> Tensor:
        if not (torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)):
            return self[wanted](first, second)
        outputs: Tensor = _Bilinear.apply(first, second, self, wanted)
        return outputs


product = Bilinear(lambda b, c: c.bmm(b), lambda a, c: c.mT.bmm(a), lambda a, b: a.bmm(b.mT))
"""`[batch, n, in]` through `[batch, out, in]`, with row-major gradients at second order too."""


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, linear: Linear) -> Tensor:
        ctx.linear = linear
        return linear.forward(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.linear.transposed(grad), None


class _Bilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, form: Bilinear, wanted: int) -> Tensor:
        ctx.form, ctx.wanted = form, wanted
        needs_first, needs_second, *_ = ctx.needs_input_grad
        ctx.save_for_backward(first if needs_second else None, second if needs_first else None)
        return form[wanted](first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        known = list(ctx.saved_tensors)
        known.insert(ctx.wanted, grad)
        grads = []
        for slot, needed in zip(_others(ctx.wanted), ctx.needs_input_grad, strict=False):
            first, second = (known[other] for other in _others(slot))
            grads.append(ctx.form(first, second, slot) if needed else None)
        return *grads, None, None


def _others(slot: int) -> tuple[int, int]:
    return ((1, 2), (0, 2), (0, 1))[slot]

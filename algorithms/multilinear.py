"""Linear and bilinear maps that are closed under differentiation.

Their derivatives of every order are the same few kernels, on tensors in the same memory layout.
PyTorch's generic double backward would fall back on slower kernels and transposed copies.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]

Form = tuple[Callable[[Tensor, Tensor], Tensor], ...]
"""The gradient of `<c, f(a, b)>` in a, in b and in c, each as a function of the other two."""


def linear_map(inputs: Tensor, forward: Map, transpose: Map) -> Tensor:
    if not (inputs.requires_grad and torch.is_grad_enabled()):
        return forward(inputs)
    outputs: Tensor = _Linear.apply(inputs, forward, transpose)
    return outputs


def bilinear_map(first: Tensor, second: Tensor, form: Form, wanted: int = 2) -> Tensor:
    """The form's `wanted` tensor from the other two: by default `f(first, second)`."""
    if not (torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)):
        return form[wanted](first, second)
    outputs: Tensor = _Bilinear.apply(first, second, form, wanted)
    return outputs


def product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`, with row-major gradients at second order too."""
    return bilinear_map(left, right, _PRODUCT)


_PRODUCT: Form = (lambda b, c: c.bmm(b.mT), lambda a, c: a.mT.bmm(c), torch.bmm)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, forward: Map, transpose: Map) -> Tensor:
        ctx.reverse = transpose, forward
        return forward(inputs)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return linear_map(slope, *ctx.reverse), None, None


class _Bilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, form: Form, wanted: int) -> Tensor:
        ctx.form, ctx.wanted = form, wanted
        needs_first, needs_second, *_ = ctx.needs_input_grad
        ctx.save_for_backward(first if needs_second else None, second if needs_first else None)
        return form[wanted](first, second)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        known = list(ctx.saved_tensors)
        known.insert(ctx.wanted, slope)
        slopes = []
        for slot, needed in zip(_others(ctx.wanted), ctx.needs_input_grad, strict=False):
            first, second = (known[other] for other in _others(slot))
            slopes.append(bilinear_map(first, second, ctx.form, slot) if needed else None)
        return *slopes, None, None


def _others(slot: int) -> tuple[int, int]:
    return ((1, 2), (0, 2), (0, 1))[slot]

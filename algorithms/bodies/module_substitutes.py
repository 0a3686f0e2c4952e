"""What a user's module runs in place of some of PyTorch's functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight
from torch.overrides import TorchFunctionMode

from metatrail.algorithms.core import Weights
from metatrail.algorithms.engine.blocks import FEW_CHANNELS
from metatrail.algorithms.engine.convolution import convolution_for
from metatrail.algorithms.engine.multilinear import Bilinear
from metatrail.algorithms.engine.normalisation import EPSILON, normalised
from metatrail.algorithms.engine.pooling import max_pool


class Substitutes(TorchFunctionMode):
    """For one task. Batch norm takes any `given` statistics, and the rest is only faster.

    Statistics are named by the order of the calls. When gradients are off, `used` collects them.
    """

    def __init__(self, given: Weights) -> None:
        super().__init__()
        self.given, self.norms = given, 0
        self.used: Weights = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        substitute = self.batch_norm if func is functional.batch_norm else FASTER.get(func)
        found = substitute(*args, **kwargs or {}) if substitute else None
        return func(*args, **kwargs or {}) if found is None else found

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if not training:  # a pretrained layer's own statistics
            return None
        self.norms += 1
        mean, variance = f"norm{self.norms}.mean", f"norm{self.norms}.variance"
        if not torch.is_grad_enabled():
            axes = [0, *range(2, input.dim())]
            if self.given:
                found = self.given[variance], self.given[mean]
            else:
                found = torch.var_mean(input, axes, correction=0)
            self.used[variance], self.used[mean] = found
        if known := self.given or self.used:
            return functional.batch_norm(input, known[mean], known[variance], weight, bias, eps=eps)
        if weight is None or bias is None or eps != EPSILON or not _suits_engine(input):
            return functional.batch_norm(input, None, None, weight, bias, True, eps=eps)
        return _planes(normalised(_maps(input), weight[None], bias[None]))


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if input.dim() != 4 or isinstance(padding, str):
        return None
    options = stride, padding, dilation, groups
    is_plain = weight.shape[2:] == (3, 3) and all(_is(x, 1) for x in options)
    if is_plain and _suits_engine(input) and input.shape[1] > FEW_CHANNELS:
        maps, kernels = _maps(input), weight[None]
        outputs = _planes(convolution_for(maps, kernels)(maps, kernels))
    else:
        images, filters = input.shape, weight.shape
        convolve = Bilinear(
            lambda w, y: conv2d_input(images, w, _packed(y), *options),
            lambda x, y: conv2d_weight(_packed(x), filters, _packed(y), *options),
            lambda x, w: functional.conv2d(_packed(x), w, None, *options),
        )
        outputs = convolve(_packed(input), weight)
    return outputs if bias is None else outputs + bias[:, None, None]


def _max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    halves = _is(kernel_size, 2) and _is(stride or 2, 2) and _is(padding, 0) and _is(dilation, 1)
    if not (halves and _suits_engine(input)) or ceil_mode or return_indices:
        return None
    return _planes(max_pool(_maps(input), 2)).clone()  # so that a ReLU may change it in place


def _view(tensor: Tensor, *shape: Any, **options: Any) -> Tensor | None:
    """The module's author counted on PyTorch's default layout."""
    if tensor.is_contiguous() or not shape or isinstance(shape[0], torch.dtype):
        return None
    return tensor.reshape(*shape)


def _is(option: Any, value: int) -> bool:
    return all(x == value for x in option) if isinstance(option, tuple | list) else option == value


def _suits_engine(planes: Tensor) -> bool:
    return planes.is_cpu and planes.dim() == 4


def _maps(planes: Tensor) -> Tensor:
    """No copy, unless a function that has no substitute came before."""
    return planes.permute(2, 3, 0, 1).contiguous()[None]


def _planes(maps: Tensor) -> Tensor:
    return maps.squeeze(0).permute(2, 3, 0, 1)


def _packed(planes: Tensor) -> Tensor:
    return planes.contiguous(memory_format=torch.channels_last)


FASTER: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv2d: _conv2d,
    functional.max_pool2d: _max_pool2d,
    Tensor.view: _view,
}

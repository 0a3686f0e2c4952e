"""Calling a compiled kernel on tensors, as an operator of PyTorch's that recordings can hold."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
HAS_COMPILER = find_spec("llvmlite") is not None  # `make test-gpu` runs on PyTorch alone


def can_compile(tensor: Tensor) -> bool:
    """If not, the engine takes PyTorch's own kernels, as on a GPU."""
    is_plain = tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)
    return HAS_COMPILER and is_plain and not torch.compiler.is_exporting()


def lanes_for(length: int, registers: int = 1) -> int:
    """The widest vectors that fill a row of this length."""
    return math.gcd(length, LANES * registers)


class Call(NamedTuple):
    """A kernel's work for some shapes of its inputs."""

    kernel: Callable[..., None]  # see code.py; its arrays are the inputs and then the outputs
    outputs: tuple[Shape, ...]
    pieces: int  # which share no output, so threads change no result
    lanes: int
    constants: tuple[Any, ...] = ()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        dtype = inputs[0].dtype
        if not all(tensor.is_cpu and tensor.dtype == dtype for tensor in inputs):
            kinds = " and ".join(f"{tensor.dtype} on {tensor.device}" for tensor in inputs)
            raise TypeError(f"a layer's weights and inputs must be alike, but are {kinds}")
        number = _prepared(self, dtype, *(tensor.shape for tensor in inputs))
        outputs: list[Tensor] = _OPERATOR(number, inputs)
        return outputs


class _Prepared(NamedTuple):
    call: Call
    engine: object  # owns the machine code
    address: int
    sizes: tuple[int, ...]


_PREPARED: list[_Prepared] = []


@cache
def _prepared(call: Call, dtype: torch.dtype, *inputs: Shape) -> int:
    """Its place in `_PREPARED`, since an operator takes only numbers and tensors."""
    from metatrail.algorithms.engine.compiled.code import compiled

    shapes = *inputs, *call.outputs
    axes = tuple(map(len, shapes))
    engine = compiled(call.kernel, call.constants, axes, dtype.itemsize, call.lanes)
    sizes = tuple(size for shape in shapes for size in shape)
    prepared = _Prepared(call, engine, engine.get_function_address("run"), sizes)
    _PREPARED.append(prepared)
    return _PREPARED.index(prepared)


@cache
def _parallel_for() -> Callable[..., int]:
    """From PyTorch's stable C interface, so that kernels run on the threads that it has."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


def _run(number: int, inputs: list[Tensor]) -> list[Tensor]:
    call, _, address, sizes = _PREPARED[number]
    inputs = [tensor.contiguous() for tensor in inputs]
    outputs = [inputs[0].new_empty(shape) for shape in call.outputs]
    arguments = (*[tensor.data_ptr() for tensor in inputs + outputs], *sizes)
    _parallel_for()(0, call.pieces, 1, address, (ctypes.c_int64 * len(arguments))(*arguments))
    return outputs


_LIBRARY = torch.library.Library("metatrail", "DEF")
_LIBRARY.define("compiled(int number, Tensor[] inputs) -> Tensor[]")
_LIBRARY.impl("compiled", _run, "CPU")
_OPERATOR = torch.ops.metatrail.compiled.default

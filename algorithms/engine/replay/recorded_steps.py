"""Steps that are recorded once and then replayed, without Python or autograd.

A recording is keyed on the objective and on shapes. Tensors and rates are its inputs, so it
serves every step of a schedule, every pathway, and every trial that the process runs.
"""

import dataclasses
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from metatrail.algorithms.core import generators_restored
from metatrail.algorithms.engine.replay.recorders import CudaRecorder, Flat, Recorder
from metatrail.algorithms.options import marked

KEPT = 24  # an OSML task cycles through about 8 steps; each growth of its graph retires one
BRANCH_AFTER = 300  # calls, which on a GPU take about as long as the search for branches does

Outline = tuple[Any, ...]
"""A value without its tensors and rates: hashable, and enough to put it together again."""


class Replayer:
    """Calls `step(objective, rate, *arguments)`, by replay once `patience` calls were alike.

    The step must be pure and must not read tensors back. One that cannot be recorded, or whose
    objective is not a method of a frozen dataclass, is simply called.
    """

    def __init__(self, step: Callable[..., Any], record: Recorder, patience: int) -> None:
        self.step, self.record, self.patience = step, record, patience
        self.kinds: OrderedDict[Hashable, _Kind] = OrderedDict()

    def __call__(self, objective: Callable[..., Any], rate: Any, *arguments: Any) -> Any:
        if not (isinstance(objective, MethodType) and _is_frozen(objective.__self__)):
            return self.step(objective, rate, *arguments)
        tensors: list[Tensor] = []
        rates: list[float] = []
        parts = (objective.__self__, False), (rate, True), (arguments, False)
        outlines = tuple(_outline(part, tensors, rates, is_rate) for part, is_rate in parts)
        key = objective.__func__, outlines
        try:
            kind = self.kinds.pop(key, None) or _Kind(self.step, *key)
        except TypeError:  # a setting that cannot be hashed, such as an array
            return self.step(objective, rate, *arguments)
        self.kinds[key] = kind
        if len(self.kinds) > KEPT:
            self.kinds.popitem(last=False)

        # Plain calls take their rates as a tensor too, so that they round as replays do.
        numbers = torch.tensor(rates, dtype=torch.get_default_dtype())
        inputs = [numbers.to(tensors[0].device, non_blocking=True), *tensors]
        if kind.calls == self.patience:
            try:
                with generators_restored():  # or a rehearsal would change this step's dropout
                    kind.replay = self.record(kind.flat, [x.detach().clone() for x in inputs])
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, AttributeError) as error:
                warnings.warn(f"A step runs slowly, without a recording: {error}", stacklevel=2)
        if kind.calls == BRANCH_AFTER and kind.replay and isinstance(self.record, CudaRecorder):
            examples = [x.detach().clone() for x in inputs]
            kind.replay = self.record.branched(kind.flat, kind.replay, examples)
        kind.calls += 1
        if not (kind.replay or inputs[0].is_cpu):  # a GPU sums an unaligned view in another order
            inputs = [x.clone() if x.storage_offset() else x for x in inputs]
        results = (kind.replay or kind.flat)(*inputs)
        return _filled(kind.results, iter(results), iter(()))


class _Kind:
    """Calls that differ in tensors and rates alone."""

    def __init__(
        self, step: Callable[..., Any], method: Callable[..., Any], outlines: Sequence[Outline]
    ) -> None:
        self.step, self.method, self.outlines = step, method, outlines
        self.calls = 0
        self.replay: Flat | None = None  # must not refer back, or an evicted one would linger
        self.results: Outline = ()

    def flat(self, rates: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors, numbers = iter(inputs), iter(rates.unbind())
        owner, rate, arguments = (_filled(each, tensors, numbers) for each in self.outlines)
        results: list[Tensor] = []
        found = self.step(MethodType(self.method, owner), rate, *arguments)
        self.results = _outline(found, results, [])
        return tuple(results)


def _outline(
    value: Any, tensors: list[Tensor], rates: list[float], is_rate: bool = False
) -> Outline:
    """Moves a value's tensors and rates to the lists. PyTorch's pytrees cost several times more."""
    if isinstance(value, Tensor):
        tensors.append(value.contiguous())
        return "tensor", value.shape, value.dtype, value.device
    if is_rate and isinstance(value, int | float):
        rates.append(value)
        return ("rate",)
    if isinstance(value, dict):
        return "dict", tuple(value), *[_outline(x, tensors, rates, is_rate) for x in value.values()]
    if isinstance(value, tuple | list):
        return "sequence", type(value), *[_outline(x, tensors, rates, is_rate) for x in value]
    if _is_frozen(value):
        fields = _fields(value.__class__)
        parts = [_outline(getattr(value, name), tensors, rates, fields[name]) for name in fields]
        return "settings", type(value), *parts
    return "constant", value, type(value)


def _filled(outline: Outline, tensors: Iterator[Tensor], rates: Iterator[Tensor]) -> Any:
    """The inverse of `_outline`."""
    form = outline[0]
    if form in ("tensor", "rate", "constant"):
        return next(tensors) if form == "tensor" else next(rates) if form == "rate" else outline[1]
    kind, parts = outline[1], [_filled(part, tensors, rates) for part in outline[2:]]
    if form == "dict":
        return dict(zip(kind, parts, strict=True))
    if form == "sequence":
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    settings = object.__new__(kind)
    for name, part in zip(_fields(kind), parts, strict=True):
        object.__setattr__(settings, name, part)
    return settings


@cache
def _fields(kind: Any) -> dict[str, bool]:
    """A dataclass's fields, and whether each is a rate."""
    return {field.name: field.name in marked(kind, "rate") for field in dataclasses.fields(kind)}


def _is_frozen(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_params__") and value.__dataclass_params__.frozen

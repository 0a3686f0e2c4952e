"""Steps recorded once as CUDA graphs and then replayed, without Python or launch overhead.

A recording is keyed on the objective and on shapes. Tensors and rates are its inputs, so it
serves every step of a schedule, every pathway, and every trial that the process runs.
"""

import copy
import dataclasses
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from types import MethodType
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from metatrail.algorithms.core import Rate

Recorder = Callable[[Callable[[], Any]], tuple[Callable[[], None], Any]]
"""Records a call. Returns a function that repeats it, and the results, which that overwrites."""

KEPT = 24  # an OSML task cycles through about 8 steps; each growth of its graph retires one


class Replayer:
    """Calls `step(objective, rate, *arguments)`, by replay from the second call of a kind on.

    The step must be pure and must not read tensors back. One that cannot be recorded, or whose
    objective is not a method of a frozen dataclass, is simply called.
    """

    def __init__(self, step: Callable[..., Any], record: Recorder) -> None:
        self.step, self.record = step, record
        self.recordings: OrderedDict[Hashable, _Recording | str] = OrderedDict()

    def __call__(self, objective: Callable[..., Any], rate: Any, *arguments: Any) -> Any:
        if not (isinstance(objective, MethodType) and _is_frozen(objective.__self__)):
            return self.step(objective, rate, *arguments)
        numbers: list[float] = []

        def blank(number: float) -> float:
            numbers.append(number)
            return 0.0

        owner, blank_rate = _with_rates(objective.__self__, rate, blank)
        leaves, structure = tree_flatten((blank_rate, arguments))
        kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves]
        key = (objective.__func__, owner, structure, *kinds)
        if not isinstance(found := self._find(key, objective, rate, arguments), _Recording):
            return self.step(objective, rate, *arguments)
        return found.replay(numbers, _tensors(leaves))

    def _find(self, key: Hashable, *call: Any) -> "_Recording | str":
        try:
            found = self.recordings.pop(key, None)
        except TypeError:  # a setting that cannot be hashed, such as a list
            return "unrecordable"
        if found is None:
            found = "seen once"
        elif found == "seen once":
            try:
                found = _Recording(self.step, self.record, *call)
            except (RuntimeError, TypeError) as error:
                warnings.warn(f"A step runs slowly, without a CUDA graph: {error}", stacklevel=2)
                found = "unrecordable"
        self.recordings[key] = found
        if len(self.recordings) > KEPT:
            self.recordings.popitem(last=False)
        return found


class _Recording:
    def __init__(
        self,
        step: Callable[..., Any],
        record: Recorder,
        objective: MethodType,
        rate: Any,
        arguments: tuple[Any, ...],
    ) -> None:
        rate, arguments = tree_map(_own_copy, (rate, arguments))
        self.inputs = _tensors(tree_flatten((rate, arguments))[0])
        numbers: list[float] = []
        _with_rates(objective.__self__, rate, numbers.append)
        self.rates = torch.tensor(numbers, dtype=torch.get_default_dtype()).to(
            self.inputs[0].device
        )
        places: Iterator[Tensor] = iter(self.rates.unbind())
        owner, rate = _with_rates(objective.__self__, rate, lambda _: next(places))
        lifted = MethodType(objective.__func__, owner)
        self.repeat, results = record(lambda: step(lifted, rate, *arguments))
        self.results, self.structure = tree_flatten(results)

    @torch.no_grad()
    def replay(self, rates: list[float], inputs: list[Tensor]) -> Any:
        self.rates.copy_(torch.tensor(rates, dtype=self.rates.dtype), non_blocking=True)
        torch._foreach_copy_(self.inputs, inputs)
        self.repeat()
        results = [torch.empty_like(x) if isinstance(x, Tensor) else x for x in self.results]
        torch._foreach_copy_(_tensors(results), _tensors(self.results))
        return tree_unflatten(results, self.structure)


class CudaRecorder:
    """Records into graphs that share their scratch memory.

    That is safe because inputs lie outside it, and results are copied out after each replay.
    """

    def __init__(self) -> None:
        self.stream: torch.cuda.Stream | None = None
        self.latest: torch.cuda.CUDAGraph | None = None  # keeps the shared pool alive

    def __call__(self, call: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        stream = self.stream = self.stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        with torch.cuda.stream(stream):
            # The rehearsal lets libraries set up, and finds a read-back before it spoils a capture.
            try:
                with warnings.catch_warnings(action="ignore"):
                    torch.cuda.set_sync_debug_mode("error")
                call()
            finally:
                torch.cuda.set_sync_debug_mode(before)
                stream.synchronize()
            pool = self.latest.pool() if self.latest else None
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                results = call()
        self.latest = graph
        return graph.replay, results


def _with_rates(owner: Any, rate: Any, change: Callable[[float], Any]) -> tuple[Any, Any]:
    """Copies of a learner and of a step's rate, with each number that is a rate changed."""

    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, int | float) else value

    def of_fields(settings: Any) -> Any:
        twin, rates = copy.copy(settings), _rate_fields(settings.__class__)
        for field in dataclasses.fields(settings):
            value = getattr(settings, field.name)
            if field.name in rates:
                object.__setattr__(twin, field.name, changed(value))
            elif _is_frozen(value):
                object.__setattr__(twin, field.name, of_fields(value))
        return twin

    return of_fields(owner), tree_map(changed, rate)


@cache
def _rate_fields(kind: type) -> set[str]:
    return {
        name for name, hint in get_type_hints(kind, include_extras=True).items() if hint == Rate
    }


def _is_frozen(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_params__") and value.__dataclass_params__.frozen


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _own_copy(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().clone(memory_format=torch.contiguous_format)

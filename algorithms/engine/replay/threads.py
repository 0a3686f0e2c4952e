"""A recorded step on several threads, with every bit of its result as on one.

Threads change the order of some sums. Which ones depends on the kernel, its shapes and the CPU, so
each kernel is tried both ways, and gets the threads only if nothing changes.
"""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from metatrail.algorithms.core import generators_restored

LEAST_VALUES = 2**15  # in a kernel's largest input; PyTorch keeps smaller ones on one thread too
LEAST_EVIDENCE = 16  # results other than zero; fewer could be equal by chance
LEAST_GAIN = 1.1


@dataclass
class Threads:
    count: int = 1  # that recorded steps may use. All else runs on one
    seconds_saved: float = 0.0  # so that a learner's cost stays that of one core


threads = Threads()


class Threaded:
    """Calls `alone`, or the same `graph` on more threads where that is faster."""

    def __init__(self, alone: Callable[..., Sequence[Tensor]], graph: fx.GraphModule) -> None:
        self.alone, self.graph = alone, graph
        self.forms = {1: (alone, 0.0)}  # by threads: the function, and the seconds that it saves

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            if threads.count not in self.forms:
                started = time.thread_time()
                with generators_restored():
                    self.forms[threads.count] = self.fastest(inputs)
                threads.seconds_saved -= time.thread_time() - started
            run, saved = self.forms[threads.count]
            threads.seconds_saved += saved
            return run(*inputs)

    def fastest(self, inputs: Sequence[Tensor]) -> tuple[Callable[..., Sequence[Tensor]], float]:
        together = on_threads(self.graph, inputs, threads.count)

        def seconds(run: Callable[..., Any]) -> tuple[float, float]:
            wall, own = time.perf_counter(), time.thread_time()
            run(*inputs)
            return time.perf_counter() - wall, time.thread_time() - own

        turns = [(seconds(self.alone), seconds(together)) for _ in range(3)]
        (wall, own), (shorter, own_share) = map(min, zip(*turns, strict=True))
        return (together, own - own_share) if shorter * LEAST_GAIN < wall else (self.alone, 0.0)


def on_threads(
    module: fx.GraphModule, inputs: Sequence[Tensor], count: int
) -> Callable[..., Sequence[Tensor]]:
    threaded = fx.GraphModule(module, copy.deepcopy(module.graph))
    before, rehearsal = torch.get_num_threads(), _Rehearsal(threaded, count)
    rehearsal.run(*inputs)
    for node in rehearsal.unchanged:
        with threaded.graph.inserting_before(node):
            threaded.graph.call_function(_use_threads, (count,))
        with threaded.graph.inserting_after(node):
            threaded.graph.call_function(_use_threads, (before,))
    threaded.recompile()

    def run(*inputs: Tensor) -> Any:
        try:
            return threaded(*inputs)
        finally:
            _use_threads(before)

    return run


def _use_threads(count: int) -> None:
    torch.set_num_threads(count)


class _Rehearsal(fx.Interpreter):
    """Finds the large kernels whose results are `unchanged` by `count` threads."""

    def __init__(self, module: fx.GraphModule, count: int) -> None:
        super().__init__(module)
        self.count, self.unchanged = count, list[fx.Node]()

    def run_node(self, node: fx.Node) -> Any:
        op = node.target
        if not isinstance(op, torch._ops.OpOverload) or op.is_view:
            return super().run_node(node)
        args, kwargs = given = self.fetch_args_kwargs_from_env(node)
        is_large = any(x.numel() >= LEAST_VALUES for x in _tensors(given))
        if not is_large or torch.Tag.nondeterministic_seeded in op.tags:
            return super().run_node(node)
        if op._schema.is_mutable:
            args, kwargs = tree_map_only(Tensor, torch.clone, given)
        before = torch.get_num_threads()
        _use_threads(self.count)
        try:
            together = _tensors(op(*args, **kwargs))
        finally:
            _use_threads(before)
        results = super().run_node(node)
        alone = _tensors(results)
        is_shown = sum(int(x.count_nonzero()) for x in alone) >= LEAST_EVIDENCE
        if is_shown and all(map(torch.equal, alone, together)):
            self.unchanged.append(node)
        return results


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

"""Two ways to record the kernels of a pure function of tensors, and to run them without Python."""

import operator
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, fx
from torch.jit._fuser import optimized_execution
from torch.jit._trace import trace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from metatrail.algorithms.core import generators_restored
from metatrail.algorithms.engine.replay.branches import OnStreams, Schedule
from metatrail.algorithms.engine.replay.threads import Threaded
from metatrail.algorithms.engine.replay.turns import turns

READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
LANES = 8  # each stream costs a workspace of cuBLAS
# Four processes may share a card. One that holds at most the first share of it may try branches,
# which takes as much again for a moment; it keeps them if it then holds at most the second.
MOST_TO_TRY, MOST_TO_KEEP = 1 / 8, 1 / 6

Flat = Callable[..., Sequence[Tensor]]
"""Tensors in, tensors out."""

Recorder = Callable[[Flat, list[Tensor]], Flat]
"""Given example inputs, which it may keep, returns the same function for inputs of their shapes."""


class Tape(TorchDispatchMode):
    """Notes each kernel in a graph. `make_fx` does the same, but takes several times as long."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.graph, self.constants = fx.Graph(), torch.nn.Module()
        self.nodes = WeakIdKeyDictionary()
        for place, tensor in enumerate(inputs):
            self.nodes[tensor] = self.graph.placeholder(f"input{place}")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first kernel imports the compiler, which takes a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if READS_BACK.intersection(op.tags):
            raise RuntimeError(f"{op} reads a tensor back")
        given: Any = fx.node.map_aggregate((args, kwargs or {}), self.node_of)
        node, results = self.graph.call_function(op, *given), op(*args, **kwargs or {})
        if isinstance(results, Tensor):
            self.nodes[results] = node
        for place, result in enumerate(results if isinstance(results, tuple | list) else ()):
            if isinstance(result, Tensor):
                self.nodes[result] = self.graph.call_function(operator.getitem, (node, place))
        return results

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self.nodes:
            name = f"constant{len(self.graph.nodes)}"
            self.constants.register_buffer(name, value)
            self.nodes[value] = self.graph.get_attr(name)
        return self.nodes[value]

    def module(self, results: Sequence[Tensor]) -> fx.GraphModule:
        self.graph.output(tuple(map(self.node_of, results)))
        return fx.GraphModule(self.constants, self.graph)


def record_on_cpu(function: Flat, examples: list[Tensor]) -> Flat:
    """A flat list of kernels, backward passes included, for TorchScript's interpreter.

    Nothing is fused or compiled. The kernels are the very same, so a run's result does not depend
    on the step at which the recording took over, and a resumed run repeats an unbroken one.
    """
    with generators_restored(), Tape(examples) as tape:
        expected = function(*examples)
    script = graph = tape.module(expected)
    # TorchScript is no longer public. It also lacks a few kernels, such as the backward
    # pass of PyTorch's own convolution; a graph with one of those runs from Python.
    with warnings.catch_warnings(action="ignore"), suppress(RuntimeError), generators_restored():
        script = trace(script, examples, check_trace=False)

    def replay(*inputs: Tensor) -> Any:
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView(), optimized_execution(False):
                return script(*inputs)
        except RuntimeError as error:  # TorchScript keeps only the text of what a kernel raised
            if "KeyboardInterrupt" in str(error):
                raise KeyboardInterrupt from None
            raise

    for replayed, called in zip(replay(*examples), expected, strict=True):
        if not torch.allclose(replayed, called, rtol=0, atol=0, equal_nan=True):
            raise RuntimeError("its recording gives other results")
    return Threaded(replay, graph)


class CudaRecorder:
    """Records CUDA graphs that share their scratch memory.

    That is safe because inputs lie outside it, and results are copied out after each replay.
    """

    def __init__(self) -> None:
        self.stream: torch.cuda.Stream | None = None
        self.lanes: list[torch.cuda.Stream] = []
        self.graphs = WeakSet[torch.cuda.CUDAGraph]()  # their memory lasts as long as any of them

    def __call__(self, function: Flat, examples: list[Tensor]) -> Flat:
        with generators_restored():
            expected = function(*examples)
        with generators_restored():
            repeat, results = self.capture(lambda: function(*examples))

        @torch.no_grad()
        def replay(*inputs: Tensor) -> list[Tensor]:
            copies = [torch.empty_like(result) for result in results]
            with turns.turn():
                torch._foreach_copy_(examples, list(inputs))
                repeat()
                torch._foreach_copy_(copies, list(results))
            return copies

        if not self.agrees(replay(*examples), expected):
            raise RuntimeError("its recording gives other results")
        return replay

    def branched(self, function: Flat, replay: Flat, examples: list[Tensor]) -> Flat:
        """A recording with parallel branches, if that fits, is faster and changes no bit."""
        card = torch.cuda.get_device_properties().total_memory
        torch.cuda.empty_cache()
        if torch.cuda.memory_reserved() > MOST_TO_TRY * card:
            return replay
        with suppress(RuntimeError):  # such as a lack of memory; the step goes on as it was
            with generators_restored(), Tape(examples) as tape:
                results = function(*examples)
            schedule = Schedule(tape.module(results), LANES)
            with generators_restored(), torch.no_grad():
                schedule.run(*examples)
            torch.cuda.empty_cache()
            if torch.cuda.memory_reserved() + schedule.allocated > MOST_TO_KEEP * card:
                return replay
            self.lanes = self.lanes or [torch.cuda.Stream() for _ in range(LANES)]
            with generators_restored():
                branched = self(OnStreams(schedule, self.lanes), examples)
            (before, expected), (now, found) = (_timed(x, examples) for x in (replay, branched))
            if now < before and all(map(torch.equal, found, expected)):
                return branched
        return replay

    def agrees(self, found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        """Not to the last bit, since a few of PyTorch's kernels add in any order."""
        pairs = [(x.double(), y.double()) for x, y in zip(found, expected, strict=True)]
        close = [((x - y).norm() <= 1e-3 * y.norm()) | ~y.norm().isfinite() for x, y in pairs]
        return bool(torch.stack(close).all())

    def capture(self, call: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A function that repeats the call, and the results, which it overwrites."""
        stream = self.stream = self.stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        with torch.cuda.stream(stream):
            # The rehearsal lets libraries set up, and finds a read-back before it spoils a capture.
            torch.cuda.empty_cache()  # what one stream has freed is of no use to another
            try:
                with warnings.catch_warnings(action="ignore"):
                    torch.cuda.set_sync_debug_mode("error")
                call()
            finally:
                torch.cuda.set_sync_debug_mode(before)
                stream.synchronize()
            pool = next((other.pool() for other in self.graphs), None)
            # Destroying any graph frees its stream's cuBLAS workspace (pytorch#193402), so each
            # graph takes one from the scratch memory, and nothing else may go on using that.
            torch._C._cuda_clearCublasWorkspaces()
            try:
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    results = call()
            finally:
                torch._C._cuda_clearCublasWorkspaces()
        self.graphs.add(graph)
        return graph.replay, results


def _timed(replay: Flat, inputs: list[Tensor]) -> tuple[float, Sequence[Tensor]]:
    seconds = []
    with turns.turn(), generators_restored():
        for _ in range(3):
            torch.cuda.synchronize()
            started, results = time.perf_counter(), replay(*inputs)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
    return min(seconds), results

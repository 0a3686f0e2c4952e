"""A step's kernels on several CUDA streams, so that those that are independent run side by side.

A small kernel leaves most of a card idle. The kernels stay the very same, and so do the results.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

GENERATOR = "generator"  # stands for the state that random kernels share


class Place(NamedTuple):
    lane: int
    end: int  # if each kernel took one unit of time
    after: list[fx.Node]  # kernels in other lanes that must have ended
    awaited: list[int]  # by lane: the time up to which its kernels are known to have ended


class Schedule(fx.Interpreter):
    """Running it gives each kernel a lane. Kernels depend on each other through their memory."""

    def __init__(self, module: fx.GraphModule, lanes: int) -> None:
        super().__init__(module)
        self.places: dict[fx.Node, Place] = {}
        self.awaited = [[0] * lanes] * lanes  # as of the last kernel in each lane
        self.allocated = 0  # bytes
        self.writer: dict[Hashable, fx.Node] = {}
        self.readers = defaultdict[Hashable, list[fx.Node]](list)

    def run_node(self, node: fx.Node) -> Any:
        op, results = node.target, super().run_node(node)
        if not isinstance(op, torch._ops.OpOverload) or _only_views(op):
            return results
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        read = _storages((args, kwargs))
        new = {name: size for name, size in _storages(results).items() if name not in read}
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        changed = _storages([given.get(x.name) for x in op._schema.arguments if x.is_write])
        if torch.Tag.nondeterministic_seeded in op.tags:
            read[GENERATOR] = changed[GENERATOR] = 0

        needed = [self.writer[name] for name in read if name in self.writer]
        needed += [reader for name in changed for reader in self.readers[name]]
        self.places[node] = self.place_after(needed)
        for name in read:
            self.readers[name].append(node)
        for name in changed | new:
            self.writer[name], self.readers[name] = node, []
        self.allocated += sum(new.values())
        return results

    def place_after(self, needed: list[fx.Node]) -> Place:
        """As early as can be. Of equal lanes, the busiest leaves most room for other work."""
        needed = sorted(needed, key=lambda node: -self.places[node].end)
        ready = self.places[needed[0]].end if needed else 0
        tails = {self.places[node][:2] for node in needed}

        def rank(lane: int) -> tuple[int, bool, int]:
            end = self.awaited[lane][lane]
            return max(end, ready), (lane, end) not in tails, -end

        lane, after = min(range(len(self.awaited)), key=rank), []
        awaited = self.awaited[lane]
        for node in needed:
            other = self.places[node]
            if awaited[other.lane] < other.end:
                after.append(node)
                awaited = list(map(max, awaited, other.awaited))
        end = max(awaited[lane], ready) + 1
        self.awaited[lane] = [*awaited[:lane], end, *awaited[lane + 1 :]]
        return Place(lane, end, after, self.awaited[lane])


class OnStreams(fx.Interpreter):
    """Keeps all results to the end, since a stream would reuse memory that another still reads."""

    def __init__(self, schedule: Schedule, streams: Sequence[torch.cuda.Stream]) -> None:
        super().__init__(schedule.module, garbage_collect_values=False)
        self.places, self.streams = schedule.places, streams
        self.ended: dict[fx.Node, torch.cuda.Event] = {}

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Any:
        main = torch.cuda.current_stream()
        for stream in self.streams:
            stream.wait_stream(main)
        try:
            return self.run(*inputs)
        finally:
            for stream in self.streams:
                main.wait_stream(stream)
            self.env.clear()

    def run_node(self, node: fx.Node) -> Any:
        if node not in self.places:
            return super().run_node(node)
        stream = self.streams[self.places[node].lane]
        for other in self.places[node].after:
            stream.wait_event(self.ended[other])
        with torch.cuda.stream(stream):
            results = super().run_node(node)
        self.ended[node] = stream.record_event()
        return results


def _only_views(op: torch._ops.OpOverload) -> bool:
    return op.is_view or op is torch.ops.aten._unsafe_view.default


def _storages(tree: Any) -> dict[Hashable, int]:
    """With their bytes."""
    storages = (x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor))
    return {storage._cdata: storage.nbytes() for storage in storages}

"""Ray Data: the driver's node reads the files, any node decodes them, and the shards come back."""

import logging
import pickle
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
import ray.data
from ray.data._internal.execution.execution_callback import ExecutionCallback

from metatrail.datasets.files.images import Preprocessing
from metatrail.datasets.sharding import transfer
from metatrail.datasets.sharding.batches import FILE_BYTES, SHARD_BYTES, Work, table_of, with_files


class Workers(NamedTuple):
    most: int
    gpu_share: float  # of each
    alone: bool  # Ray has no node but the driver's
    labels: dict[str, str] | None = None  # that a node must match


class Decode:
    def __init__(self, preprocessing: Preprocessing, driver_node: str, device: str) -> None:
        self.preprocessing, self.driver_node, self.device = preprocessing, driver_node, device

    def __call__(self, block: pa.Table) -> pa.Table:
        preprocessing = transfer.backbone_here(self.preprocessing, self.driver_node)
        return table_of(pickle.loads(block["batch"][0].as_py()), preprocessing, self.device)


class Ticking(ExecutionCallback):
    """Runs in Ray Data's own thread, while ours may wait for a node that never comes."""

    tick: ClassVar[Callable[[], None]]

    def on_execution_step(self, executor: Any) -> None:
        Ticking.tick()


def decoded(work: Work, workers: Workers, tick: Callable[[], None]) -> Iterator[pa.Table]:
    """`tick` is called several times a second, and what it raises comes out here.

    If a node is lost, Ray runs its batches again elsewhere.
    """
    node, batches = transfer.this_node(), work.batches(workers.most)
    count = min(workers.most, len(batches))
    each_block: dict[str, Any] = {"batch_format": "pyarrow"}
    # `from_arrow` would run a task on any node, and wait for one without a deadline.
    dataset: ray.data.Dataset = ray.data.from_blocks([_block(batch) for batch in batches])
    _configure(dataset.context, count)
    dataset.context.execution_options.label_selector = workers.labels
    Ticking.tick = tick
    if not workers.alone:
        readers = ray.data.TaskPoolStrategy(size=min(count, 4))
        dataset = dataset.map_batches(
            _read, compute=readers, **each_block, **transfer.pinned_to(node)
        )
    arguments = (work.preprocessing, node, "cuda" if workers.gpu_share else "cpu")
    if workers.gpu_share:  # actors load the backbone once, and leave the card empty when they end
        dataset = dataset.map_batches(
            Decode,
            fn_constructor_args=arguments,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=count),
            batch_size=1,
            num_cpus=1,
            num_gpus=workers.gpu_share,
            **each_block,
        )
    else:
        decode, decoders = Decode(*arguments), ray.data.TaskPoolStrategy(size=count)
        dataset = dataset.map_batches(decode.__call__, compute=decoders, num_cpus=1, **each_block)
    yield from dataset.iter_batches(batch_size=None, prefetch_batches=0, **each_block)
    if workers.alone and not workers.gpu_share:
        _end_idle_processes(count)


def _end_idle_processes(count: int) -> None:
    """Trials cannot reuse a process that has run tasks, and a private Ray would keep it."""
    last_task = ray.remote(max_calls=1)(lambda: None)
    ray.get([last_task.remote() for _ in range(count)])


def _block(batch: Any) -> pa.Table:
    return pa.table({"batch": pa.array([pickle.dumps(batch)], pa.large_binary())})


def _read(block: pa.Table) -> pa.Table:
    return _block(with_files(pickle.loads(block["batch"][0].as_py())))


def _configure(context: ray.data.DataContext, workers: int) -> None:
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context.custom_execution_callback_classes = [Ticking]
    # By default what waits to be decoded or written could take a sixth of every node's memory.
    waiting = 2 * workers * (FILE_BYTES + SHARD_BYTES)
    limits = ray.data.ExecutionResources.for_limits(object_store_memory=waiting)
    context.execution_options.resource_limits = limits

"""Ray Data: decodes a data set on the driver's node and streams the rows back."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import ray
import ray.data

from metatrail.datasets.files.images import Preprocessing
from metatrail.datasets.files.similarity import THUMBNAIL
from metatrail.datasets.sharding.decoding import BATCH, Decoded, DecodeJob, decode

BLOCK_BYTES = 8 * 2**20
BLOCKS_PER_CORE = 4  # at least; so that no core idles for long at the end


def decoded_blocks(
    jobs: Sequence[DecodeJob], preprocessing: Preprocessing, row_bytes: int
) -> Iterator[tuple[int, Decoded]]:
    """Blocks of rows as they get ready, each with the index of its first job. Ray must be up."""
    node = ray.get_runtime_context().get_node_id()
    cores = next(int(n["Resources"].get("CPU", 0)) for n in ray.nodes() if n["NodeID"] == node)
    workers = max(cores, 1)
    step = max(1, min(BLOCK_BYTES // row_bytes, len(jobs) // (workers * BLOCKS_PER_CORE)))
    if preprocessing.get("backbone"):
        step = BATCH  # whatever the number of cores, since rounding depends on the batch
    shared = [ray.put(jobs[start : start + step]) for start in range(0, len(jobs), step)]

    def work(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for block in batch["id"]:
            rows, marks, thumbnails, problems = decode(ray.get(shared[block]), preprocessing)
            yield {
                "start": [block * step],
                "rows": [rows.tobytes()],
                "marks": [marks.tobytes()],
                "thumbnails": [thumbnails.tobytes()],
                "problems": ["\0".join(problems)],
            }

    _keep_quiet()
    blocks = ray.data.range(len(shared), override_num_blocks=len(shared)).map_batches(
        work,
        batch_size=1,
        compute=ray.data.TaskPoolStrategy(size=min(workers, len(shared))),
        num_cpus=min(cores, 1),  # a head node may offer no CPU at all
        label_selector={"ray.io/node-id": node},  # the image files lie on this node alone
    )
    for block in blocks.iter_rows():
        problems = block["problems"].split("\0") if block["problems"] else []
        rows = np.frombuffer(block["rows"], np.uint8)
        marks = np.frombuffer(block["marks"], np.uint64)
        thumbnails = np.frombuffer(block["thumbnails"], THUMBNAIL)
        yield block["start"], Decoded(rows, marks, thumbnails, problems)


def _keep_quiet() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)

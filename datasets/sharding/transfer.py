"""Brings files from the driver's node to another's cache, through Ray and only once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from metatrail.datasets.cache import default_cache, locked, replacing
from metatrail.datasets.files import inventory
from metatrail.datasets.files.images import Preprocessing
from metatrail.datasets.sharding import shard_files
from metatrail.datasets.sharding.rows import ShardedRows
from metatrail.datasets.types import Data

UNDER_WAY = 3  # files at a time


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def pinned_to(node: str) -> dict[str, Any]:
    """Options for a task that reads files. It takes no CPU, since trials may hold them all."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node}}


def data_here(data: Data, driver_node: str) -> Data:
    """With shards that lie on this node's disk. Its first trial fetches them for all."""
    rows, cache = data.inputs, default_cache()
    if driver_node == this_node() or not isinstance(rows, ShardedRows):
        return data
    copies = {path: cache.joinpath(*path.parts[-3:]) for path in rows.places.files}
    inventory.hold(cache, copies.values())
    with locked(cache / "shards" / "fetching"):
        if missing := [path for path, copy in copies.items() if not shard_files.is_sound(copy)]:
            inventory.make_room(cache, _on(driver_node, _size, missing), "The decoded data")
            for path, content in zip(missing, _contents(missing, driver_node), strict=True):
                shard_files.keep(cache, copies[path], content)
    places = rows.places._replace(files=list(copies.values()))
    return replace(data, inputs=replace(rows, places=places))


def backbone_here(preprocessing: Preprocessing, driver_node: str) -> Preprocessing:
    """With the driver's own weights, so that a node needs no way to the hub."""
    model = preprocessing.get("backbone")
    if driver_node == this_node() or not model:
        return preprocessing
    folder = default_cache() / "backbones" / model["weights"]
    with locked(folder):
        files = _on(driver_node, _model_files, Path(model["name"]))
        missing = [path for path in files if not (folder / path.name).exists()]
        for path, content in zip(missing, _contents(missing, driver_node), strict=True):
            with replacing(folder / path.name) as draft:
                draft.write_bytes(content)
    return {**preprocessing, "backbone": model | {"name": str(folder)}}


def _contents(paths: Sequence[Path], node: str) -> Iterator[bytes]:
    read = _task(node, _read)
    pending = [read.remote(path) for path in paths[:UNDER_WAY]]
    for index in range(len(paths)):
        yield ray.get(pending.pop(0))
        pending += [read.remote(path) for path in paths[index + UNDER_WAY :][:1]]


def _on(node: str, function: Any, argument: Any) -> Any:
    return ray.get(_task(node, function).remote(argument))


def _task(node: str, function: Any) -> Any:
    # By default a trial's tasks would have to run inside the trial's own share of its node.
    return ray.remote(function).options(scheduling_strategy="DEFAULT", **pinned_to(node))


def _read(path: Path) -> bytes:
    return path.read_bytes()


def _size(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _model_files(folder: Path) -> list[Path]:
    return [*folder.glob("*.json"), *folder.glob("*.safetensors")]

"""A learner's state as safetensors bytes, with its structure as JSON. Nothing is pickled."""

import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from metatrail.algorithms.core import State

TENSOR = "__tensor__"


def pack(state: State) -> bytes:
    tensors: dict[str, Tensor] = {}

    def outline(node: Any, path: str) -> Any:
        if isinstance(node, Tensor):
            # A copy, as safetensors refuses views and tensors that share memory.
            copy = node.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            name = path if path not in tensors else f"{path}#{len(tensors)}"
            tensors[name] = copy
            return {TENSOR: name}
        if isinstance(node, dict) and all(isinstance(key, str) for key in node):
            return {key: outline(value, f"{path}/{key}") for key, value in node.items()}
        if isinstance(node, list):
            return [outline(value, f"{path}/{n}") for n, value in enumerate(node)]
        if node is None or isinstance(node, bool | int | float | str):
            return node
        raise TypeError(
            f"{path} is a {type(node).__name__}. A state holds only lists, dicts with string keys, "
            "tensors, numbers, strings and None."
        )

    structure = json.dumps(outline(state, "state")).encode()
    tensors["structure"] = torch.frombuffer(bytearray(structure), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def unpack(content: bytes, device: str) -> State:
    tensors = safetensors.torch.load(content)

    def restore(node: dict[str, Any]) -> Any:
        # A copy is aligned as fresh tensors are, which can decide how a kernel rounds.
        return tensors[node[TENSOR]].to(device, copy=True) if TENSOR in node else node

    return json.loads(tensors["structure"].numpy().tobytes(), object_hook=restore)

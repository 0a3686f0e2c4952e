"""A stand-in for a GPU: PyTorch's `meta` device, which has shapes and no values."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool


class StandInCard(TorchDispatchMode):
    """Within, it counts the bytes that a card would hold, and makes up what is read back."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.storages: dict[int, weakref.ref[Any]] = {}
        self.known: dict[Hashable, Any] = {}  # the results' layouts; meta kernels are slow

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(tensor.is_meta for tensor in tensors_in(args)):
            return self.held(op(*args, **kwargs))
        if op is aten._local_scalar_dense.default:
            return 0.5 if args[0].is_floating_point() else args[0].dtype == torch.bool or 0
        if op is aten._to_copy.default and str(kwargs.get("device")) == "cpu":
            return torch.rand(args[0].shape).to(kwargs.get("dtype") or args[0].dtype)
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        call = op, outline(args), outline(list(kwargs.items()))
        if op._schema.is_mutable:
            if call not in self.known or "out" in kwargs:
                self.known[call] = None
                return op(*args, **kwargs)
            return args[0] if op._schema.returns else None
        if call not in self.known:
            self.known[call] = outline(op(*args, **kwargs))
        return self.held(made(self.known[call]))

    def held(self, results: Any) -> Any:
        for tensor in tensors_in([results]):
            if tensor.is_meta and (storage := tensor.untyped_storage())._cdata not in self.storages:
                self.count(storage)
        return results

    def count(self, storage: torch.UntypedStorage) -> None:
        name, size = storage._cdata, storage.nbytes()

        def freed(_: object) -> None:
            self.live -= size
            del self.storages[name]

        self.storages[name] = weakref.ref(storage, freed)
        self.live += size
        self.peak = max(self.peak, self.live)


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Layout(value.shape, value.stride(), value.dtype, value.is_meta)
    return tuple(map(outline, value)) if isinstance(value, list | tuple) else value


def made(outlined: Any) -> Any:
    """The inverse of `outline`."""
    if isinstance(outlined, Layout):
        return torch.empty_strided(*outlined[:2], dtype=outlined.dtype, device="meta")
    return tuple(map(made, outlined)) if isinstance(outlined, tuple) else outlined

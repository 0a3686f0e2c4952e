"""Picking, joining and stacking weights by name, and what the names stand for.

`L.` begins the names of layer L, `head.` those of the head and `omega.` those of HML's omega. The
last part says what a tensor is: `weight` and `bias` belong to a linear map or a convolution, and
`scale` and `shift` to a normalisation, whose statistics are `mean` and `variance`. `L.mix` holds
logits over a layer's parallel blocks. In an ensemble, `memberM.` comes before all that, except for
the first member.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from metatrail.algorithms.core import Key, Weights


def is_of_body(name: str) -> bool:
    return name.partition(".")[0].isdecimal()


def is_matrix(name: str) -> bool:
    """Of a linear map, or a convolution's kernels."""
    return name.endswith(".weight")


def is_of_linear_map(name: str) -> bool:
    return name.endswith((".weight", ".bias"))


def statistics_in(weights: Weights) -> Weights:
    norms = [name.removesuffix("variance") for name in weights if name.endswith(".variance")]
    return {norm + x: weights[norm + x] for norm in norms for x in ("mean", "variance")}


def uniform(key: Key, *shape: int) -> Tensor:
    """PyTorch's default start for a weight of shape `[out, in, ...]`."""
    bound = math.prod(shape[1:]) ** -0.5
    values = key.generator().uniform(-bound, bound, shape)
    return torch.tensor(values, dtype=torch.get_default_dtype())


def named(prefix: str, weights: Weights) -> Weights:
    """The inverse of `under`."""
    return {prefix + name: value for name, value in weights.items()}


def select(weights: Weights, *prefixes: str) -> Weights:
    return {name: value for name, value in weights.items() if name.startswith(prefixes)}


def under(weights: Weights, prefix: str) -> Weights:
    """Those with the prefix, by the rest of their names."""
    return {name.removeprefix(prefix): value for name, value in select(weights, prefix).items()}


def without(weights: Weights, *prefixes: str) -> Weights:
    return {name: value for name, value in weights.items() if not name.startswith(prefixes)}


def side_by_side(blocks: Sequence[Weights]) -> Weights:
    """Parallel blocks of one layer as one wide block, whose outputs the network then mixes."""
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def separate(wide: Weights, count: int) -> list[Weights]:
    """The inverse of `side_by_side`."""
    return [{name: value.chunk(count)[n] for name, value in wide.items()} for n in range(count)]


def as_ensemble(members: Sequence[Weights]) -> Weights:
    joined = dict(members[0])
    for number, own in enumerate(members[1:], 1):
        joined |= named(f"member{number}.", own)
    return joined


def members_of(ensemble: Weights, count: int) -> list[Weights]:
    """The inverse of `as_ensemble`."""
    later = [under(ensemble, f"member{number}.") for number in range(1, count)]
    return [without(ensemble, "member"), *later]


def is_ensemble(weights: Weights) -> bool:
    return any(name.startswith("member1.") for name in weights)


def per_task(weights: Weights, tasks: int) -> Weights:
    """The same weights for every task, as views."""
    return {name: value.expand(tasks, *value.shape) for name, value in weights.items()}


def stack(weights: Sequence[Weights]) -> Weights:
    """Each task's own weights along a new task axis."""
    return {name: torch.stack([own[name] for own in weights]) for name in weights[0]}

"""What a process does to train on a GPU: set its precision, prove it, and cope with its memory."""

import statistics
import warnings
from collections.abc import Callable
from functools import cache, lru_cache

import torch
from torch import Tensor

from metatrail.algorithms.core import Batch, Episodes, Key, Weights
from metatrail.algorithms.engine.chunks import GPU_POSITIONS, room
from metatrail.algorithms.engine.metering import meter
from metatrail.algorithms.engine.replay.turns import turns
from metatrail.algorithms.gradients import REPLAYERS, gradient, inner_loop
from metatrail.algorithms.networks import Network

TOLERANCE = 1e-4  # a GPU differs from the CPU by 7e-7 here in float32, and by 7e-4 in TF32


def use_float32() -> None:
    """By default cuDNN rounds to TF32, and may add in an order that differs between runs."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


@cache
def proven_device() -> str:
    """`cuda` if a second-order gradient there is the CPU's, and otherwise `cpu`."""
    use_float32()
    error = gradient_error("cuda")
    if not error < TOLERANCE:
        warnings.warn(
            f"Trials run on the CPU, since a gradient on the {torch.cuda.get_device_name()} "
            f"differs from the CPU's by {error:.1e}. `make test-gpu` says more.",
            stacklevel=2,
        )
        return "cpu"
    turns.join(str(torch.cuda.get_device_properties().uuid), torch.cuda.synchronize)
    return "cuda"


def described(device: str) -> str:
    """For a trial's record."""
    return "cpu" if device == "cpu" else f"{torch.cuda.get_device_name()}, float32, deterministic"


def gradient_error(device: str) -> float:
    """Relative to the CPU's. A median, since rounding now and then flips a pool's choice."""
    errors = []
    for key in (Key(("proof", n)) for n in range(5)):
        expected, found = (meta_gradient(key, place).cpu() for place in ("cpu", device))
        errors.append(float(((found - expected).norm() / expected.norm()).nan_to_num(1.0)))
    return statistics.median(errors)


def meta_gradient(key: Key, device: str) -> Tensor:
    network = Network((8, 8, 3), width=32, depth=2, device=device)
    images = network.tensor(key.generator().random((2, 2, 3, *network.input_shape)))
    targets = torch.eye(3, device=device).expand(2, 3, 3)

    def loss(weights: Weights, episodes: Episodes) -> Tensor:
        adapted = inner_loop(network, weights, episodes.support, 0.1, 1, second_order=True)
        return network.loss(adapted, episodes.query)

    weights = network.new_body(key) | network.new_head(key, 3, "random")
    support, query = (Batch(x, targets) for x in images)
    _, grads, _ = gradient(loss, weights, Episodes(support, query))
    return torch.cat([grad.flatten() for grad in grads.values()])


def forget_recordings() -> None:
    """Recorded steps hold on to all the memory that the largest of them needs."""
    REPLAYERS["cuda"].kinds.clear()
    torch.cuda.empty_cache()


@lru_cache(maxsize=1)
def make_room_for(work: str) -> None:
    """A worker that turns to other work starts with an empty card."""
    room.positions = GPU_POSITIONS
    forget_recordings()


def with_room[Result](work: Callable[[], Result]) -> Result:
    """Do some pure work, in ever smaller pieces while the card runs out of memory.

    Later work keeps to the size that fitted.
    """
    counted = meter.gradients
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            if not room.shrink():
                raise
        warnings.warn(
            "The GPU ran out of memory, so a trial goes on in smaller pieces. If one task is too "
            "large, batch norm sees a part of it at a time. Raise gpus_per_trial to avoid that.",
            stacklevel=2,
        )
        meter.gradients = counted
        forget_recordings()

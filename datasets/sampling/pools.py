"""A data set's rows, as tasks and episodes index them."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from metatrail.algorithms.core import HostPool
from metatrail.datasets.types import Data

# Bytes up to which a worker has its own copy. Larger data is shared, and has larger steps too.
MOST_ON_CPU, MOST_ON_CARD = 2**27, 2**29
COPIED_AT_ONCE = 2**26


def is_copied(size: int, device: str) -> bool:
    return size <= (MOST_ON_CPU if device == "cpu" else MOST_ON_CARD)


@lru_cache(maxsize=1)
def pool(data: Data, device: str) -> Tensor | HostPool:
    inputs = data.inputs
    on_host = HostPool(inputs, torch.device(device))
    if not is_copied(inputs.nbytes, device):
        return on_host
    copy = on_host[0].new_empty(inputs.shape)
    for rows in np.array_split(np.arange(len(inputs)), inputs.nbytes // COPIED_AT_ONCE + 1):
        copy[rows[0] : rows[-1] + 1] = torch.from_numpy(inputs[rows])
    return copy

"""A data set's rows as one tensor, which tasks and episodes index."""

import warnings

import torch
from torch import Tensor

from metatrail.datasets.types import Data


def pool(data: Data, device: str) -> Tensor:
    """On a CPU this is the shared memory itself, so callers only ever select from it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(data.inputs).to(device)

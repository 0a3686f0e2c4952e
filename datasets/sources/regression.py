"""HML's regression: y = Wx + b with x, W and b standard normal. It needs no files."""

import numpy as np
from numpy.typing import NDArray

from metatrail.datasets.resolve import Fit
from metatrail.datasets.specs import DataError, DataSpec

INPUTS = 10


def fit(spec: DataSpec) -> Fit:
    for field in ("size", "backbone", "tasks", "samples"):
        if getattr(spec, field) is not None:
            raise DataError(f"data.{field} would have no effect on regression: leave it unset.")
    ways, shots, queries = spec.ways or 5, spec.shots or 5, spec.queries or 15
    derived = {
        "ways": ways,
        "shots": shots,
        "queries": queries,
        "test_ways": spec.test_ways or [5, 10, 20],
        "test_shots": spec.test_shots or [shots],
    }
    fact = (
        f"Random linear maps from {INPUTS} inputs to {ways} outputs in training, with "
        f"{shots} support and {queries} query points."
    )
    return Fit(spec.model_copy(update=derived), ways, [fact])


def draw(
    random: np.random.Generator, tasks: int, points: int, outputs: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Inputs `[tasks, points, INPUTS]` and values `[tasks, points, outputs]`."""
    weights = random.standard_normal((tasks, INPUTS, outputs))
    bias = random.standard_normal((tasks, 1, outputs))
    inputs = random.standard_normal((tasks, points, INPUTS))
    return inputs, inputs @ weights + bias

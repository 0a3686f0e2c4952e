"""The nearest class mean, once the directions in which a class varies have been shrunk.

This is linear discriminant analysis with a shrunk covariance, scored by cosines. Light, pose and
background vary within every class, and so come to count for little.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from metatrail.algorithms.core import Predictor

WITHIN = 1.5  # the weight of the covariance within classes, beside an identity of equal trace
USUAL_SHARPNESS = 17.0  # turns the cosines into logits, given one photo of each class


def whitened_cosines(means: Tensor, residuals: Tensor) -> Predictor:
    """From features to their cosines with the class means, `[tasks, classes, features]`.

    `residuals` are the support's features less their class's mean.
    """
    classes, size = means.shape[1:]
    centre = means.mean(1, keepdim=True)
    apart = means - centre
    spread = with_energy(residuals, WITHIN * size)
    # One image of a class shows no variation, so what sets many classes apart stands in for it.
    if (lacking := 2 * classes - residuals.shape[1]) > 0:
        spread = torch.cat([spread, with_energy(apart, lacking)], 1)
    whiten = whitening(spread)
    directions = normalize(whiten(apart), dim=-1)
    return lambda features: normalize(whiten(features - centre), dim=-1) @ directions.mT


def whitening(spread: Tensor) -> Predictor:
    """Multiplies by `(I + spread' spread) ** -0.5`, through the smaller of the Gram matrices."""
    is_tall = spread.shape[1] > spread.shape[2]
    energies, axes = torch.linalg.eigh(spread.mT @ spread if is_tall else spread @ spread.mT)
    roots = (1 + energies.clamp(min=0)).sqrt()[:, None]
    if is_tall:
        matrix = (axes / roots) @ axes.mT
        return lambda features: features @ matrix
    axes = spread.mT @ axes / (roots * (roots + 1)).sqrt()
    return lambda features: features - features @ axes @ axes.mT


def with_energy(rows: Tensor, energy: float) -> Tensor:
    """Each task's rows, scaled to this sum of squares. Zeros stay zeros."""
    sizes: Tensor = torch.linalg.matrix_norm(rows, keepdim=True)
    return rows / sizes.clamp(min=1e-4).div(math.sqrt(energy))

"""Classifying by angle. Features are centred and scaled to length 1, and a class is a direction."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

PRIOR_IMAGES = 20  # what the belief that all channels vary alike counts for, beside a support set


def directions(features: Tensor, centre: Tensor | None = None) -> Tensor:
    """Of `[tasks, n, features]`, seen from `centre`, or else from their own mean."""
    centre = features.mean(1, keepdim=True) if centre is None else centre
    return functional.normalize(features - centre, dim=-1)


def class_logits(units: Tensor, classes: Tensor, contrast: float) -> Tensor:
    """Cosines with `[tasks, classes, features]`, whose lengths do not count."""
    return contrast * units @ functional.normalize(classes, dim=-1).mT


def whitener(known: Tensor, targets: Tensor, channels: int) -> Callable[[Tensor], Tensor]:
    """A map of features that damps the mixes of channels which vary within the `known` classes.

    Every position of a feature map is a sample. With one image a class, nothing is damped.
    """
    known = known.nan_to_num(0, 0, 0)  # a diverged network is to score badly, not to raise
    means = targets.mT @ known / targets.sum(1)[..., None].clamp(min=1)
    within = (known - targets @ means).reshape(len(known), -1, channels)
    prior = PRIOR_IMAGES * known.var(1, correction=0).sum(-1)[:, None, None] / channels
    spreads, axes = torch.linalg.eigh(within.mT @ within / prior.clamp(min=1e-12))
    mix = axes * (1 + spreads[:, None]).rsqrt()
    return lambda features: (features.reshape(len(mix), -1, channels) @ mix).view(features.shape)

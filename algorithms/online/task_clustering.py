"""Which tasks are alike, told from their training images alone.

A signature involves no learned weights, so those of old tasks never go out of date.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import squareform
from torch import Tensor
from torch.nn import functional

from metatrail.algorithms.core import Key, Task
from metatrail.algorithms.engine.patches import Patches
from metatrail.algorithms.online.setup import Setup

TEXTURE_IMAGES, LABELLED_IMAGES = 64, 1000  # a mean for each label needs more, and costs less
NOISE = 1e-4  # a variance below which pixels show rounding, not texture
FEWEST = 6  # tasks in a group that is cut; fewer can form clusters by chance
MOST_CLUSTERS = 8  # that are looked for within a group
LOYALTY = 0.7  # share of the separation at which a split stays, so that it does not flicker
SKETCH = 128  # numbers

Distances = NDArray[np.float64]


def signature(setup: Setup, task: Task, key: Key) -> Tensor:
    """A vector for one task."""
    count = LABELLED_IMAGES if setup.shared_head else TEXTURE_IMAGES
    inputs, targets = (each[0] for each in setup.sample(task, key, count))
    if setup.shared_head:
        return class_means(inputs, targets[:, : setup.outputs])
    return texture(inputs) if setup.network.convolutional else inputs.mean(0)


def class_means(inputs: Tensor, targets: Tensor) -> Tensor:
    """The mean image of each label, whatever the ground and the contrast."""
    grey = inputs.mean(-1).flatten(1) if inputs.dim() > 2 else inputs
    means = (targets / targets.sum(0).clamp(min=1)).T @ (grey - grey.mean(0))
    return functional.normalize(means.flatten(), dim=0)


def texture(images: Tensor) -> Tensor:
    """The covariance of 3x3 patches, as its logarithm, in which faint detail counts too."""
    _, covariance = Patches(images[None].cpu()).moments
    variances, axes = torch.linalg.eigh(covariance[0].double())
    logarithm: Tensor = (axes * (variances + NOISE).log()) @ axes.T
    return logarithm.flatten().to(images)


def shareable(setup: Setup, signatures: list[Tensor]) -> list[Tensor]:
    """Mean images of few examples would show them."""
    shows_images = setup.shared_head and setup.network.convolutional
    return list(map(sketch, signatures)) if shows_images else signatures


def sketch(signature: Tensor) -> Tensor:
    """A count sketch: it keeps distances to within about 6%, and loses the mean images."""
    if len(signature) <= SKETCH:
        return signature
    random = Key(("sketch",)).generator()
    places = torch.from_numpy(random.integers(SKETCH, size=len(signature)))
    signs = torch.from_numpy(random.choice([-1, 1], len(signature)))
    return signature.new_zeros(SKETCH).index_add(0, places, signature * signs)


def distances(signatures: list[Tensor]) -> Distances:
    if len(signatures[0]) != len(signatures[-1]):  # an exported model meets a new task
        signatures = list(map(sketch, signatures))
    pairs = functional.pdist(torch.stack(signatures).cpu().double())
    return np.asarray(squareform(pairs.numpy()))


def nearness(signatures: list[Tensor]) -> NDArray[np.float64]:
    """Of each task to the last: 1 for that itself, nearly 1 for its like, 0 for the farthest."""
    apart = distances(signatures)[-1]
    near: NDArray[np.float64] = 1 - (apart / max(apart.max(), 1e-12)) ** 2
    return near


def grouped(apart: Distances, most: int, before: int, separation: float) -> list[int]:
    """A group for each task: Ward's tree, cut for as long as the group that is cut has clusters.

    There were `before` groups a task ago. Groups are numbered by their first task.
    """
    groups = np.zeros(len(apart), int)
    if len(apart) < FEWEST:
        return groups.tolist()
    cuts = cut_tree(linkage(squareform(apart), "ward")).T[::-1]  # into 1, 2, 3, ... groups
    for count, finer in enumerate(cuts[1:most], 2):
        parent = next(groups == n for n in range(count) if np.ptp(finer[groups == n]))
        needed = separation * (LOYALTY if count <= before else 1)
        if clustering(apart[np.ix_(parent, parent)], cuts[:, parent]) < needed:
            break
        groups = finer
    return groups.tolist()


def clustering(apart: Distances, cuts: NDArray[np.int_]) -> float:
    """The best silhouette of any cut: near 1 for tight, distant clusters, and 0 for none."""
    if len(apart) < FEWEST:
        return 0.0
    from sklearn.metrics import silhouette_score  # slow to import

    by_count = {len(set(cut)): cut for cut in cuts}
    counts = range(2, min(len(apart), MOST_CLUSTERS + 1))
    return max(float(silhouette_score(apart, by_count[n], metric="precomputed")) for n in counts)

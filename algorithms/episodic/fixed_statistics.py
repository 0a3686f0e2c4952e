"""Statistics of the training images, for learners that take no step at test time.

Those of a few support images are noisy, and move every feature of the task.
"""

from collections.abc import Sequence

from metatrail.algorithms.core import Episodes, State, Weights
from metatrail.algorithms.episodic.ensemble import all_bodies
from metatrail.algorithms.networks import Network
from metatrail.algorithms.weights import is_of_body, per_task, stack


def mean_statistics(network: Network, state: State, batches: Sequence[Episodes]) -> Weights:
    """The images must not be augmented: jitter blurs them, which cost 2 points on CIFAR-FS."""
    bodies = all_bodies(state)
    found = [network.statistics(bodies, each.whole().inputs.flatten(0, 1)) for each in batches]
    return {name: values.mean(0) for name, values in stack(found).items()}


def has_fixed_body(learner: object, state: State) -> bool:
    """Whether no support changes its weights, as far as can be told."""
    return has_one_body(state) and not hasattr(learner, "test_steps")


def body_for(state: State, tasks: int) -> Weights:
    """The blocks with any statistics, which `Network.embedder` then uses."""
    return per_task(all_bodies(state) | state.get("statistics", {}), tasks)


def has_one_body(state: State) -> bool:
    """True of every few-shot learner here. A user's own may keep its state in any form."""
    return isinstance(state, dict) and any(map(is_of_body, state.get("weights", ())))

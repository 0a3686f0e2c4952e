"""How the gradient-based learners adapt to a task, whose number of outputs may be new."""

from collections.abc import Mapping
from typing import Literal

from metatrail.algorithms.core import Batch, Key, Predictor, Weights
from metatrail.algorithms.gradients import inner_loop
from metatrail.algorithms.networks import Network
from metatrail.algorithms.optimisers import Rates
from metatrail.algorithms.weights import per_task, select, stack, without

Head = Literal["zero", "random", "trained"]
"""How a test task's head starts. The trained one fits only the number of outputs it had."""


def with_test_head(
    network: Network, weights: Weights, support: Batch, head: Head, key: Key
) -> Weights:
    """The weights for each task of `support`, with a head of the right size."""
    tasks, outputs = len(support.inputs), support.outputs
    if head != "trained":
        heads = [network.new_head(key / task, outputs, head) for task in range(tasks)]
        return per_task(weights, tasks) | stack(heads)
    if len(weights.get("head.bias", ())) != outputs:
        raise ValueError(f"There is no trained head with {outputs} outputs.")
    return per_task(weights, tasks)


def adapt_to(
    network: Network, weights: Weights, support: Batch, rate: Rates, steps: int, second_order: bool
) -> Weights:
    """SGD on the support loss, summed over outputs as in MAML's code. Any omega stays as it is.

    With a mean loss, the step of each row of the head would shrink as tasks get wider.
    """
    ways, theta, omega = support.outputs, without(weights, "omega."), select(weights, "omega.")
    summed = {k: v * ways for k, v in rate.items()} if isinstance(rate, Mapping) else rate * ways
    return inner_loop(
        network, theta, support, summed, steps, second_order=second_order, fixed=omega
    )


def adapted_predictor(
    network: Network, weights: Weights, support: Batch, rate: Rates, steps: int
) -> Predictor:
    adapted = adapt_to(network, weights, support, rate, steps, second_order=False)
    return network.predictor(adapted, support.inputs)

"""Several networks that train in turn and answer together: `network.members`.

The state is that of the member whose turn it is, with the others `waiting` in line. So a step
costs what it does for one network, and each member sees other batches.
"""

from collections.abc import Callable

from metatrail.algorithms.core import Key, State, Weights
from metatrail.algorithms.gradients import trainable
from metatrail.algorithms.optimisers import Trainable
from metatrail.algorithms.weights import as_ensemble, without


def new_members(new_weights: Callable[[Key], Weights], key: Key, count: int) -> State:
    keys = [key, *(key / "member" / n for n in range(1, count))]
    return in_line([trainable(new_weights(each)) for each in keys])


def whose_turn(state: State) -> Trainable:
    return Trainable(
        weights=state["weights"], mean=state["mean"], square=state["square"], steps=state["steps"]
    )


def next_turn(state: State, trained: Trainable) -> State:
    """The member that has just `trained` goes to the back."""
    return in_line([*state.get("waiting", []), trained])


def in_line(members: list[Trainable]) -> State:
    first, *waiting = members
    return {**first, "waiting": waiting} if waiting else first


def all_bodies(state: State) -> Weights:
    """As one set of weights, for which a network gives all members' features."""
    members = [state, *state.get("waiting", [])]
    return as_ensemble([without(each["weights"], "classes") for each in members])

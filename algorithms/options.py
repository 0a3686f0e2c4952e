"""Types for a learner's options. They say which values are allowed, and what an option is for."""

import math
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints


class Bounds(NamedTuple):
    low: float
    high: float = math.inf


Rate = Annotated[float, Bounds(0), "rate"]
"""A number that only enters arithmetic, so that one recorded step serves any value."""

Count = Annotated[int, Bounds(1)]
Whole = Annotated[int, Bounds(0)]
Amount = Annotated[float, Bounds(0)]
Share = Annotated[float, Bounds(0, 1)]

Steps = Annotated[int, Bounds(0), "steps"]
"""The length of a loop in an online `learn`. `metatrail check` times a shorter one."""

ReplaySteps = Annotated[Steps, "replay"]
"""One that trains on earlier tasks. An exported model that only adapts sets it to 0."""


def marked(learner: type, mark: str) -> list[str]:
    """The fields whose type has this mark."""
    hints = get_type_hints(learner, include_extras=True)
    return [name for name, hint in hints.items() if mark in getattr(hint, "__metadata__", ())]


def fault_of(learner: type, option: str, value: Any) -> str:
    """What the value should have been; empty if it will do."""
    hint = get_type_hints(learner, include_extras=True)[option]
    if get_origin(hint) is Literal and value not in get_args(hint):
        return f"one of {', '.join(map(str, get_args(hint)))}"
    for low, high in (x for x in getattr(hint, "__metadata__", ()) if isinstance(x, Bounds)):
        if not (low <= value <= high and math.isfinite(value)):
            return f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
    return ""

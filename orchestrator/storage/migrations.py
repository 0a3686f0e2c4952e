"""Learners' options and states as earlier formats stored them, in the form that they have now."""

from typing import Any

from metatrail.orchestrator.storage.schema import LearnerSpec, Options


def current_options(options: Options, fields: set[str]) -> Options:
    """`fields` are those of the learner's class, which may be a user's subclass."""
    is_osml = {"search_moves_graph", "buffer"} <= fields
    return {"buffer": 100_000} | options if is_osml else options  # format 1 replayed all tasks


def current_state(state: Any, learner: LearnerSpec) -> Any:
    if learner.target.endswith("online.osml_plus.OSMLPlus") and "places" in state:  # format 1
        kept = zip(state["places"], state["signatures"], state["classes"], strict=True)
        buffer = [dict(zip(("place", "signature", "classes"), x, strict=True)) for x in kept]
        return {"bodies": state["bodies"], "groups": state["groups"], "buffer": buffer}
    return state

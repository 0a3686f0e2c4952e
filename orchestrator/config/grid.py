"""`-m shots=1,5 network.width=32,64`: the cells of a grid, as Hydra's multirun reads them."""

import math
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from metatrail.orchestrator.config.overrides import (
    DATA_NAMES,
    LISTS,
    VERBATIM,
    full_key,
    parsed,
    several_values,
)
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.storage.schema import GridCell

FLAGS = ("-m", "--multirun")
MOST_CELLS = 500


def cells_of(arguments: Sequence[str]) -> list[GridCell]:
    """Every combination, the last axis changing fastest. Without a flag, the one empty cell."""
    if not any(flag in arguments for flag in FLAGS):
        return [{}]
    typed = (argument.lstrip("+").partition("=") for argument in arguments)
    latest = {full_key(key): (key, text) for key, _, text in typed if text}
    given = {key: values_of(key, text) for key, text in latest.values()}
    axes = {key: list(dict.fromkeys(values)) for key, values in given.items() if values}
    if math.prod(map(len, axes.values())) > MOST_CELLS:
        raise Refusal(
            f"A grid has at most {MOST_CELLS} cells. Run it in parts, or let the search find a "
            "rate, as in learner.maml.space.alpha.values=[0.01,0.1]."
        )
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def values_of(key: str, text: str) -> list[str]:
    """None of them unless the argument is an axis."""
    if key == "learners":
        if "],[" in text:
            raise Refusal("Every cell of a grid runs all the learners. Give them as one list.")
        return []
    if full_key(key) in VERBATIM | DATA_NAMES:
        is_one = text[0] in "['" or "://" in text or Path(text).expanduser().exists()
        return [] if is_one or "," not in text else text.split(",")
    override = parsed(OverridesParser.create(), key, text)
    if not override.is_sweep_override():
        return []
    if not override.is_discrete_sweep():
        raise Refusal(f"{key}={text} is no list of values. Write them out, as in {key}=1,2.")
    values = list(islice(override.sweep_string_iterator(), MOST_CELLS + 1))
    if not values:
        raise Refusal(f"{key}={text} has no values.")
    if key.endswith(LISTS) and not values[0].startswith(("[", "null")):
        raise several_values(key, text)
    return [value.lower() if value in ("True", "False") else value for value in values]

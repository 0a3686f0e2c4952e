"""Which keys a user may set, and what to say of the others."""

import re
from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from metatrail.datasets.specs import DataSpec, Reading
from metatrail.orchestrator.config import learners
from metatrail.orchestrator.config.layers import GROUPS, Layer, choices
from metatrail.orchestrator.config.overrides import (
    COMMAND_LINE,
    SHORT_FORMS,
    flatten,
    interpolated,
    nest,
    parse,
)
from metatrail.orchestrator.config.schema import Running, Search, validated
from metatrail.orchestrator.errors import Refusal, nearest
from metatrail.orchestrator.storage.schema import FewShotTraining, NetworkSpec, OnlineTraining

COMMAND_WIDE = {*GROUPS, "learners", *Running.model_fields}
ONLY_IN_FILES = r"about|defaults|pretraining|data\.source|when\.|learner\.[^.]+\.(paper|variants)\."
OF_THE_OTHER_KIND = {
    "online": {"data.shots", "data.queries", "data.test_ways", "data.test_shots"},
    "few_shot": {"data.tasks", "data.samples", "data.in_turn"},
}


def sections(kind: str) -> dict[str, type[BaseModel]]:
    training = OnlineTraining if kind == "online" else FewShotTraining
    return {"data": DataSpec, "network": NetworkSpec, "training": training, "search": Search}


def valid_keys(kind: str, entries: Iterable[str]) -> set[str]:
    keys = {f"{name}.{key}" for name, model in sections(kind).items() for key in model.model_fields}
    keys -= {"data.source", "network.blocks", "network.source", *OF_THE_OTHER_KIND[kind]}
    return keys.union(["seeds"], *map(learners.settable_keys, entries))


def refuse_unknown(key: str, valid: set[str], source: str) -> None:
    if key in valid:
        return
    if key.removeprefix("data.") in DataSpec.model_fields and key.startswith("data."):
        raise Refusal(f"{key.removeprefix('data.')} does not apply to this kind of experiment.")
    if key == "network":
        raise Refusal("network is a group of keys. Choose one with network.body=resnet12, say.")
    owner = key.split(".")[1] if key.startswith("learner.") else ""
    if owner in choices("learner") and not any(k.startswith(f"learner.{owner}.") for k in valid):
        raise Refusal(f"{key} is set, but {owner} is not among the learners of this sweep.")
    shown = {k for k in valid if ".space." not in k or "space" in key}
    if same_end := sorted(k for k in shown if k.endswith(f".{key}")):
        raise Refusal(f"Unknown key {key}. Did you mean {' or '.join(same_end[:3])}?")
    shown |= {*COMMAND_WIDE, *SHORT_FORMS, "config"}
    hint = nearest(key, shown)
    listed = "docs/configuration.md lists the keys."
    raise Refusal(f"Unknown key {key} ({source}). {hint if hint.startswith('Did') else listed}")


def refuse_unknown_in_file(file: Layer, kind: str, entries: list[str]) -> None:
    """An experiment may hold settings for learners that this sweep does not run."""
    valid = valid_keys(kind, [*choices("learner"), *entries]) | COMMAND_WIDE
    for values in (file.values, *file.values.get("when", {}).values()):
        for key in (key for key in flatten(values) if not re.match(ONLY_IN_FILES, key)):
            refuse_unknown(key, valid, file.source)


def reading_of(arguments: Sequence[str]) -> Reading:
    """The settings that say how a model's support is read."""
    given, valid = parse(arguments)[COMMAND_LINE], {f"data.{key}" for key in Reading.model_fields}
    for key in given.keys() - valid:
        raise Refusal(f"{key} does not say how images are read. {nearest(key, valid)}")
    return validated(Reading, interpolated(nest(given), {}).get("data", {}), "data.")

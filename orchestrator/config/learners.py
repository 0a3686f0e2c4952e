"""One learner's settings, from its file and the layers above it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from metatrail.orchestrator.config.layers import Layer, check_choice, packaged
from metatrail.orchestrator.config.overrides import Nested, grid_advice, merge
from metatrail.orchestrator.config.own_learner import describe_file, is_file
from metatrail.orchestrator.errors import Refusal, nearest
from metatrail.orchestrator.storage.schema import LearnerSpec, Options, Range

TRAITS = ("_target_", "about", "kind", "sized_by", "replays", "needs_classes", "recipe", "source")
TUNING = ("space", "paper", "annealed", "test_grid", "variants")
"""Every other key in a learner's file is a field of its class."""

TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a word"}


@dataclass(frozen=True)
class LearnerConfig:
    spec: LearnerSpec
    space: dict[str, Range]
    paper: Options
    sized_by: str | None  # the learner whose final graph sets this one's blocks
    replays: bool  # it needs earlier tasks' images to learn another
    needs_classes: bool
    source: str | None  # of the user's own file


def name_of(entry: str) -> str:
    return Path(entry.rpartition(".py")[0]).name if is_file(entry) else entry


def files_of(entry: str) -> list[Layer]:
    """The files that make up a learner, the most general first."""
    if is_file(entry):
        return [Layer(f"{name_of(entry)}.py", describe_file(entry, TUNING))]
    check_choice("learner", entry)
    return packaged(f"learner/{entry}")


def family(entry: str) -> list[str]:
    return [Path(layer.source).stem for layer in files_of(entry)]


def defaults(entry: str) -> Nested:
    return merge(*(layer.values for layer in files_of(entry)))


def lineup(entries: Sequence[str], kind: str) -> list[str]:
    """Those of this kind, with the learners that they are sized by."""
    found: list[str] = []
    for entry in map(str, entries):
        if (traits := defaults(entry))["kind"] in (kind, "any"):
            found += [traits["sized_by"], entry] if "sized_by" in traits else [entry]
    if len(set(map(name_of, found))) < len(set(found)):
        raise Refusal("Two learner files have the same name. Rename one.")
    return list(dict.fromkeys(found))


def options_of(content: Mapping[str, Any]) -> Nested:
    return {key: value for key, value in content.items() if key not in TRAITS + TUNING}


def settable_keys(entry: str) -> list[str]:
    """Every dotted key with which a user can change this learner."""
    options = options_of(defaults(entry))
    parts = ("", *(f".{part}" for part in Range.model_fields))
    keys = [*options, "test_grid", "variants"]
    keys += [f"space.{option}{part}" for option in options for part in parts]
    owners = ["all", *(name for name in family(entry) if not name.startswith("_"))]
    return [f"learner.{owner}.{key}" for owner in owners for key in keys]


def settings_in(layer: Layer, entry: str) -> Nested:
    """What a layer sets for all learners, for this one's parents and for itself, in that order.

    A variant inherits nothing that would undo what makes it the variant.
    """
    sections, content, own = layer.values.get("learner", {}), defaults(entry), files_of(entry)[-1]
    everyone = {key: value for key, value in sections.get("all", {}).items() if key in content}
    bounds = sections.get("all", {}).get("space", {})
    everyone["space"] = {option: bounds[option] for option in bounds if option in content}
    *parents, name = family(entry)
    inherited = merge(everyone, *(sections.get(parent, {}) for parent in parents))
    if "_target_" not in own.values:
        inherited = _apart_from(inherited, own.values)
    return merge(inherited, sections.get(name, {}))


def _apart_from(settings: Nested, taken: Nested) -> Nested:
    kept = {key: value for key, value in settings.items() if key not in taken}
    shared = (key for key in settings.keys() & taken.keys() if isinstance(taken[key], dict))
    return kept | {key: _apart_from(settings[key], taken[key]) for key in shared}


def layers_of(entry: str, above: Sequence[Layer]) -> Iterator[Layer]:
    """The learner's files and then the layers above them, as settings under its own name."""
    own = [(layer.source, layer.values) for layer in files_of(entry)]
    for source, values in own + [(layer.source, settings_in(layer, entry)) for layer in above]:
        settings = {key: value for key, value in values.items() if key not in TRAITS}
        yield Layer(source, {"learner": {name_of(entry): settings}})


def resolve(
    entry: str, tree: Nested, layers: Sequence[Layer], users: Sequence[Layer]
) -> LearnerConfig:
    """`tree` has the merged settings by learner. A rate that `users` set is no longer searched."""
    name, traits = name_of(entry), defaults(entry)
    content, typed = tree[name], merge(*(settings_in(layer, entry) for layer in users))
    options = {
        option: checked(f"learner.{name}.{option}", content[option], default)
        for option, default in options_of(traits).items()
    }
    respaced = typed.get("space") or {}
    fixed = options_of(typed).keys() - respaced.keys()
    space = {option: x for option, x in (content["space"] or {}).items() if option not in fixed}
    # Values that the user lists replace the bounds.
    space |= {option: x for option, x in respaced.items() if isinstance(x, dict) and "values" in x}
    grid = [
        {option: value for option, value in choice.items() if option not in fixed}
        for choice in content.get("test_grid") or []
    ]
    variants = {
        label: departure
        for label, departure in (content.get("variants") or {}).items()
        if not (departure and fixed >= set(departure) and departure.items() <= options.items())
    }
    try:
        spec = LearnerSpec(
            name=name,
            target=traits["_target_"],
            options=options,
            annealed=content.get("annealed", []),
            test_grid=grid,
            variants=variants,
        )
    except ValidationError as error:
        raise Refusal(f"learner.{name}: {error.errors()[0]['msg']}.") from None
    for used in (spec.annealed, space, content.get("paper", {}), *grid, *variants.values()):
        for option in set(used) - set(options):
            raise Refusal(f"{name} has no option {option}. {nearest(option, options)}")
    found = LearnerConfig(
        spec=spec,
        space={
            option: checked_range(f"learner.{name}.space.{option}", bounds, options[option])
            for option, bounds in space.items()
            if bounds is not None
        },
        paper=content.get("paper", {}),
        sized_by=traits.get("sized_by"),
        replays=traits.get("replays", False),
        needs_classes=traits.get("needs_classes", False),
        source=traits.get("source"),
    )
    changes = (settings_in(layer, entry) for layer in layers if layer.is_users)
    if found.source or any(each not in ({}, {"space": {}}) for each in changes):
        check_bounds(found)  # which imports PyTorch, and so is spared where nothing has changed
    return found


def checked(key: str, value: Any, default: Any) -> Any:
    """A value of the default's type."""
    if isinstance(default, float) and type(value) is int:
        value = float(value)
    if type(value) is not type(default) or (type(value) is float and math.isnan(value)):
        wanted = TYPE_NAMES.get(type(default))
        raise Refusal(f"{key} must be {wanted}, not {value!r}.{grid_advice(key, value)}")
    return value


def checked_range(key: str, bounds: Any, default: Any) -> Range:
    usage = f"{key} needs either low and high, with 0 < low < high, or values=[...]."
    try:
        found = Range.model_validate(bounds, strict=True)
    except ValidationError:
        raise Refusal(usage) from None
    if found.values and found.low is None and found.high is None:
        return Range(values=[checked(key, value, default) for value in found.values])
    if found.values is not None or found.low is None or found.high is None:
        raise Refusal(usage)
    numeric = type(default) in (int, float) and math.isfinite(found.high)
    if not (numeric and found.low < found.high and (found.low > 0 or not found.log)):
        raise Refusal(usage)
    return found


def check_bounds(learner: LearnerConfig) -> None:
    """Hold every value that a trial could get against the type of its field."""
    from metatrail.algorithms.options import fault_of
    from metatrail.orchestrator.trial.build import learner_class

    spec = learner.spec
    settings = [spec.options, *spec.test_grid, *spec.variants.values()]
    for option, at in learner.space.items():
        settings += [{option: x} for x in at.values or (at.low, at.high) if x is not None]
    for option, value in (item for each in settings for item in each.items()):
        if fault := fault_of(learner_class(spec.target, learner.source), option, value):
            raise Refusal(f"learner.{spec.name}.{option} must be {fault}, not {value}.")

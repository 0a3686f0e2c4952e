"""Which learners there are, and one learner's settings from its file and the layers above it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from metatrail.orchestrator.errors import Refusal, nearest
from metatrail.orchestrator.overrides import merge
from metatrail.orchestrator.records import LearnerSpec, Options, Range

FOLDER = files("metatrail.configs") / "learner"
TRAITS = (
    "_target_",
    "about",
    "kind",
    "extends",
    "sized_by",
    "replays",
    "needs_classes",
    "recipe",
    "source",
)
TUNING = ("space", "paper", "annealed", "test_grid", "variants")
"""Every other key in a learner's file is a field of its class."""

MAY_BE_ZERO = {
    "margin",
    "prior_weight",
    "warm_up",
    "cool_down",
    "test_steps",
    "search_steps",
    "focus",
    "sharing",
}

Layer = Mapping[str, Mapping[str, Any]]
"""The `learner` section of an experiment, a budget or a command: by name, or under `all`."""


@dataclass(frozen=True)
class LearnerConfig:
    spec: LearnerSpec
    space: dict[str, Range]
    paper: Options
    sized_by: str | None  # the learner whose final graph sets this one's blocks
    replays: bool  # an export has to carry the buffer's images
    needs_classes: bool
    source: str | None  # of the user's own file


def names() -> list[str]:
    stems = (entry.name.removesuffix(".yaml") for entry in FOLDER.iterdir())
    return sorted(stem for stem in stems if not stem.startswith("_"))


def name_of(entry: str) -> str:
    return Path(entry.rpartition(".py")[0]).name if is_file(entry) else entry


def is_file(entry: str) -> bool:
    return re.search(r"\.py(:\w+)?$", entry) is not None


def lineage(entry: str) -> list[tuple[str, dict[str, Any]]]:
    """The files that make up a learner, by name, the most general first."""
    if is_file(entry):
        return [(name_of(entry), describe_file(entry))]
    if not entry.startswith("_") and entry not in names():
        raise Refusal(f"No learner is called {entry}. {nearest(entry, names())}")
    content = read(entry)
    return [*(lineage(content["extends"]) if "extends" in content else []), (entry, content)]


@cache
def read(name: str) -> dict[str, Any]:
    content: dict[str, Any] = yaml.safe_load((FOLDER / f"{name}.yaml").read_text("utf-8"))
    return content


def defaults(entry: str) -> dict[str, Any]:
    return merge(*(content for _, content in lineage(entry)))


def options_of(content: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key not in TRAITS + TUNING}


def describe_file(entry: str) -> dict[str, Any]:
    """A user's learner: its fields are options, and `space` and the like are class attributes."""
    from metatrail.orchestrator.assembly import PROVIDED, run_source

    stem, _, wanted = entry.rpartition(".py")
    path = Path(f"{stem}.py").expanduser()
    if path.stem in [*names(), "all"] or not re.fullmatch(r"\w[\w-]*", path.stem):
        raise Refusal(f"Rename {path}: a learner's file needs a plain name that is not taken.")
    try:
        source = path.read_text("utf-8-sig")
        module = run_source(source, path.name)
    except Exception as error:
        raise Refusal(f"Cannot load {path}: {type(error).__name__}: {error}") from None
    found = [
        value
        for name, value in vars(module).items()
        if isinstance(value, type)
        and is_dataclass(value)
        and value.__module__ == module.__name__
        and all(hasattr(value, method) for method in ("init", "learn", "adapt"))
        and wanted in ("", f":{name}")
    ]
    if len(found) != 1:
        raise Refusal(
            f"{path} must define one frozen dataclass with init, learn and adapt, and it has "
            f"{len(found)}. To pick one of several, write {path}:CLASS."
        )
    (learner,) = found
    own = {field.name: field.default for field in fields(learner) if field.name not in PROVIDED}
    if unset := [name for name, default in own.items() if default is MISSING]:
        raise Refusal(f"{path}: give {', '.join(unset)} a default value.")
    online = any(field.name == "setup" for field in fields(learner))
    declared = (key for key in (*TUNING, "kind", "needs_classes") if hasattr(learner, key))
    return {
        "_target_": f"{path.name}:{learner.__name__}",
        "kind": "online" if online else "few_shot",
        "replays": online,
        "source": source,
        **own,
        **{key: getattr(learner, key) for key in declared},
    }


def settable_keys(entry: str) -> list[str]:
    """Every dotted key with which a user can change this learner."""
    options = options_of(defaults(entry))
    parts = ("", *(f".{part}" for part in Range.model_fields))
    keys = [*options, "test_grid", "variants"]
    keys += [f"space.{option}{part}" for option in options for part in parts]
    owners = ["all", *(name for name, _ in lineage(entry) if not name.startswith("_"))]
    return [f"learner.{owner}.{key}" for owner in owners for key in keys]


def resolve(entry: str, layers: Sequence[Layer], user: Layer) -> LearnerConfig:
    """A variant inherits what is set for its parent, apart from what makes it the variant."""
    family, name = lineage(entry), name_of(entry)
    content = defaults(entry)
    options, identity = options_of(content), family[-1][1]
    identity = {} if "_target_" in identity else identity

    def settings(layer: Layer) -> dict[str, Any]:
        everyone = {
            key: value
            for key, value in layer.get("all", {}).items()
            if key in options or (key in TUNING and (key in content or key == "space"))
        }
        bounds = everyone.get("space", {})
        everyone["space"] = {option: bounds[option] for option in bounds if option in options}
        inherited = merge(everyone, *(layer.get(member, {}) for member, _ in family[:-1]))
        return merge(inherited, identity, layer.get(name, {}))

    content, chosen = merge(content, *map(settings, layers)), settings(user)
    space = merge(content.get("space") or {}, chosen.get("space") or {})
    for option, change in (chosen.get("space") or {}).items():
        if isinstance(change, Mapping) and "values" in change:
            space[option] = change  # listed values replace the bounds
    fixed = options_of(chosen).keys() - (chosen.get("space") or {}).keys()
    content = merge(content, chosen)
    for option, default in options.items():
        options[option] = checked(f"learner.{name}.{option}", content[option], default)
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
            target=content["_target_"],
            options=options,
            annealed=content.get("annealed", []),
            test_grid=grid,
            variants=variants,
        )
    except ValidationError as error:
        raise Refusal(f"learner.{name}: {error.errors()[0]['msg']}.") from None
    for used in (spec.annealed, content.get("paper", {}), *grid, *variants.values()):
        for option in set(used) - set(options):
            raise Refusal(f"{name} has no option {option}. {nearest(option, options)}")
    return LearnerConfig(
        spec=spec,
        space={
            option: checked_range(name, option, bounds, options)
            for option, bounds in space.items()
            if bounds is not None and option not in fixed
        },
        paper=content.get("paper", {}),
        sized_by=content.get("sized_by"),
        replays=content.get("replays", False),
        needs_classes=content.get("needs_classes", False),
        source=content.get("source"),
    )


def checked(key: str, value: Any, default: Any) -> Any:
    """A value of the default's type and, where the default is positive, of its sign."""
    if isinstance(default, float) and type(value) is int:
        value = float(value)
    if type(value) is not type(default):
        kinds = {bool: "true or false", int: "a whole number", float: "a number", str: "a word"}
        raise Refusal(f"{key} must be {kinds.get(type(default))}, not {value!r}.")
    if isinstance(value, bool | str) or default < 0:
        return value
    zero_is_fine = default == 0 or key.rpartition(".")[2] in MAY_BE_ZERO
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero_is_fine):
        raise Refusal(f"{key} must be {'0 or more' if zero_is_fine else 'above 0'}, not {value}.")
    return value


def checked_range(name: str, option: str, bounds: Any, options: Options) -> Range:
    key = f"learner.{name}.space.{option}"
    if option not in options:
        raise Refusal(f"{name} has no option {option} to search. {nearest(option, options)}")
    usage = f"{key} needs either low and high, with 0 < low < high, or values=[...]."
    try:
        found = Range.model_validate(bounds, strict=True)
    except ValidationError:
        raise Refusal(usage) from None
    if found.values and found.low is None and found.high is None:
        values = [checked(f"{key}.{option}", value, options[option]) for value in found.values]
        return Range(values=values)
    if found.values is not None or found.low is None or found.high is None:
        raise Refusal(usage)
    numeric = type(options[option]) in (int, float) and math.isfinite(found.high)
    if not (numeric and found.low < found.high and (found.low > 0 or not found.log)):
        raise Refusal(usage)
    return found

"""From arguments to a checked config. Quick, since it imports neither PyTorch nor Ray."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, ValidationError

from metatrail.datasets.cache import default_cache
from metatrail.datasets.specs import DataSpec, Kind
from metatrail.orchestrator import joining, roster
from metatrail.orchestrator.errors import Refusal, nearest
from metatrail.orchestrator.overrides import (
    SHORT_FORMS,
    Flat,
    merge,
    nest,
    parse,
    without_credentials,
)
from metatrail.orchestrator.records import FewShotTraining, NetworkSpec, OnlineTraining
from metatrail.orchestrator.roster import LearnerConfig
from metatrail.orchestrator.tracking_uri import chosen_uri

MOST_TRIALS, MOST_SEEDS = 10_000, 1_000
GROUPS = {"experiment": "demo", "budget": "quick", "search": "sobol"}
TRAINING: dict[str, type[OnlineTraining | FewShotTraining]] = {
    "online": OnlineTraining,
    "few_shot": FewShotTraining,
}
Share = Annotated[float, Field(gt=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Search(Section):
    method: Literal["sobol", "grid", "optuna"]
    trials: Annotated[int, Field(ge=1, le=MOST_TRIALS)] | None  # None: the whole grid
    rungs: list[Share]
    keep: Annotated[float, Field(gt=0, le=1)]
    points: Annotated[int, Field(ge=2, le=100)]


class Repeats(Section):
    seeds: Annotated[int, Field(ge=1, le=MOST_SEEDS)]


class Recipe(Section):
    recipe: Literal["plain", "modern"]


class Running(Section):
    """Where and how a sweep runs. Nothing here changes a result."""

    out: str | None = None
    data_root: str | None = None
    images: str | None = None
    cache: str | None = None
    tracking_uri: str | None = None
    gpus_per_trial: Annotated[float, Field(ge=0, le=1)] | None = None
    workers: Annotated[int, Field(ge=1)] | None = None
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30.0
    stall_seconds: PositiveFloat = 1800.0
    wait_seconds: PositiveFloat = 900.0
    retries: NonNegativeInt = 2
    on_code_change: Literal["stop", "keep", "redo"] = "stop"


@dataclass(frozen=True)
class ExperimentConfig:
    name: str
    kind: Kind
    note: str
    data: DataSpec
    network: NetworkSpec
    training: OnlineTraining | FewShotTraining
    search: Search
    seeds: int
    learners: list[LearnerConfig]
    modern: bool  # the recipe
    most_tasks: int | None  # the budget's limit on a stream whose length nobody has set
    pretraining: "ExperimentConfig | None" = None


@dataclass(frozen=True)
class Config:
    name: str
    budget: str
    overrides: list[str]  # as typed, without credentials
    running: Running
    experiments: list[ExperimentConfig]

    @property
    def out(self) -> str:
        """A folder, or an address in S3."""
        given = self.running.out or f"runs/{self.name}"
        return given if "://" in given else str(joining.lasting_folder() / Path(given).expanduser())

    @property
    def cache(self) -> Path:
        return Path(self.running.cache or default_cache()).expanduser().resolve()


def choices(group: str) -> list[str]:
    stems = (
        path.name.removesuffix(".yaml") for path in (files("metatrail.configs") / group).iterdir()
    )
    return sorted(stem for stem in stems if not stem.startswith("_"))


def experiment_file(name: str) -> dict[str, Any]:
    path = files("metatrail.configs") / "experiment" / f"{name}.yaml"
    content: dict[str, Any] = yaml.safe_load(path.read_text("utf-8"))
    return content


def load(arguments: Sequence[str]) -> Config:
    given = joining.defaults() | parse(arguments)
    groups = {group: str(given.pop(group, default)) for group, default in GROUPS.items()}
    for group, choice in groups.items():
        if choice not in choices(group):
            raise Refusal(f"No {group} is called {choice}. {nearest(choice, choices(group))}")
    where = {key: given.pop(key) for key in Running.model_fields if key in given}
    where["tracking_uri"] = chosen_uri(where)
    running, entries = validated(Running, where, ""), given.pop("learners", None)
    name = groups["experiment"]
    parts = {
        part: composed(groups | {"experiment": part})
        for part in experiment_file(name).get("parts", [name])
    }
    lineups = {part: lineup(content, entries) for part, content in parts.items()}
    for entry in set(entries or ()).difference(*lineups.values()):
        kind = roster.defaults(entry)["kind"]
        raise Refusal(
            f"{entry} is for {kind} experiments, and {name} is not. See `metatrail list`."
        )
    keys = {part: valid_keys(parts[part], lineups[part]) for part in parts if lineups[part]}
    if not keys:
        raise Refusal("learners names no learner. See `metatrail list`.")
    for key in given:
        refuse_unknown(key, set().union(*keys.values()))
    experiments = []
    for part, valid in keys.items():
        own = {key: value for key, value in given.items() if key in valid}
        found = experiment(part, parts[part], lineups[part], own, groups["budget"])
        if stage := parts[part]["pretraining"]:
            found = replace(found, pretraining=pretraining(stage, found, groups))
        experiments.append(found)
    typed = [argument.partition("=") for argument in arguments]
    shown = [f"{key}={without_credentials(value)}" for key, _, value in typed]
    return Config(name, groups["budget"], shown, running, experiments)


def composed(groups: dict[str, str]) -> dict[str, Any]:
    with initialize_config_module("metatrail.configs", version_base="1.3"):
        found = compose("config", [f"{group}={choice}" for group, choice in groups.items()])
    content: dict[str, Any] = OmegaConf.to_container(found)  # type: ignore[assignment]
    return content


def lineup(content: dict[str, Any], entries: list[str] | None) -> list[str]:
    """The learners of this experiment's kind, with those that they are sized by."""
    chosen: list[str] = []
    for entry in map(str, content["learners"] if entries is None else entries):
        found = roster.defaults(entry)
        if found["kind"] == content["kind"]:
            chosen += [found["sized_by"], entry] if "sized_by" in found else [entry]
    chosen = list(dict.fromkeys(chosen))
    if len({roster.name_of(entry) for entry in chosen}) < len(chosen):
        raise Refusal("Two learner files have the same name. Rename one.")
    return chosen


def valid_keys(content: dict[str, Any], entries: list[str]) -> set[str]:
    online = content["kind"] == "online"
    others = {"shots", "queries", "test_ways", "test_shots"} if online else {"tasks", "samples"}
    sections: dict[str, Iterable[str]] = {
        "data": DataSpec.model_fields.keys() - others - {"source"},
        "network": NetworkSpec.model_fields.keys() - {"blocks"},
        "training": TRAINING[content["kind"]].model_fields,
        "search": Search.model_fields,
    }
    keys = {f"{section}.{key}" for section, names in sections.items() for key in names}
    return keys.union(["seeds", "recipe"], *map(roster.settable_keys, entries))


def refuse_unknown(key: str, valid: set[str]) -> None:
    if key in valid:
        return
    if key.removeprefix("data.") in DataSpec.model_fields and key.startswith("data."):
        raise Refusal(f"{key.removeprefix('data.')} does not apply to this kind of experiment.")
    owner = key.split(".")[1] if key.startswith("learner.") else ""
    if owner in roster.names() and not any(k.startswith(f"learner.{owner}.") for k in valid):
        raise Refusal(f"{key} is set, but {owner} is not among the learners of this sweep.")
    shown = {k for k in valid if ".space." not in k or "space" in key}
    if same_end := sorted(k for k in shown if k.endswith(f".{key}")):
        raise Refusal(f"Unknown key {key}. Did you mean {' or '.join(same_end[:3])}?")
    shown |= {*GROUPS, *Running.model_fields, *SHORT_FORMS, "learners", "config"}
    hint = nearest(key, shown)
    listed = "docs/configuration.md lists the keys."
    raise Refusal(f"Unknown key {key}. {hint if hint.startswith('Did') else listed}")


def experiment(
    name: str, content: dict[str, Any], entries: list[str], given: Flat, budget: str
) -> ExperimentConfig:
    kind, user = content["kind"], nest(given)
    asked = validated(DataSpec, merge(content["data"], user.get("data", {})), "data.")
    few_samples = content.get("with_few_samples", {})
    # One learner that asks for the modern recipe brings it to all, so that they compare fairly.
    wanted = any(roster.defaults(entry).get("recipe") == "modern" for entry in entries)
    recipe = {"recipe": given.get("recipe", "modern" if wanted else "plain")}
    on_pixels = not asked.backbone and asked.source != "regression"
    modern = validated(Recipe, recipe, "").recipe == "modern" and on_pixels
    layers = [
        content,
        few_samples if asked.samples and asked.samples <= few_samples.get("up_to", 0) else {},
        content.get("with_modern_recipe", {}) if modern else {},
        content.get("with_backbone", {}) if asked.backbone else {},
        content["budget"][kind],
        content["at_budget"].get(budget, {}),
    ]
    merged = merge(*layers, user)
    search = validated(Search, merged["search"], "search.")
    if search.trials is None and search.method != "grid":
        raise Refusal("search.trials=null stands for a whole grid, so it needs search=grid.")
    sections = [layer.get("learner", {}) for layer in layers]
    learners = [roster.resolve(entry, sections, user.get("learner", {})) for entry in entries]
    data = validated(DataSpec, merged["data"], "data.")
    for learner in learners:
        if learner.needs_classes and data.source == "regression":
            raise Refusal(
                f"{learner.spec.name} builds a prototype for each class, and regression has no "
                "classes. Leave it out of learners=."
            )
    return ExperimentConfig(
        name=name,
        kind=kind,
        note=content["budget"]["note"],
        data=data,
        network=validated(NetworkSpec, merged["network"], "network."),
        training=validated(TRAINING[kind], merged["training"], "training."),
        search=search,
        seeds=validated(Repeats, {"seeds": merged["seeds"]}, "").seeds,
        learners=learners,
        modern=modern,
        most_tasks=None if data.tasks else merged.get("most_tasks"),
    )


def pretraining(name: str, main: ExperimentConfig, groups: dict[str, str]) -> ExperimentConfig:
    """Plain classification of another data set, with the main experiment's network and images."""
    content = composed(groups | {"experiment": name})
    given = {"data.size": main.data.size, "data.backbone": main.data.backbone}
    stage = experiment(name, content, ["finetune"], given, groups["budget"])
    return replace(stage, network=main.network)


Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], values: dict[str, Any], prefix: str) -> Model:
    try:
        return model.model_validate(values, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        key = f"{prefix}{first['loc'][0]}"
        problem = first["msg"].replace("Input should", "should")
        raise Refusal(f"{key} {problem}, not {first['input']!r}.") from None

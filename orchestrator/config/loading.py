"""From arguments to a checked config. Later layers win:

defaults and each learner's file, the experiment, the recipe, the budget, and then the user's.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from metatrail.orchestrator.config import learners
from metatrail.orchestrator.config.cluster_defaults import cluster_defaults
from metatrail.orchestrator.config.keys import (
    COMMAND_WIDE,
    GROUPS,
    refuse_unknown,
    refuse_unknown_in_file,
    sections,
    valid_keys,
)
from metatrail.orchestrator.config.layers import (
    Layer,
    check_choice,
    chosen,
    composed,
    is_file,
    lineage,
    merged,
    with_conditions,
)
from metatrail.orchestrator.config.overrides import (
    COMMAND_LINE,
    Flat,
    Nested,
    flatten,
    interpolated,
    merge,
    nest,
    parse,
    without_credentials,
)
from metatrail.orchestrator.config.schema import (
    Config,
    ExperimentConfig,
    Repeats,
    Running,
    Setting,
    validated,
)
from metatrail.orchestrator.config.tracking_uri import (
    absolute_uri,
    from_environment,
    is_database_in,
)
from metatrail.orchestrator.errors import Refusal

Groups = dict[str, str]


def load(arguments: Sequence[str]) -> Config:
    given = {"environment": from_environment(), **cluster_defaults(), **parse(arguments)}
    wide, sources = command_wide(given)
    groups = {group: str(wide.pop(group)) for group in GROUPS if group in wide}
    for group, choice in groups.items():
        if not is_file(choice) or group != "experiment":
            check_choice(group, choice)
    entries, files = wide.pop("learners", None), composed(groups)
    names = {group: chosen(files, group) for group in ("experiment", "budget")}
    wide |= interpolated({key: wide[key] for key in wide if sources[key] != COMMAND_LINE}, names)
    running = validated(
        Running, wide | {"tracking_uri": absolute_uri(wide.get("tracking_uri"))}, ""
    )

    parts = parts_of(groups, entries)
    valid = [valid_keys(kind, lineup) for _, kind, lineup in parts]
    for source, flat in given.items():
        for key in flat.keys() - COMMAND_WIDE:
            refuse_unknown(key, set().union(*valid), source)
    for file in (file for file in files if file.is_users):
        refuse_unknown_in_file(file, *parts[0][1:])
    experiments = []
    for (part, _, lineup), keys in zip(parts, valid, strict=True):
        own = {
            source: {k: x for k, x in flat.items() if k in keys} for source, flat in given.items()
        }
        users = [Layer(source, nest(flat), is_users=True) for source, flat in own.items()]
        experiments.append(experiment(part, lineup, users))
    typed = (argument.partition("=") for argument in arguments)
    shown = [f"{key}={without_credentials(value)}" for key, _, value in typed]
    config = Config(names["experiment"], names["budget"], shown, running, sources, experiments)
    if is_database_in(running.tracking_uri, config.out):
        return replace(config, running=running.model_copy(update={"tracking_uri": None}))
    return config


def command_wide(given: dict[str, Flat]) -> tuple[Flat, dict[str, str]]:
    """The values that are no one experiment's, and their sources. A user's experiment has some."""
    file = str(merge(*given.values()).get("experiment"))
    own = [x for x in composed({"experiment": file}) if x.is_users] if is_file(file) else []
    wide, sources = {}, {}
    for source, values in [*((each.source, each.values) for each in own), *given.items()]:
        for key in COMMAND_WIDE.intersection(values):
            wide[key], sources[key] = values[key], source
    return wide, sources


def parts_of(groups: Groups, entries: list[str] | None) -> list[tuple[Groups, str, list[str]]]:
    """Each experiment that has learners, with its kind and those learners."""
    files, parts = composed(groups), []
    several = not any(file.is_users for file in files) and merged(files).get("parts")
    for part in [groups | {"experiment": name} for name in several] if several else [groups]:
        content = merged(composed(part))
        if "kind" not in content or "source" not in content.get("data", {}):
            raise Refusal(
                f"{groups['experiment']} has to extend one experiment that has data, as in "
                "`defaults: [omniglot]`. See `metatrail list`."
            )
        wanted = content["learners"] if entries is None else entries
        if lineup := learners.lineup(wanted, content["kind"]):
            parts.append((part, content["kind"], lineup))
    for entry in set(entries or ()).difference(*(lineup for *_, lineup in parts)):
        kind, name = learners.defaults(entry)["kind"], chosen(files, "experiment")
        raise Refusal(
            f"{entry} is for {kind} experiments, and {name} is not. See `metatrail list`."
        )
    if not parts:
        raise Refusal("learners names no learner. See `metatrail list`.")
    return parts


def recipe_for(files: list[Layer], entries: list[str], data: Nested) -> tuple[str, str]:
    """The recipe, and why if a learner has brought it."""
    if data.get("backbone"):
        return "_backbone", ""
    if data["source"] == "regression":
        return "plain", ""
    asking = [each for each in entries if learners.defaults(each).get("recipe") == "modern"]
    if chosen(files, "recipe") or not asking:
        return chosen(files, "recipe") or "plain", ""
    # One learner that asks for the modern recipe brings it to all, so that they compare fairly.
    return "modern", f" (for every learner, as {asking[0]} asks; recipe=plain declines)"


def experiment(groups: Groups, entries: list[str], users: list[Layer]) -> ExperimentConfig:
    files = composed(groups)
    asked = merged([*files, *users])
    kind, name = asked["kind"], chosen(files, "experiment")
    recipe, why = recipe_for(files, entries, asked["data"])
    files = composed(groups | {"recipe": recipe})
    samples = asked["data"].get("samples")
    facts: dict[str, set[Any]] = {group: set(lineage(files, group)) for group in GROUPS}
    facts |= {"kind": {kind}, "samples": {samples} if isinstance(samples, int) else set()}
    layers = [each for each in (*with_conditions(files, facts), *users) if each.values]

    models = sections(kind)
    defaults = {
        section: {key: x.default for key, x in model.model_fields.items() if not x.is_required()}
        for section, model in models.items()
    }
    general = [Layer("default", defaults)]
    general += [each._replace(values=each.values | {"learner": {}}) for each in layers]
    for entry in entries:
        general += learners.layers_of(entry, layers)
    names = {"experiment": name, "budget": chosen(files, "budget"), "recipe": recipe}
    tree = interpolated(merged(general), names)
    sources = {key: layer.source for layer in general for key in flatten(layer.values)}

    checked: dict[str, Any] = {key: validated(x, tree[key], f"{key}.") for key, x in models.items()}
    if checked["search"].trials is None and checked["search"].method != "grid":
        raise Refusal("search.trials=null stands for a whole grid, so it needs search=grid.")
    configs = [learners.resolve(entry, tree["learner"], layers, users) for entry in entries]
    for learner in configs:
        if learner.needs_classes and checked["data"].source == "regression":
            raise Refusal(
                f"{learner.spec.name} builds a prototype for each class, and regression has no "
                "classes. Leave it out of learners=."
            )
    found = ExperimentConfig(
        name=name,
        kind=kind,
        note=tree["note"],
        seeds=validated(Repeats, {"seeds": tree["seeds"]}, "").seeds,
        learners=configs,
        recipe=recipe,
        settings={key: Setting(x, sources.get(key, "")) for key, x in flatten(tree).items()},
        layers=[each.source + why * (each.source == "recipe/modern") for each in layers],
        most_tasks=None if checked["data"].tasks else tree.get("most_tasks"),
        **checked,
    )
    return replace(found, pretraining=pretraining(tree["pretraining"], found, groups))


def pretraining(
    name: str | None, main: ExperimentConfig, groups: Groups
) -> ExperimentConfig | None:
    """Plain classification of another data set, with the main experiment's network and images."""
    if name is None:
        return None
    check_choice("experiment", name)
    images = Layer(main.name, {"data": {"size": main.data.size, "backbone": main.data.backbone}})
    stage = experiment(groups | {"experiment": name, "recipe": "plain"}, ["finetune"], [images])
    return replace(stage, network=main.network)

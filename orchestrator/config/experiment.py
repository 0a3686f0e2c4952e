"""One experiment's settings. Later layers win:

defaults and each learner's file, the experiment, the recipe, the budget, and then the user's.
"""

from dataclasses import replace
from typing import Any

from metatrail.orchestrator.config import learners
from metatrail.orchestrator.config.body import with_body
from metatrail.orchestrator.config.keys import sections
from metatrail.orchestrator.config.layers import (
    GROUPS,
    Layer,
    check_choice,
    chosen,
    composed,
    lineage,
    merged,
    with_conditions,
)
from metatrail.orchestrator.config.overrides import Nested, flatten, interpolated
from metatrail.orchestrator.config.schema import ExperimentConfig, Repeats, Setting, validated
from metatrail.orchestrator.errors import Refusal

Groups = dict[str, str]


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
    facts["body"] = {asked["network"].get("body", "conv")}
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
    own = {key for layer in layers if layer.is_users for key in flatten(layer.values)}
    checked["network"] = with_body(checked["network"], checked["data"], own)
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
        stem=name,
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

"""From arguments to a checked config."""

from collections.abc import Sequence
from dataclasses import replace

from metatrail.orchestrator.config import grid, learners
from metatrail.orchestrator.config.cluster_defaults import cluster_defaults
from metatrail.orchestrator.config.experiment import Groups, experiment
from metatrail.orchestrator.config.keys import (
    COMMAND_WIDE,
    refuse_unknown,
    refuse_unknown_in_file,
    valid_keys,
)
from metatrail.orchestrator.config.layers import (
    GROUPS,
    Layer,
    check_choice,
    chosen,
    composed,
    is_file,
    merged,
)
from metatrail.orchestrator.config.overrides import (
    COMMAND_LINE,
    Flat,
    flatten,
    full_key,
    interpolated,
    merge,
    nest,
    parse,
    without_credentials,
)
from metatrail.orchestrator.config.schema import Config, ExperimentConfig, Running, validated
from metatrail.orchestrator.config.tracking_uri import (
    absolute_uri,
    from_environment,
    is_database_in,
)
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.storage.schema import GridCell


def load(arguments: Sequence[str]) -> Config:
    """With `-m` among the arguments, each cell of the grid brings its experiments."""
    settings = [argument for argument in arguments if argument not in grid.FLAGS]
    configs = [load_cell(settings, cell) for cell in grid.cells_of(arguments)]
    for key in Running.model_fields:
        if len({getattr(each.running, key) for each in configs}) > 1:
            raise Refusal(
                f"{key} has one value for a whole sweep, so it cannot be an axis. Run a sweep for "
                "each value, with its own out=, and compare them with `metatrail report A B`."
            )
    typed = (argument.partition("=") for argument in arguments)
    experiments = {each.name: each for config in configs for each in config.experiments}
    return replace(
        configs[0],
        name="-".join(dict.fromkeys(each.name for each in configs)),
        budget=",".join(dict.fromkeys(each.budget for each in configs)),
        overrides=[key + equals + without_credentials(value) for key, equals, value in typed],
        experiments=list(experiments.values()),
    )


def load_cell(arguments: Sequence[str], cell: GridCell) -> Config:
    axes = set(map(full_key, cell))
    arguments = [each for each in arguments if full_key(each.partition("=")[0]) not in axes]
    arguments += [f"{key}={value}" for key, value in cell.items()]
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

    parts = parts_of(groups, entries, merge(*given.values()).get("data.backbone"))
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
        experiments.append(in_cell(experiment(part, lineup, users), cell, keys))
    config = Config(names["experiment"], names["budget"], [], running, sources, experiments)
    if is_database_in(running.tracking_uri, config.out):
        return replace(config, running=running.model_copy(update={"tracking_uri": None}))
    return config


def in_cell(found: ExperimentConfig, cell: GridCell, keys: set[str]) -> ExperimentConfig:
    """Without the axes that only the command's other experiments have, so that it runs once."""
    known = {*keys, *(key.rpartition(".")[0] for key in keys), *GROUPS, "config"}
    own = {key: value for key, value in cell.items() if full_key(key) in known}
    stage = found.pretraining and replace(found.pretraining, grid=own)
    return replace(found, grid=own, pretraining=stage)


def command_wide(given: dict[str, Flat]) -> tuple[Flat, dict[str, str]]:
    """The values that are no one experiment's, and their sources. A user's experiment has some."""
    file = str(merge(*given.values()).get("experiment"))
    own = [x for x in composed({"experiment": file}) if x.is_users] if is_file(file) else []
    flats = {each.source: flatten(each.values) | each.values["defaults"] for each in own}
    wide, sources = {}, {}
    for source, flat in (flats | given).items():
        for key in COMMAND_WIDE.intersection(flat):
            wide[key], sources[key] = flat[key], source
    return wide, sources


def parts_of(
    groups: Groups, entries: list[str] | None, backbone: str | None
) -> list[tuple[Groups, str, list[str]]]:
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
        if entries is None and (backbone or content["data"].get("backbone")):
            wanted = [*wanted, "frozen"]  # so that meta-learning has to earn its place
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

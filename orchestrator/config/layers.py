"""The files that make up a config, in the order in which Hydra's defaults lists give them.

We merge them ourselves, so that each value keeps its source.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode

from metatrail.orchestrator.config.overrides import Nested, grid_advice, merge, nest, read_file
from metatrail.orchestrator.errors import Refusal, nearest

FOLDER = files("metatrail.configs")
GROUPS = ("experiment", "recipe", "budget", "search")
USERS_FILE = "_file"  # the name under which Hydra sees experiment=FILE.yaml


class Layer(NamedTuple):
    source: str  # such as `experiment/omniglot`, a user's file, or `command line`
    values: Nested
    is_users: bool = False


def choices(group: str) -> list[str]:
    stems = (path.name.removesuffix(".yaml") for path in (FOLDER / group).iterdir())
    return sorted(stem for stem in stems if not stem.startswith("_"))


def check_choice(group: str, name: str) -> None:
    if name not in choices(group):
        several = re.findall(r"[\w.-]+", name) if group in GROUPS and "," in name else []
        advice = grid_advice(group, several).strip() or nearest(name, choices(group))
        raise Refusal(f"No {group} is called {name}. {advice}")


def is_file(experiment: str) -> bool:
    return experiment.endswith((".yaml", ".yml"))


def composed(groups: Mapping[str, str]) -> list[Layer]:
    """For these choices. A user's experiment comes late, so that it wins over the recipe."""
    if not is_file(file := groups.get("experiment", "")):
        return packaged("config", *(f"{group}={name}" for group, name in groups.items()))
    own, parents = _with_siblings(Path(file).expanduser(), ())
    ConfigStore.instance().store(USERS_FILE, {"defaults": parents}, "experiment", "_global_")
    chosen = (f"{group}={name}" for group, name in {**groups, "experiment": USERS_FILE}.items())
    try:
        found = packaged.__wrapped__("config", *chosen)
    except (HydraException, ValueError) as error:
        cause = (
            str(error).splitlines()[0].replace(f"experiment/{USERS_FILE}", "defaults").rstrip(".")
        )
        raise Refusal(f"{file}: {cause}. `metatrail list` names the experiments.") from None
    return [*found[:-1], *own, found[-1]]


@cache
def packaged(config: str, *overrides: str) -> list[Layer]:
    with initialize_config_module("metatrail.configs", version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        listed = loader.compute_defaults_list(config, list(overrides), RunMode.RUN).defaults
    paths = (str(each.config_path) for each in listed)
    return [_read(path) for path in paths if not re.match(rf"hydra/|.*/{USERS_FILE}$", path)]


def with_conditions(layers: list[Layer], facts: Mapping[str, set[Any]]) -> Iterator[Layer]:
    """Each file, and right after it those of its `when:` sections that hold."""
    for source, values, is_users in layers:
        yield Layer(source, {key: x for key, x in values.items() if key != "when"}, is_users)
        for condition, section in values.get("when", {}).items():
            test, _, wanted = condition.partition("=")
            name, at_most = test.removesuffix("<"), test.endswith("<") and wanted.isdecimal()
            if name not in facts:
                raise Refusal(f"{source}: `when` cannot test {name}. {nearest(name, facts)}")
            if any(x <= int(wanted) if at_most else str(x) == wanted for x in facts[name]):
                yield Layer(f"{source} when {condition}", section, is_users)


def merged(layers: list[Layer]) -> Nested:
    return merge(*(layer.values for layer in layers))


def lineage(layers: list[Layer], group: str) -> list[str]:
    """The names of the group's files among the layers, the most general first."""
    groups = ("experiment" if x.is_users else x.source.partition("/")[0] for x in layers)
    own = (layer for layer, found in zip(layers, groups, strict=True) if found == group)
    return [re.sub(r"[^\w-]", "_", Path(layer.source).stem) for layer in own]


def chosen(layers: list[Layer], group: str) -> str:
    return next(reversed(lineage(layers, group)), "")


def _read(path: str) -> Layer:
    content = yaml.safe_load(FOLDER.joinpath(f"{path}.yaml").read_text("utf-8")) or {}
    return Layer(path, {key: value for key, value in content.items() if key != "defaults"})


def _with_siblings(path: Path, children: tuple[Path, ...]) -> tuple[list[Layer], list[Any]]:
    """A user's file after those beside it that it extends, and the rest of their defaults lists."""
    content, layers, parents = read_file(path), list[Layer](), list[Any]()
    if not isinstance(listed := content.pop("defaults", []), list):
        raise Refusal(f"{path}: defaults must be a list, such as [omniglot].")
    groups = {group: content.pop(group) for group in GROUPS if group in content}
    for parent in listed:
        sibling = path.with_name(f"{Path(str(parent)).name}.yaml")
        if isinstance(parent, dict):  # such as `override /budget: paper`
            groups |= {key.split("/")[-1].split()[-1]: name for key, name in parent.items()}
        elif sibling.is_file() and sibling not in (path, *children):
            above, theirs = _with_siblings(sibling, (path, *children))
            layers, parents = layers + above, parents + theirs
        elif parent != "_self_":
            parents.append(parent)
    if "experiment" in groups:
        raise Refusal(
            f"{path}: to extend an experiment, write `defaults: [{groups['experiment']}]`."
        )
    own = Layer(str(path), nest(content) | {"defaults": groups}, is_users=True)
    return [*layers, own], parents

"""KEY=VALUE arguments and config files, as one flat mapping from dotted keys to values."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from metatrail.orchestrator.errors import Refusal

Flat = dict[str, Any]
Nested = dict[str, Any]
COMMAND_LINE = "command line"

# Paths, names and addresses bypass Hydra's grammar, which would reject `é` and read `1e3` as a
# number.
DATA_NAMES = {
    *("data.backbone", "data.layout", "data.image_folder", "data.table", "data.exclude"),
    *(f"data.{role}_column" for role in ("path", "label", "split", "group")),
}
VERBATIM = {"out", "data_root", "images", "cache", "tracking_uri", "config", "experiment"}
SHORT_FORMS = {name: f"data.{name}" for name in ("samples", "ways", "shots", "backbone")}
LISTS = ("test_ways", "test_shots", "sample_ladder", "rungs", ".values")  # how such keys end


def full_key(typed: str) -> str:
    return SHORT_FORMS.get(typed.lstrip("+"), typed.lstrip("+"))


def parse(arguments: Sequence[str]) -> dict[str, Flat]:
    """By source: any file named by `config=`, and then the command line."""
    parser = OverridesParser.create()
    given: Flat = {}
    for argument in arguments:
        typed, equals, text = argument.partition("=")
        key = full_key(typed)
        if not (equals and key):
            raise Refusal(f"Expected KEY=VALUE, got {argument!r}. Lists take no spaces: [a,b].")
        if not text:
            raise Refusal(f"{key} has no value.")
        if key in VERBATIM:
            given[key] = None if text == "null" else text
        elif key in DATA_NAMES:
            given[key] = None if text == "null" else parse_name(key, text)
        elif key == "learners":  # these may be paths too
            given[key] = [
                name.strip(" '\"") for name in text.strip("[]").split(",") if name.strip()
            ]
        else:
            given |= flatten({key: parse_value(parser, typed, text)})
    file = given.pop("config", None)
    return ({file: read_file(Path(file).expanduser())} if file else {}) | {COMMAND_LINE: given}


def parse_name(key: str, text: str) -> str | list[str]:
    """Advice is printed with the shell's quotes, which Python and `ray submit` may leave on."""
    if len(text) > 1 and text[0] == text[-1] == "'":
        text = text[1:-1].replace("'\"'\"'", "'")
    text = text.replace("${", r"\${")
    if key in ("data.table", "data.exclude") and text[0] + text[-1] == "[]":
        return [name.strip() for name in text[1:-1].split(",")]
    return text


def parsed(parser: OverridesParser, key: str, text: str) -> Override:
    try:
        return parser.parse_override(f"key={text}")
    except HydraException:
        raise Refusal(f"Cannot read the value of {key}={text}. Lists take no spaces.") from None


def parse_value(parser: OverridesParser, key: str, text: str) -> Any:
    override = parsed(parser, key, text)
    if override.is_sweep_override():
        raise several_values(key, text)
    return override.value()


def several_values(key: str, text: str) -> Refusal:
    if key.endswith(LISTS) and "[" not in text:
        each = ",".join(f"[{value}]" for value in text.split(","))
        return Refusal(f"{key} is a list. Write {key}=[{text}], or for a grid -m {key}={each}.")
    return Refusal(f"{key}={text} has several values. To run each of them, add -m.")


def grid_advice(key: str, value: Any) -> str:
    """For a list that stands where one value belongs."""
    if not (isinstance(value, list) and value[1:]) or key.endswith(LISTS):
        return ""
    return f" To run each of them, write -m {key}={','.join(map(str, value))}."


def read_file(path: Path) -> Flat:
    try:
        content = OmegaConf.to_container(OmegaConf.load(path), resolve=False)
    except (OSError, YAMLError, OmegaConfBaseException, UnicodeDecodeError) as error:
        raise Refusal(f"Cannot read the config file {path} as UTF-8 YAML: {error}") from None
    if not (content and isinstance(content, dict)):
        raise Refusal(f"{path} must hold keys and values, such as `seeds: 3`.")
    flat = {SHORT_FORMS.get(key, key): value for key, value in flatten(content).items()}
    if isinstance(flat.get("learners"), str):
        flat["learners"] = [flat["learners"]]
    return flat


def flatten(nested: Mapping[Any, Any]) -> Flat:
    def leaves(node: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, Mapping) and value:
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    return dict(leaves(nested, ""))


def nest(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for dotted, value in flat.items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        nested = merge(nested, value)
    return nested


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if both else value
    return merged


def interpolated(tree: Nested, names: Flat) -> Nested:
    """With each `${...}` filled in from the tree itself, these `names` or the environment."""
    if "${" not in repr(tree):
        return tree
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(names | tree), resolve=True)
    except OmegaConfBaseException as error:
        raise Refusal(f"Cannot fill in {error.full_key}: {str(error).splitlines()[0]}") from None
    return {key: resolved[key] for key in tree}


def without_credentials(address: str) -> str:
    """An address with no user, password or query, which is safe to store and show."""
    if "://" not in address:
        return address
    scheme, _, rest = address.partition("://")
    rest = rest.rpartition("@")[2] if not rest.startswith("/") else rest
    return f"{scheme}://{rest.partition('?')[0]}"

"""A user's learner file, described as a file in configs/learner would describe it."""

import re
from collections.abc import Iterable
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

from metatrail.orchestrator.config.layers import choices, packaged
from metatrail.orchestrator.config.overrides import Nested, merge
from metatrail.orchestrator.errors import Refusal


def is_file(entry: str) -> bool:
    return re.search(r"\.py(:\w+)?$", entry) is not None


def describe_file(entry: str, attributes: Iterable[str]) -> Nested:
    """Its fields are options, and `space` and the like are class `attributes`."""
    from metatrail.orchestrator.trial.build import PROVIDED, run_source

    stem, _, wanted = entry.rpartition(".py")
    path = Path(f"{stem}.py").expanduser()
    if path.stem in [*choices("learner"), "all"] or not re.fullmatch(r"\w[\w-]*", path.stem):
        raise Refusal(f"Rename {path}: a learner's file needs a plain name that is not taken.")
    try:
        source = path.read_text("utf-8-sig")
        module = run_source(source, str(path.resolve()))  # where a debugger looks for it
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
    for parent in (each for each in learner.__mro__ if each.__module__.startswith("metatrail.")):
        if (name := parent.__module__.rpartition(".")[2]) in choices("learner"):
            theirs = merge(*(layer.values for layer in packaged(f"learner/{name}")))
            own |= {key: theirs[key] for key in own if own[key] is MISSING and key in theirs}
    if unset := [name for name, default in own.items() if default is MISSING]:
        raise Refusal(f"{path}: give {', '.join(unset)} a default value.")
    online = any(field.name == "setup" for field in fields(learner))
    declared = (key for key in (*attributes, "kind", "needs_classes") if hasattr(learner, key))
    return {
        "_target_": f"{path.name}:{learner.__name__}",
        "kind": "online" if online else "few_shot",
        "replays": online,
        "source": source,
        **own,
        **{key: getattr(learner, key) for key in declared},
    }

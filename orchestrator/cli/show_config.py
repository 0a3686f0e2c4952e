"""`metatrail config`: each value that the trials get, and where it came from."""

import json

from rich.console import Console
from rich.text import Text

from metatrail.orchestrator.config.keys import valid_keys
from metatrail.orchestrator.config.overrides import without_credentials
from metatrail.orchestrator.config.schema import Config, ExperimentConfig, Setting


def print_config(config: Config, console: Console) -> None:
    running = config.running.model_dump() | {"out": config.out, "cache": str(config.cache)}
    parts = {each.description: settings_of(each) for each in config.experiments}
    parts["Where and how it runs"] = {
        key: Setting(value, config.sources.get(key, "default")) for key, value in running.items()
    }
    for title, settings in parts.items():
        console.print(Text(title, "bold"), soft_wrap=True)
        for key, (value, source) in settings.items():
            shown = without_credentials(value) if isinstance(value, str) else json.dumps(value)
            console.print(Text(f"  {f'{key}={shown}':<55} {source}"), soft_wrap=True)


def settings_of(experiment: ExperimentConfig) -> dict[str, Setting]:
    general = {"data.source", *valid_keys(experiment.kind, [])}
    found = {key: each for key, each in experiment.settings.items() if key in general}
    for learner in experiment.learners:
        prefix = f"learner.{learner.spec.name}."
        values = learner.spec.options | learner.spec.model_dump(include={"test_grid", "variants"})
        for option, bounds in learner.space.items():
            values |= {f"space.{option}": bounds.model_dump(exclude_defaults=True)}
        for key, value in ((prefix + key, x) for key, x in values.items() if x not in ([], {})):
            parts = (x for k, x in experiment.settings.items() if f"{k}.".startswith(f"{key}."))
            found[key] = Setting(value, ", ".join(dict.fromkeys(part.source for part in parts)))
    return found

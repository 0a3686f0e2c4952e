"""A run up to its first trial, without Ray: its refusals, and the data that it would use."""

from metatrail.datasets import catalog
from metatrail.datasets.catalog import Survey
from metatrail.orchestrator.config.schema import Config
from metatrail.orchestrator.preflight import capacity, checks
from metatrail.orchestrator.storage.store import Store


def checked_surveys(config: Config) -> dict[str, Survey]:
    checks.check_places(config, Store(config.out))
    surveys = checks.survey_data(config)
    checks.check_machine(config, surveys)
    capacity.check_data(config, list(surveys.values()))
    return {name: catalog.screened(survey, config.cache) for name, survey in surveys.items()}

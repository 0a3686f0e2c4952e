"""`metatrail check --json`: what a run would read, or why it would be refused, for scripts."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from metatrail.datasets.catalog import Survey
from metatrail.datasets.specs import DataError
from metatrail.orchestrator.config.loading import load
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.preflight import capacity
from metatrail.orchestrator.preflight.dry_run import checked_surveys

SPLITS = ("train", "validation", "test")


def findings(overrides: Sequence[str]) -> dict[str, Any]:
    """The counts are summed over the command's experiments, and are 0 if there is a problem."""
    surveys, problems, choices = [], [], []
    try:
        config = load(overrides)
        found = checked_surveys(config)
        capacity.trials_that_fit(config, found)
        surveys = [found[each.name] for each in config.experiments]
    except Refusal as refusal:
        problems = [str(refusal)]
    except DataError as refusal:
        problems, choices = [str(refusal)], refusal.choices
    classes = [each for survey in surveys for each in survey.rows]
    return {
        "classes": sum(map(_classes, surveys)),
        "images": sum(_images(survey, range(3)) for survey in surveys),
        "splits": {
            name: sum(_images(survey, [part]) for survey in surveys)
            for part, name in enumerate(SPLITS)
        },
        "split_classes": {
            name: sum(bool(each.parts[part]) for each in classes)
            for part, name in enumerate(SPLITS)
        },
        "problems": problems,
        "choices": [
            {"add": [f"{key}={x}" for key, x in each.settings.items()], "meaning": each.meaning}
            for each in choices
        ],
        "labels_from": "; ".join(each.listing.labels_from or each.origin for each in surveys),
        "splits_from": "; ".join(each.listing.splits_from or "Metatrail" for each in surveys),
        "groups_from": "; ".join(filter(None, (each.listing.groups_from for each in surveys))),
        "left_out": [asdict(each) for survey in surveys for each in survey.left_out],
        "warnings": [line for survey in surveys for line in survey.listing.warnings],
    }


def _classes(survey: Survey) -> int:
    return len({(each.name, "" if survey.shared_labels else each.domain) for each in survey.rows})


def _images(survey: Survey, parts: Sequence[int]) -> int:
    """A picture counts once, however many turns or filters it is used under."""
    jobs = survey.shards.jobs if survey.shards else []
    pictures = [number for number, job in enumerate(jobs) for _ in job.transforms]
    return len(
        {pictures[row] for each in survey.rows for part in parts for row in each.parts[part]}
    )

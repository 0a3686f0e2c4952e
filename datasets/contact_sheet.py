"""A picture of sample tasks, for a look at the data before any training."""

from itertools import zip_longest
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from metatrail.datasets.catalog import Survey
from metatrail.datasets.files.images import unreadable
from metatrail.datasets.resolve import SPLITS, grouped
from metatrail.datasets.sharding.decoding import DecodeJob, decode
from metatrail.datasets.sources import regression
from metatrail.datasets.splits import shuffled
from metatrail.datasets.types import ImageClass

TASKS, CLASSES, IMAGES = 6, 10, 3  # the most that are shown
INCHES = 1.1  # for each class

Sample = tuple[str, list[ImageClass[int]]]


def write_contact_sheet(survey: Survey, path: Path) -> None:
    """A band for each task and a column for each class. Only the images shown are decoded."""
    figure = _regression_sheet(survey) if survey.regression else _image_sheet(survey)
    figure.suptitle(survey.origin, size=9, parse_math=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _image_sheet(survey: Survey) -> Figure:
    assert survey.shards is not None
    jobs = [(job.picture, transform) for job in survey.shards.jobs for transform in job.transforms]
    # A backbone's features cannot be shown, so its images are.
    plain: dict[str, object] = {"size": survey.listing.size, "grey": False, "invert": False}
    plain["levels"] = survey.preprocessing.get("levels", {})
    preprocessing = plain if survey.spec.backbone else survey.preprocessing
    samples = _samples(survey)
    columns = max(len(classes) for _, classes in samples)
    figure = Figure((columns * INCHES * 1.6, len(samples) * INCHES), layout="constrained")
    bands = figure.subfigures(len(samples), squeeze=False).flat
    for band, (title, classes) in zip(bands, samples, strict=True):
        band.suptitle(title, x=0.005, ha="left", size=9, weight="bold", parse_math=False)
        for axes, each in zip_longest(band.subplots(1, columns, squeeze=False).flat, classes):
            axes.set_axis_off()
            if each:
                rows = next(part for part in each.parts if part)[:IMAGES]
                decoded = decode(
                    [DecodeJob(jobs[r][0], (jobs[r][1],)) for r in rows], preprocessing
                )
                if decoded.problems:
                    raise unreadable(decoded.problems)
                axes.imshow(np.hstack(list(decoded.rows)), cmap="gray", vmin=0, vmax=255)
                label = each.title if survey.kind == "few_shot" else each.name
                shown = label if len(label) <= 28 else f"…{label[-27:]}"
                axes.set_title(shown, size=7, pad=2, parse_math=False)
    return figure


def _samples(survey: Survey) -> list[Sample]:
    ways = min(survey.outputs, CLASSES)
    if survey.kind == "few_shot":
        classes = shuffled(survey.rows)
        return [
            (f"{name.capitalize()} classes", [c for c in classes if c.parts[part]][:ways])
            for part, name in enumerate(SPLITS)
        ]
    groups = grouped(survey.rows)
    if not survey.listing.ordered:
        groups = [groups[index] for index in np.random.default_rng(0).permutation(len(groups))]
    groups = groups[:TASKS] if survey.shared_labels else list(map(shuffled, groups[:TASKS]))
    samples = [
        (group[0].task or group[0].domain or "A task", group[start : start + ways])
        for start in range(0, TASKS * ways, ways)
        for group in groups
        if start == 0 or (not group[0].task and len(group) - start >= 2)
    ]
    return samples[:TASKS]


def _regression_sheet(survey: Survey) -> Figure:
    figure = Figure((9, 3), layout="constrained")
    inputs, values = regression.draw(np.random.default_rng(0), 3, 50, survey.outputs)
    for axes, x, y in zip(figure.subplots(1, 3), inputs, values, strict=True):
        axes.scatter(x[:, 0], y[:, 0], s=12)
        axes.set(title="A task", xlabel=f"input 1 of {regression.INPUTS}", ylabel="output 1")
    return figure

"""The way in: survey a data set without Ray, then load it through the cache."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metatrail.datasets import holdout
from metatrail.datasets.files import buckets, levels
from metatrail.datasets.files.archives import short_hash
from metatrail.datasets.files.duplicates import without_copies
from metatrail.datasets.files.near_copies import KEEP, without_near_copies
from metatrail.datasets.files.similarity import blank
from metatrail.datasets.sharding import backbone
from metatrail.datasets.sharding.decoding import DecodeJob
from metatrail.datasets.sharding.shards import Shards
from metatrail.datasets.sources import regression
from metatrail.datasets.specs import DataError, DataSpec, Kind, Reading, some
from metatrail.datasets.types import Data, ImageClass, LeftOut, Listing, Picture, Place, Request

__all__ = ["SOURCES", "Data", "Survey", "load", "needs_ray", "screened", "survey"]

VERSION = 1  # a part of every fingerprint, and so of every stored trial's id
MAX_SIZE = 1024

# For each source, its reader in `sources` and the kind of experiment that it serves.
SOURCES: dict[str, tuple[str, Kind | None]] = {
    "rainbow_digits": ("rainbow.digits", "online"),
    "rainbow_mnist": ("rainbow.mnist", "online"),
    "filtered_mini_imagenet": ("mini_imagenet.filtered", "online"),
    "meta_dataset": ("domains.meta_dataset", "online"),
    "fine_grained": ("domains.fine_grained", "online"),
    "mixed": ("domains.mixed", "online"),
    "omniglot": ("omniglot.omniglot", "few_shot"),
    "mini_imagenet": ("mini_imagenet.mini_imagenet", "few_shot"),
    "cifar_fs": ("cifar.cifar_fs", "few_shot"),
    "cub": ("cub.cub", "few_shot"),
    "tiered_imagenet": ("tiered_imagenet.tiered_imagenet", "few_shot"),
    "sun": ("scenes.sun", "few_shot"),
    "places": ("scenes.places", "few_shot"),
    "regression": ("", "few_shot"),
    "folder": ("own.listing.folder", None),
}


class Unscreened(NamedTuple):
    """What a survey of a user's own images keeps until near-copies have been looked for."""

    asked: DataSpec
    rows: list[ImageClass[int]]  # as listed


@dataclass(frozen=True, eq=False)
class Survey:
    """All that is known of a data set before it is decoded."""

    spec: DataSpec  # with every setting that follows from the data filled in
    kind: Kind
    fingerprint: str
    input_shape: tuple[int, ...]
    outputs: int  # the most ways of an online task; the training ways of a few-shot one
    classes: int = 0  # few-shot training classes
    shared_labels: bool = False
    regression: bool = False
    preprocessing: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # to be shown wherever results are
    facts: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    origin: str = ""  # the name of the user's folder, or else of the source
    unscreened: "Unscreened | None" = field(default=None, repr=False)
    listing: Listing = field(default_factory=lambda: Listing([]), repr=False)
    rows: list[ImageClass[int]] = field(default_factory=list, repr=False)
    shards: Shards | None = field(default=None, repr=False)

    @property
    def account(self) -> list[str]:
        """Where the labels and splits came from, and what was left out."""
        listing = self.listing
        if not listing.own:
            return list(map(str, self.left_out))
        unit = "images" if self.kind == "online" else "classes"
        ours = f"held out by Metatrail, from the training {unit}"
        splits = f"from {listing.splits_from}; any that is lacking is {ours}"
        return [
            f"Labels: from {listing.labels_from}.",
            f"Splits: {splits if listing.splits_from else ours}.",
            *[f"Groups: from {listing.groups_from}."] * bool(listing.groups_from),
            *map(str, self.left_out),
            *listing.warnings,
        ]

    def shortened(self, most_tasks: int) -> "Survey":
        tasks = {"tasks": min(most_tasks, self.spec.tasks or most_tasks)}
        unscreened = self.unscreened
        if unscreened:
            unscreened = unscreened._replace(asked=unscreened.asked.model_copy(update=tasks))
        return replace(self, spec=self.spec.model_copy(update=tasks), unscreened=unscreened)


def survey(
    spec: DataSpec, kind: Kind, data_root: Place | None, images: Place | None, cache: Path
) -> Survey:
    """Find or download the data, split it, and check the settings against it.

    A survey of a user's own images has yet to be `screened`.
    """
    if spec.source not in SOURCES:
        raise DataError(f"No data source is called {spec.source}. Choose from {some(SOURCES, 20)}.")
    reader, serves = SOURCES[spec.source]
    if serves not in (kind, None):
        raise DataError(f"{spec.source} serves {serves} experiments, and this one is {kind}.")
    if images is not None and spec.source != "folder":
        raise DataError(
            f"{spec.source} does not read images=. For your own images, use "
            "experiment=folder_few_shot or experiment=folder_stream."
        )
    if spec.near_copies != "once" and spec.source != "folder":
        raise DataError(f"{spec.source} keeps its standard images: leave data.near_copies unset.")
    if spec.within_alphabet and spec.source != "omniglot":
        raise DataError(f"{spec.source} has no alphabets: leave data.within_alphabet unset.")
    reading = (key for key, x in Reading.model_fields.items() if getattr(spec, key) != x.default)
    if spec.source != "folder" and (key := next(reading, None)):
        raise DataError(f"data.{key} is for your own images: leave it unset for {spec.source}.")
    if spec.size and spec.size > MAX_SIZE:
        raise DataError(f"data.size={spec.size} is over the limit of {MAX_SIZE} pixels.")
    if spec.source == "regression":
        fit = regression.fit(spec)
        fingerprint, shape = short_hash(f"regression {VERSION}"), (regression.INPUTS,)
        found = Survey(fit.spec, kind, fingerprint, shape, fit.outputs, regression=True)
        return replace(found, facts=fit.facts, origin=spec.source)
    module, function = reader.rsplit(".", 1)
    read = getattr(import_module(f"metatrail.datasets.sources.{module}"), function)
    root = buckets.on_disk(images, cache) if images else None
    found = _surveyed(spec, kind, read(Request(spec, kind, data_root, root, cache)), cache)
    return replace(found, origin=root.name if root else spec.source)


def screened(survey: Survey, cache: Path) -> Survey:
    """The survey with one of each group of near-copies, which takes a look at every image."""
    if survey.unscreened is None or survey.shards is None:
        return survey
    (asked, rows), listing = survey.unscreened, survey.listing
    thumbnails, notes = survey.shards.thumbnails(cache), list(survey.notes)
    size = survey.preprocessing.get("size")
    if size and size < min(listing.size, np.median(thumbnails["side"])):
        notes.append(f"Images are shrunk to {size} pixels.")
    pictures = [job.picture for job in survey.shards.jobs]
    if flat := blank(thumbnails).tolist():
        found = f"Blank images, which are used ({len(flat):,}): {some(pictures[i] for i in flat)}."
        listing = replace(listing, warnings=[*listing.warnings, found])
    if asked.near_copies == "keep":
        notes.append("Near-copies were not looked for. Any that there are raise these scores.")
        return replace(survey, listing=listing, notes=notes, unscreened=None)
    rows, note, copies = without_near_copies(rows, thumbnails, pictures, cache)
    listing = replace(listing, left_out=listing.left_out + copies)
    notes += [note] if note else []
    try:
        return _fitted(replace(survey, listing=listing, notes=notes, unscreened=None), asked, rows)
    except DataError as error:
        cause = "\n".join([*map(str, copies), error.cause])
        raise DataError(cause, [*error.choices, KEEP]) from None


def needs_ray(survey: Survey, cache: Path) -> bool:
    """Whether any image is left to decode."""
    return survey.shards is not None and bool(survey.shards.missing(cache))


def load(survey: Survey, cache: Path) -> Data:
    """The decoded data. What the cache lacks is decoded in this process."""
    assert survey.unscreened is None, "near-copies would leak"
    if survey.shards is None:
        return Data(np.empty((0, *survey.input_shape), np.float32), [], regression=True)
    inputs, marks = survey.shards.load(cache)
    # Files that differ, say in their metadata, can hold one image. Only decoding shows it.
    pictures = [job.picture for job in survey.shards.jobs for _ in job.transforms]
    rows, copies = without_copies(survey.rows, marks.tolist().__getitem__, pictures.__getitem__)
    groups = _groups(survey.shards.jobs)
    if copies:
        pairs = some(sorted({f"{pictures[a]} = {pictures[b]}" for a, b in copies}), 20)
        found = f"Different files that hold the same image, each used once: {pairs}."
        try:
            holdout.fitted(survey.spec, survey.kind, rows, groups, survey.listing)
        except DataError as error:
            raise DataError(f"{found}\n{error}") from None
        logging.getLogger(__name__).warning(found)
    return Data(
        inputs, rows, survey.listing.ordered, survey.shared_labels, groups=_numbered(groups)
    )


def _surveyed(spec: DataSpec, kind: Kind, listing: Listing, cache: Path) -> Survey:
    jobs, rows = _placed(listing.classes)
    if spec.backbone:  # settings are refused before it is fetched
        holdout.arranged(spec, kind, rows, _groups(jobs), listing)
    size = spec.size or listing.size
    preprocessing: dict[str, Any] = {"size": size, "grey": listing.grey, "invert": listing.invert}
    shape: tuple[int, ...] = (size, size, 1 if listing.grey else 3)
    notes, recipe, for_workers = list(listing.notes), preprocessing, preprocessing
    if spec.backbone:
        model = backbone.describe(spec.backbone, cache, spec.size)
        size = min(model["crop"])
        preprocessing, shape = {"backbone": model}, (model["features"],)
        for_workers = {"backbone": backbone.on_this_machine(model)}
        recipe = {key: value for key, value in model.items() if key not in ("name", "revision")}
        notes.append(
            f"Frozen features of the pretrained {Path(spec.backbone).name} at {size} pixels. It "
            "may have seen these classes."
        )
    elif size != listing.size and not listing.own:
        change = "shrunk" if size < listing.size else "enlarged"
        notes.append(f"Images are {change} to {size} pixels from the usual {listing.size}.")
    ranges = levels.ranges_for([job.picture for job in jobs], spec.levels, known={})
    if spec.levels and not ranges:
        raise DataError("data.levels is for images of over 8 bits, and none is: leave it unset.")
    if ranges:
        preprocessing = preprocessing | {"levels": ranges}
    if own_ranges := {kind: each for kind, each in ranges.items() if each != levels.FULL[kind]}:
        recipe = recipe | {"levels": own_ranges}
        listing = replace(listing, warnings=[*listing.warnings, levels.in_words(own_ranges)])
    for_workers = for_workers | {"thumbnails": listing.own, "levels": ranges}
    spec = spec.model_copy(update={"size": size})
    content = [VERSION, recipe, [(job.picture.digest, job.transforms) for job in jobs]]
    dtype = "float32" if spec.backbone else "uint8"
    shards = Shards(_digest(content), _digest(recipe), jobs, for_workers, shape, dtype)
    unfitted = Survey(
        spec=spec,
        kind=kind,
        fingerprint="",
        input_shape=shape,
        outputs=0,
        preprocessing=preprocessing,
        notes=notes,
        unscreened=Unscreened(spec, rows) if listing.own else None,
        listing=replace(listing, classes=[]),
        shards=shards,
    )
    return _fitted(unfitted, spec, rows)


def _fitted(survey: Survey, asked: DataSpec, rows: list[ImageClass[int]]) -> Survey:
    """The survey with all that follows from the images that it uses."""
    assert survey.shards is not None
    kind, listing, groups = survey.kind, survey.listing, _groups(survey.shards.jobs)
    rows, fit, left_out = holdout.arranged(asked, kind, rows, groups, listing)
    facts = fit.facts + listing.facts
    if listing.own and kind == "few_shot":
        facts.append(f"Validation classes: {some((c.name for c in rows if c.validation), 20)}.")
        facts.append(f"Test classes: {some((c.name for c in rows if c.test), 20)}.")
    content = [survey.shards.key, kind, rows, listing.ordered]
    return replace(
        survey,
        spec=fit.spec.as_stored(),
        fingerprint=_digest([*content, _numbered(groups)] if groups else content),
        outputs=fit.outputs,
        classes=fit.classes,
        shared_labels=fit.shared_labels,
        facts=facts,
        left_out=listing.left_out + left_out,
        rows=rows,
    )


def _groups(jobs: Sequence[DecodeJob]) -> list[str]:
    """For each row, if any two share one. An image without a group is one by itself."""
    groups = [job.picture.group or job.picture.digest for job in jobs]
    return groups if len(set(groups)) < len(groups) else []


def _numbered(groups: list[str]) -> list[int]:
    """Workers have no need of a patient's name."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(group, len(numbers)) for group in groups]


def _placed(classes: list[ImageClass[Picture]]) -> tuple[list[DecodeJob], list[ImageClass[int]]]:
    """A row for each transform of each picture. Their order ignores splits."""
    pictures: dict[str, Picture] = {}
    transforms: dict[str, tuple[str, ...]] = {}
    for each in classes:
        for part in each.parts:
            for picture in part:
                pictures[picture.digest] = picture
                transforms[picture.digest] = (*transforms.get(picture.digest, ()), each.transform)
    order = sorted(pictures)
    first = dict(
        zip(order, accumulate((len(transforms[d]) for d in order), initial=0), strict=False)
    )

    def rows(each: ImageClass[Picture]) -> ImageClass[int]:
        return each.map(
            lambda part: [
                first[p.digest] + transforms[p.digest].index(each.transform) for p in part
            ]
        )

    jobs = [DecodeJob(pictures[digest], transforms[digest]) for digest in order]
    return jobs, list(map(rows, classes))


def _digest(value: object) -> str:
    return short_hash(json.dumps(value, sort_keys=True))

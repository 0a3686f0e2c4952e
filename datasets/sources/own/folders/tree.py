"""Labels, splits, domains and groups from the names of folders."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from metatrail.datasets.files.archives import Name
from metatrail.datasets.sources.own.folders.layout import (
    CLASS,
    SPLIT,
    Layout,
    Place,
    parsed,
    places,
)
from metatrail.datasets.sources.own.folders.readings import STORAGE, choice_of, only_layout
from metatrail.datasets.sources.own.labelled_image import respellings
from metatrail.datasets.sources.own.split_names import parts_of
from metatrail.datasets.sources.own.unlabelled import children, without_classes
from metatrail.datasets.specs import Choice, DataError, some


@dataclass(frozen=True)
class Tree:
    images: Collection[Name]
    as_stream: bool
    asked: str | None  # `data.layout`

    @cached_property
    def layout(self) -> Layout | None:
        """None if no folder can be a class. It is refused if there is a doubt."""
        return parsed(self.asked) if self.asked else only_layout(self._counts, self.as_stream)

    @cached_property
    def places(self) -> dict[Name, Place]:
        """For each folder whose images have a class."""
        found = places(self.layout, self._counts) if self.layout else {}
        if self.asked and not found:
            examples = some(("/".join(name) for name in self.images), 3)
            raise DataError(
                f"data.layout={self.asked} fits none of the images, such as {examples}. "
                "Leave it unset to see the layouts that fit."
            )
        return {folder: found[tidy] for folder, tidy in self._tidied.items() if tidy in found}

    @property
    def has_splits(self) -> bool:
        return SPLIT in (self.layout or ())

    @cached_property
    def choices(self) -> list[Choice]:
        """The ways to take labels from the folders, if there are any."""
        return self._doubts or ([choice_of(self.layout, self._counts)] if self.layout else [])

    @property
    def may_have_labels(self) -> bool:
        """Folders such as `batch_3` are no rivals to a table."""
        return bool(self.choices) and not all(STORAGE.fullmatch(f[-1]) for f in self._counts if f)

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._doubts)

    @cached_property
    def _doubts(self) -> list[Choice]:
        try:
            _ = self.layout
        except DataError as doubt:
            return doubt.choices
        return []

    def empty_classes(self, folders: Iterable[Name]) -> Iterable[Place]:
        """Those of the folders that stand where a class does."""
        if not self.layout or CLASS not in self.layout:
            return []
        level = len(self.layout) - 1 - self.layout[::-1].index(CLASS)
        below = {folder[:level]: folder[level + 1 :] for folder in self._counts}
        padded = [folder + below[folder[:-1]] for folder in folders if folder[:-1] in below]
        return places(self.layout, padded).values()

    @cached_property
    def _counts(self) -> Counter[Name]:
        tidied = self._tidied
        return Counter(tidied[name[:-1]] for name in self.images if name[:-1] in tidied)

    @cached_property
    def _tidied(self) -> dict[Name, Name]:
        """The folders that may hold examples, with one spelling and without `train/train`."""
        folders = {name[:-1] for name in self.images}
        folders -= without_classes(folders)
        spelling = respellings(name for folder in folders for name in folder)
        below, echoes = children(folders), set()
        for parent, names in below.items():
            for name in parts_of(names):
                if below.get((*parent, name)) == {name}:
                    echoes.add((*parent, name, name))

        def tidy(folder: Name) -> Name:
            kept = (name for n, name in enumerate(folder) if folder[: n + 1] not in echoes)
            return tuple(spelling.get(name, name) for name in kept)

        return {folder: tidy(folder) for folder in sorted(folders)}

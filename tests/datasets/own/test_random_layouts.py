"""One collection, written in random layouts, always comes back as the same table or is refused."""

import random
import unicodedata
from collections import defaultdict

import pytest
from own_images import (
    LABELS,
    PHOTOS,
    expected,
    offered,
    put_others,
    read_back,
    save,
    save_inside,
)
from sample_data import pack, write

from metatrail.datasets.specs import DataError

SEEDS = 300
SPLIT_NAMES = [
    ("train", "val", "test"),
    ("Training", "Validation", "Testing"),
    ("train_images", "valid_images", "test_images"),
    ("trees-train", "trees-dev", "trees-test"),
]
PATH_HEADERS = ["path", "File Name", "image_id", "id", "photo", "img"]
LABEL_HEADERS = ["label", "Class", "category", "breed", "y", "Baumart"]


class Layout:
    """Each choice is drawn once, so that a failure's seed names the whole layout."""

    def __init__(self, seed):
        self.pick = (draw := random.Random(seed)).choice
        self.coin = lambda chance: draw.random() < chance
        self.labels_in = self.pick(["folders", "folders", "table", "table", "table", "parquet"])
        places = {"folders": ["folders", "lists"], "table": ["folders", "lists", "column", "files"]}
        self.splits_in = self.pick([None, *places.get(self.labels_in, ["files"])])
        self.splits = self.pick(SPLIT_NAMES)
        self.top = self.pick(["", "", "data/", "export/v2/"])
        storage = ["", "images/", "batch_{}/", "day {}/", "cam{}/raw/"]
        self.storage = self.pick(storage) if self.labels_in == "table" else ""
        self.above = dict.fromkeys(LABELS, "")
        if self.labels_in == "folders" and self.coin(0.3):
            self.above = {
                label: self.pick(["plants/", "plants/tall/", "other/"]) for label in LABELS
            }
        self.masks = self.labels_in == "folders" and self.coin(0.2)
        self.apart = self.coin(0.3)
        self.stem = self.pick(["{0.id}", "IMG {0.number:04}", "{0.number}"])
        self.cell = self.pick(["path", "path", "name", "stem", "windows", "server"])

    def path(self, photo):
        split = f"{self.splits[photo.part]}/" if self.splits_in == "folders" else ""
        folder = self.storage.format(photo.number % 5)
        if self.labels_in == "folders":
            apart = self.apart and photo.part and split
            label = unicodedata.normalize("NFD", photo.label) if apart else photo.label
            folder = f"{self.above[photo.label]}{label}/" + "images/" * self.masks
        return f"{split}{folder}{self.stem.format(photo)}.png"

    def named(self, photo):
        path = self.path(photo)
        return {
            "path": path,
            "name": path.rpartition("/")[2],
            "stem": self.stem.format(photo),
            "windows": path.replace("/", "\\"),
            "server": f"https://labels.example/data/{path.replace(' ', '%20')}?token=1",
        }[self.cell]

    def write(self, root):
        top = root / self.top
        by_split = defaultdict(list)
        for photo in PHOTOS:
            by_split[self.splits[photo.part]].append(photo)
        if self.labels_in == "parquet":
            for name, photos in by_split.items() if self.splits_in else [("all", PHOTOS)]:
                save_inside(top / f"{name}-00000-of-00001.parquet", photos)
        else:
            self.write_images(top)
        if self.splits_in == "lists":
            for name, photos in by_split.items():
                write(top / f"{name}.txt", "".join(self.named(each) + "\n" for each in photos))
        if self.labels_in == "table":
            self.write_tables(top, by_split if self.splits_in == "files" else {"labels": PHOTOS})
        if self.coin(0.5):
            write(top / "README.txt", "Trees of the park.\nPhotos by the gardeners, 2021.\n")
            write(top / "classes.txt", "\n".join(LABELS))
            write(top / ".DS_Store", "clutter")
        if self.coin(0.1):
            put_others(top, "preview{}.png", 1)
        return pack(root, root, self.pick(["zip", "gztar"])) if self.coin(0.2) else root

    def write_images(self, top):
        for photo in PHOTOS:
            write(top / self.path(photo), photo.content)
            if self.masks:
                put_others(top, self.path(photo).replace("/images/", "/masks/"), 1)

    def write_tables(self, top, tables):
        columns = {self.pick(PATH_HEADERS): self.named}
        if one_hot := self.coin(0.15):
            columns |= {each: lambda p, each=each: int(p.label == each) for each in LABELS}
        else:
            columns[self.pick(LABEL_HEADERS)] = lambda photo: photo.label
        if self.splits_in == "column":
            columns[self.pick(["split", "Subset", "usage"])] = lambda p: self.splits[p.part]
        extras = {
            "row": lambda photo: 35 - photo.number,
            "seconds": lambda photo: 0.25 + photo.number % 4,
            "annotator": lambda photo: "ab"[photo.number // 5 % 2],
            "width": lambda photo: 8,
        }
        columns |= {name: cell for name, cell in extras.items() if self.coin(0.2)}
        header = sorted(columns, key=lambda _: self.coin(0.5))
        suffix = self.pick([".csv", ".csv", ".txt", ".xlsx", ".parquet", ".json", ".jsonl"])
        separator = self.pick(",;\t|")
        bare = suffix in (".csv", ".txt", ".xlsx") and not one_hot and self.coin(0.25)
        for name, photos in tables.items():
            cells = [[columns[title](photo) for title in header] for photo in photos]
            save(top / f"{name}{suffix}", None if bare else header, cells, separator)


def readings(images, cache, as_stream, settings=(), refusals_left=2):
    """What each chain of advice leads to."""
    try:
        yield read_back(images, cache, *settings, as_stream=as_stream)
    except DataError as refusal:
        for more in offered(str(refusal)) if refusals_left else []:
            yield from readings(images, cache, as_stream, [*settings, *more], refusals_left - 1)


@pytest.mark.parametrize("seeds", [range(start, SEEDS, 3) for start in range(3)], ids=str)
def test_a_random_layout_gives_the_same_table_or_advice_that_does(seeds, tmp_path, cache):
    at_once = 0
    for seed in seeds:
        layout = Layout(seed)
        images, as_stream = layout.write(tmp_path / str(seed)), layout.coin(0.5)
        right = expected(splits=bool(layout.splits_in))
        try:
            assert read_back(images, cache, as_stream=as_stream) == right, seed
            at_once += 1
        except DataError as refusal:
            assert right in readings(images, cache, as_stream), f"{seed}: {refusal}"
    assert at_once > len(seeds) / 2  # refusing everything would pass otherwise

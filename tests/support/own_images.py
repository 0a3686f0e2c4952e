"""One labelled collection, ways to save it, and reading it back as a user would."""

import csv
import io
import json
import re
import shlex
from functools import cache
from typing import NamedTuple

import openpyxl
import pyarrow as pa
import pyarrow.parquet
from sample_data import encoded, noise, write

from metatrail.datasets.files.archives import read_bytes
from metatrail.datasets.sources.own.collection import read_collection
from metatrail.orchestrator.config.keys import reading_of

LABELS = ["ash", "red oak", "épicéa", "007", "NA", "test_tube"]
SPLITS = ("train", "val", "test")


class Photo(NamedTuple):
    number: int
    label: str
    part: int

    @property
    def id(self):
        return f"{self.number * 7919 % 1000:03}f"

    @property
    def file(self):
        return f"{self.id}.png"

    @property
    def split(self):
        return SPLITS[self.part]

    @property
    def content(self):
        return _content(self.number)


@cache
def _content(number):
    return encoded(noise(number))


PHOTOS = [Photo(n, LABELS[n % 6], (0, 0, 0, 1, 2, 2)[n // 6]) for n in range(36)]
NUMBERS = {photo.content: photo.number for photo in PHOTOS}


def put(root, pattern, photos=PHOTOS):
    """Write each photo to a path such as `{0.label}/{0.file}`."""
    for photo in photos:
        write(root / pattern.format(photo), photo.content)


def put_others(root, pattern, count=4):
    """Images that are none of the collection's."""
    for number in range(count):
        write(root / pattern.format(number), noise(f"{pattern}{number}"))


def rows(*patterns, photos=PHOTOS):
    return [[each.format(photo) for each in patterns] for photo in photos]


def of(*splits):
    return [photo for photo in PHOTOS if photo.split in splits]


def save(path, header, cells, separator=","):
    """A table in the format that its name says. A header of None is left off."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [header, *cells] if header else cells
    records = [dict(zip(header, row, strict=False)) for row in cells] if header else cells
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in lines:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        pa.parquet.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        write(path, json.dumps(records, indent=1))
    elif path.suffix == ".jsonl":
        write(path, "".join(json.dumps(each) + "\n" for each in records))
    elif separator == " ":
        write(path, "".join(" ".join(map(str, row)) + "\n" for row in lines))
    else:
        csv.writer(text := io.StringIO(), delimiter=separator).writerows(lines)
        write(path, text.getvalue())
    return path


def save_inside(path, photos, labels=True):
    """As Hugging Face stores images: with numbers for labels, and -1 for none."""
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": LABELS}}
    columns = {
        "image": [{"bytes": photo.content, "path": photo.file} for photo in photos],
        "label": [LABELS.index(photo.label) if labels else -1 for photo in photos],
    }
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pa.parquet.write_table(pa.table(columns, metadata=about), path)


def read_back(images, cache, *settings, as_stream=False):
    """The number, label and part of each row. An image that is not in `PHOTOS` has -1."""
    found = read_collection(images, reading_of(settings), cache, as_stream)
    rows = (row for row in found.rows if row.picture)
    return sorted((NUMBERS.get(read_bytes(row.picture), -1), row.label, row.part) for row in rows)


def expected(photos=PHOTOS, splits=True):
    return sorted((number, label, part * splits) for number, label, part in photos)


def offered(message):
    """The arguments of each line of advice, as a shell would read them."""
    return [shlex.split(line, comments=True) for line in re.findall(r"(?m)^  \S+=.*", message)]

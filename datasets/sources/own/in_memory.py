"""A torch or Hugging Face data set, saved as Parquet files that are then read like any others."""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from PIL import Image, ImageOps
from torch.utils.data import Dataset, IterableDataset

from metatrail.datasets.cache import locked
from metatrail.datasets.files.archives import keep_room, short_hash
from metatrail.datasets.sources.own.tables.readers.arrow import ROWS_AT_ONCE
from metatrail.datasets.sources.own.tables.table import LABELS, PATHS, called
from metatrail.datasets.specs import DataError

CHANNELS = (1, 3, 4)
ITEMS = "An item is (image, label), (image, label, group), or a dict with the keys image and label."


def is_data_set(data: object) -> bool:
    """Or a dict of them by split. A dict of paths by label is none."""
    if isinstance(data, Mapping):
        return bool(data) and all(map(is_data_set, data.values()))
    is_list = isinstance(data, Sequence) and len(data) > 0 and isinstance(data[0], tuple | dict)
    return is_list or isinstance(data, Dataset) or _is_hugging_face(data)


def saved(data: Any, cache: Path) -> Path:
    """A folder that is named by the content, so that the same data resumes the same sweep."""
    if not is_data_set(data):
        raise DataError(
            f"{type(data).__name__} is no path and no data set. Give a torch or Hugging Face "
            "Dataset, a list of (image, label), or a dict of those by split."
        )
    splits = data if isinstance(data, Mapping) else {"data": data}
    home, digests = cache / "datasets", []
    with locked(home / "saving"), TemporaryDirectory(dir=home) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        for split, each in splits.items():
            path = draft / (re.sub(r"\W", "_", str(split)) + ".parquet")
            _write(_hugging_face(each) if _is_hugging_face(each) else _torch(each), path)
            with path.open("rb") as file:
                digests.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
        folder = home / short_hash(str(digests)) / _title(next(iter(splits.values())))
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            draft.rename(folder)
    return folder


def _is_hugging_face(data: object) -> bool:
    return hasattr(data, "with_format") and hasattr(data, "features")


def _title(data: Any) -> str:
    name = data.info.dataset_name if _is_hugging_face(data) else None
    return re.sub(r"\W", "_", name or type(data).__name__)


def _write(batches: Iterator[pa.Table], path: Path) -> None:
    if (first := next(batches, None)) is None:
        raise DataError("The data set is empty.")
    with pa.parquet.ParquetWriter(path, first.schema, compression="none") as writer:
        writer.write_table(first)
        for batch in batches:
            keep_room(path.parent, batch.nbytes, "the data set")
            writer.write_table(batch)


def _hugging_face(data: Any) -> Iterator[pa.Table]:
    """The image files as they are stored, whatever format or transform has been set."""
    for batch in data.with_format("arrow").iter(ROWS_AT_ONCE):
        if data.features is None:
            yield batch
            continue
        columns = {name: batch[name].combine_chunks() for name in data.features}
        for name, feature in data.features.items():
            if type(feature).__name__ == "Image":
                columns[name] = feature.embed_storage(columns[name])
        yield pa.table(columns, metadata=data.features.arrow_schema.metadata)


def _torch(data: Any) -> Iterator[pa.Table]:
    names, records = _class_names(data), map(_record, _items(data))
    while batch := list(islice(records, ROWS_AT_ONCE)):
        columns = {
            key: [_text(record.get(key)) for record in batch] for key in batch[0] if key != "image"
        }
        columns["label"] = [names.get(label, label) for label in columns["label"]]
        yield pa.table({"image": [_encoded(record["image"]) for record in batch], **columns})


def _items(data: Any) -> Iterable[Any]:
    if isinstance(data, IterableDataset):
        return data
    if hasattr(data, "samples") and getattr(data, "transforms", "") is None:
        return list(data.samples)  # an ImageFolder's files, which are far smaller than its pixels
    if len(data) and len({_encoded(_record(data[0])["image"]) for _ in range(8)}) > 1:
        raise DataError(
            "The data set gives another image each time it is read. Take its random transforms "
            "out: Metatrail augments by itself, and never the test images."
        )
    return (data[index] for index in range(len(data)))


def _class_names(data: Any) -> dict[str, str]:
    while not hasattr(data, "classes") and hasattr(data, "dataset"):  # a Subset
        data = data.dataset
    names = list(map(str, getattr(data, "classes", ())))
    is_usable = len(set(names)) == len(names) and not getattr(data, "target_transform", None)
    return {str(number): name for number, name in enumerate(names)} if is_usable else {}


def _record(item: Any) -> dict[str, Any]:
    if isinstance(item, tuple | list) and len(item) in (2, 3):
        return dict(zip(("image", "label", "group"), item, strict=False))
    keys = list(map(str, item)) if isinstance(item, Mapping) else []
    image, label = called(keys, (*PATHS[::-1], "img")), called(keys, (*LABELS, "target"))
    if not (image and label):
        raise DataError(f"The data set has an item of the type {type(item).__name__}. {ITEMS}")
    others = {key: item[key] for key in ("group", "split", "domain", "task") if key in item}
    return {"image": item[image], "label": item[label], **others}


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if (array := np.asarray(value)).size != 1:
        raise DataError(f"A label has {array.size} values. Give each image one name or number.")
    return str(array.item())


def _encoded(image: Any) -> bytes:
    """An image file, without loss."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    image = ImageOps.exif_transpose(image) if isinstance(image, Image.Image) else _from_array(image)
    file = io.BytesIO()
    image.save(file, "TIFF" if image.mode in ("F", "I", "CMYK") else "PNG", compress_level=1)
    return file.getvalue()


def _from_array(values: Any) -> Image.Image:
    array = np.asarray(values)
    if array.ndim == 3 and array.shape[0] in CHANNELS and array.shape[-1] not in CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in CHANNELS)):
        raise DataError(
            f"An image has the shape {list(np.shape(values))}. Give it a height and a width, with "
            "1, 3 or 4 channels before or after them."
        )
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8 and not (array.dtype == np.uint16 and array.ndim == 2):
        raise DataError(
            f"An image has {array.dtype} values from {array.min():g} to {array.max():g}. Give "
            "uint8, or floats from 0 to 1: take out any Normalize, which Metatrail does itself."
        )
    return Image.fromarray(array)

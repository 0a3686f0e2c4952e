"""JSON and JSON Lines, as annotation tools and data frames write them."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from metatrail.datasets.files.archives import Name, read_bytes
from metatrail.datasets.sources.own.tables.readers.grids import as_text
from metatrail.datasets.sources.own.tables.table import SEVERAL, Columns, Table
from metatrail.datasets.types import Picture

PATH_KEY = re.compile(r"(ima?ge?s?|files?|paths?|names?|ids?|[ _-])+", re.IGNORECASE)


def read_json(name: Name, source: Picture) -> list[Table]:
    text = read_bytes(source).decode("utf-8-sig")
    try:
        records = _records(json.loads(text))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        records = (json.loads(line) for line in io.StringIO(text, newline=None) if line.strip())
    columns, count = as_columns(records)
    return [Table(name, source, columns, range(1, count + 1))]


def as_columns(records: Iterable[Any]) -> tuple[Columns, int]:
    """A column for each path of keys, such as `data.image`, and the number of rows."""
    columns: Columns = defaultdict(list)
    count = 0
    for record in records:
        if not isinstance(record, dict):
            values = record if isinstance(record, list) else [record]
            record = {str(number): value for number, value in enumerate(values, 1)}
        cells: dict[str, dict[str, None]] = defaultdict(dict)
        for key, text in _leaves(record, ""):
            cells[key][text] = None
        for key, texts in cells.items():
            columns[key] += [*[""] * (count - len(columns[key])), SEVERAL.join(texts)]
        count += 1
    return {key: each + [""] * (count - len(each)) for key, each in columns.items()}, count


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for inner, each in value.items():
            yield from _leaves(each, f"{key}.{inner}" if key else inner)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, key)
    else:
        yield key, as_text(value)


def _records(content: Any) -> Iterable[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    if {"images", "annotations", "categories"} <= content.keys():
        return _coco(content)
    lists = {
        key: list(value.values()) if isinstance(value, dict) else value
        for key, value in content.items()
        if isinstance(value, list | dict)
    }
    for key, cells in lists.items():
        if PATH_KEY.fullmatch(key) and cells and isinstance(cells[0], str | int):  # by column
            columns = {key: each for key, each in lists.items() if len(each) == len(cells)}
            rows = zip(*columns.values(), strict=True)
            return (dict(zip(columns, row, strict=True)) for row in rows)
    # The keys are the images, or what their lists have in common: a label or a split.
    return (
        {"key": key} | _keyed(each)
        for key, value in content.items()
        for each in (value if isinstance(value, list) else [value])
    )


def _keyed(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(number): each for number, each in enumerate(value, 1)}
    return value if isinstance(value, dict) else {"value": value}


def _coco(content: dict[str, Any]) -> Iterator[dict[str, Any]]:
    names = {each["id"]: each["name"] for each in content["categories"]}
    if len(set(names.values())) < len(names):
        names = {number: f"{name} ({number})" for number, name in names.items()}
    labels = defaultdict(list)
    for each in content["annotations"]:
        labels[each["image_id"]].append(names[each["category_id"]])
    return (
        {"file_name": each["file_name"], "category": labels[each["id"]]}
        for each in content["images"]
    )

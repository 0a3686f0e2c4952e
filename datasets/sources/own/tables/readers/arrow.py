"""Parquet and Arrow files, which may hold the images themselves, as Hugging Face's do."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.parquet

from metatrail.datasets.files import archives
from metatrail.datasets.files.archives import Files, Name
from metatrail.datasets.sources.own.tables.readers.records import as_columns
from metatrail.datasets.sources.own.tables.table import Columns, Table
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Picture

ROWS_AT_ONCE = 64  # of photos
LONGEST_LIST = 16  # values in a cell; more are features and not labels


def read_arrow(name: Name, source: Picture) -> list[Table]:
    columns: Columns = defaultdict(list)
    embedded, count = set(), 0
    for batch in _batches(source):
        for title, cells in zip(batch.schema.names, batch.columns, strict=True):
            if (files := _files(cells)) is not None and files.null_count < len(files):
                embedded.add(title)
            for key, texts in _as_text(title, cells, _class_names(batch.schema, title)).items():
                columns[key] += [*[""] * (count - len(columns[key])), *texts]
        count += len(batch)
    whole = {key: each + [""] * (count - len(each)) for key, each in columns.items()}
    return [Table(name, source, whole, range(1, count + 1), embedded=sorted(embedded))]


def unpacked(tables: Sequence[tuple[Table, str]], cache: Path) -> Files:
    """The images in a column of each table, named `(table's name..., row number)`."""

    def fill(archive: ZipFile) -> None:
        for index, (table, column) in enumerate(tables):
            numbers = iter(table.numbers)
            for batch in _batches(table.source):
                files = _files(batch[column])
                assert files is not None
                archives.keep_room(cache, files.nbytes, str(table))
                for content, number in zip(files.to_pylist(), numbers, strict=False):
                    # Augmented copies are known by the names that their files had.
                    had = PurePosixPath(table.columns[column][number - 1]).name.lstrip(".~")
                    if content is not None:
                        archive.writestr(f"{index}/{number}/{had or number}", content)

    version = str([(t.source, archives.stamp(t.source.path), column) for t, column in tables])
    archive = archives.repacked(tables[0][0].name[-1], version, cache, fill)
    files, _ = archives.list_files(archive, cache)
    return {(*tables[int(n[0])][0].name, n[1]): picture for n, picture in files.items()}


def _batches(source: Picture) -> Iterator[pa.RecordBatch]:
    try:
        with archives.opened(source) as file:
            if (source.member or source.path).lower().endswith(".parquet"):
                yield from pa.parquet.ParquetFile(file).iter_batches(ROWS_AT_ONCE)
            else:
                yield from pa.ipc.open_stream(file)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"Cannot read {source}: {error}. Save it again.") from None


def _files(cells: pa.Array) -> pa.Array | None:
    if pa.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0:
        return cells.flatten()[cells.type.get_field_index("bytes")]
    return cells if pa.types.is_binary(cells.type) or pa.types.is_large_binary(cells.type) else None


def _as_text(title: str, cells: pa.Array, class_names: list[str] | None) -> Columns:
    if _files(cells) is not None:
        has_path = pa.types.is_struct(cells.type) and cells.type.get_field_index("path") >= 0
        cells = cells.field("path") if has_path else pa.nulls(len(cells))
    if pa.types.is_nested(cells.type):
        if hasattr(cells, "values") and len(cells.flatten()) > LONGEST_LIST * len(cells):
            return {}
        return as_columns({title: cell} for cell in cells.to_pylist())[0]
    texts = [text.strip() for text in cells.cast(pa.string()).fill_null("").to_pylist()]
    if class_names:  # -1 stands for no label
        known = {str(number): name for number, name in enumerate(class_names)} | {"-1": ""}
        return {title: [known.get(text, text) for text in texts]}
    return {title: texts}


def _class_names(schema: pa.Schema, title: str) -> list[str] | None:
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = about.get("info", {}).get("features", {}).get(title)
    return feature.get("names") if isinstance(feature, dict) else None

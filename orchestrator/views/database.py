"""The file `mlflow.db`: checking it, replacing it, and telling it where its folder now lies."""

import os
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from metatrail.orchestrator.store import Store, now_ms

FILE, ARTIFACTS = "mlflow.db", "artifacts"
DAMAGED = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}

# Read on import: HOME points elsewhere while Ray starts, which is when a database is made.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "metatrail")


def sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL  # it knows how its own version wants `%` and `?` written

    return URL.create("sqlite", database=str(path)).render_as_string()


def prepare(store: Store, version: str, migrate: Callable[[Path], object]) -> None:
    """Replace a database that is missing, damaged or of another schema, whole or not at all.

    The old one goes to `replaced/`. `migrate` makes an empty one for this `version` of MLflow.
    """
    path = store.folder / FILE
    empty, schema = _empty_database(version, migrate)
    if _schema_if_sound(path) == schema:
        return
    if path.exists():
        (store.folder / "replaced").mkdir(exist_ok=True)
        path.rename(store.folder / "replaced" / f"mlflow-{now_ms()}.db")
    for leftover in ("journal", "wal", "shm"):  # SQLite would play these into the new file
        path.with_name(f"{FILE}-{leftover}").unlink(missing_ok=True)
    store.write(FILE, empty)


def _schema_if_sound(path: Path) -> str:
    """Raises for a database that is only locked or unreadable, so that it is not replaced."""
    if not path.is_file():
        return ""
    try:
        with closing(sqlite3.connect(path)) as database:
            revision = database.execute("SELECT version_num FROM alembic_version").fetchone()
            sound = revision and database.execute("PRAGMA quick_check").fetchone() == ("ok",)
            return str(revision[0]) if sound else ""
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF in DAMAGED:
            return ""
        raise


def _empty_database(version: str, migrate: Callable[[Path], object]) -> tuple[bytes, str]:
    """MLflow's migrations take a second, so their result is kept for each of its versions."""
    kept = CACHE / f"empty-mlflow-{version}.db"
    with suppress(OSError, sqlite3.Error):
        if schema := _schema_if_sound(kept):
            return kept.read_bytes(), schema
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, FILE)
        migrate(made)
        content, schema = made.read_bytes(), _schema_if_sound(made)
    with suppress(OSError):  # without a cache, it only takes longer
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = kept.with_suffix(f".{os.getpid()}")  # other sweeps may be doing the same
        partial.write_bytes(content)
        partial.replace(kept)
    return content, schema


def relocate(path: Path, sweep_tag: str) -> None:
    """MLflow stores absolute paths to artifacts, and has no call that changes them."""
    root = (path.parent / ARTIFACTS).as_uri()
    ours = """(experiment_id = 0
        OR experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key = :tag))"""
    of_run = ":root || '/' || run_uuid || '/artifacts'"
    with closing(sqlite3.connect(path)) as database, database:
        for table, column, place in [
            ("experiments", "artifact_location", ":root"),
            ("runs", "artifact_uri", of_run),
        ]:
            database.execute(
                f"UPDATE {table} SET {column} = {place} WHERE {ours} AND {column} != {place}",
                {"root": root, "tag": sweep_tag},
            )

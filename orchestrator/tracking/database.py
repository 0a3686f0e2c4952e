"""The file `mlflow.db`: checking it, replacing it, and telling it where its folder now lies."""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from metatrail.datasets.cache import default_cache, locked, replacing
from metatrail.datasets.specs import DataError
from metatrail.orchestrator.storage.store import Store, now_ms

FILE, ARTIFACTS = "mlflow.db", "artifacts"
DAMAGED = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}

Migration = Callable[[Path], object]


def sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL  # it knows how its own version wants `%` and `?` written

    return URL.create("sqlite", database=str(path)).render_as_string()


def prepare(store: Store, version: str, create: Migration, upgrade: Migration) -> None:
    """Replace a database that is missing, damaged or of another schema, whole or not at all.

    The old one goes to `replaced/`. `create` makes an empty one for this `version` of MLflow.
    """
    path = store.folder / FILE
    content, schema = _empty_database(version, create)
    found = _schema_if_sound(path)
    if found == schema:
        return
    if found:
        content = _upgraded(path, upgrade) or content
    if path.exists():
        (store.folder / "replaced").mkdir(exist_ok=True)
        shutil.copyfile(path, store.folder / "replaced" / f"mlflow-{now_ms()}.db")
    for leftover in ("journal", "wal", "shm"):  # SQLite would play these into the new file
        path.with_name(f"{FILE}-{leftover}").unlink(missing_ok=True)
    store.write(FILE, content)


def _upgraded(path: Path, upgrade: Migration) -> bytes | None:
    """An older MLflow's database, with the user's edits. A newer one's cannot be brought back."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copyfile(path, Path(folder, FILE)))
        try:
            upgrade(copy)
        except Exception:  # Alembic's, SQLAlchemy's or any migration's own
            return None
        return copy.read_bytes()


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


def _empty_database(version: str, create: Migration) -> tuple[bytes, str]:
    """MLflow's migrations take a second, so their result is kept for each of its versions."""
    kept = default_cache() / "mlflow" / f"empty-{version}.db"
    with suppress(OSError, sqlite3.Error):
        if schema := _schema_if_sound(kept):
            return kept.read_bytes(), schema
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, FILE)
        create(made)
        content, schema = made.read_bytes(), _schema_if_sound(made)
    with suppress(DataError), locked(kept), replacing(kept) as draft:  # or it only takes longer
        draft.write_bytes(content)
    return content, schema


def relocate(uri: str, experiment_id: str, folder: Path, own_database: bool) -> None:
    """MLflow stores absolute paths to artifacts, and has no call that changes them."""
    from sqlalchemy import String, column, create_engine, literal, table

    root = literal((folder / ARTIFACTS).as_uri(), String)
    ours = column("experiment_id").in_([int(experiment_id), *([0] if own_database else [])])
    of_run = root + "/" + column("run_uuid", String) + "/artifacts"
    of_model = root + "/models/" + column("model_id", String) + "/artifacts"
    engine = create_engine(uri)
    with engine.begin() as database:
        for name, field, place in [
            ("experiments", "artifact_location", root),
            ("runs", "artifact_uri", of_run),
            ("logged_models", "artifact_location", of_model),
        ]:
            stale = table(name, column(field)).update().where(ours, column(field) != place)
            database.execute(stale.values({field: place}))
    engine.dispose()


def delete_metrics(uri: str, run_id: str, names: set[str]) -> None:
    """MLflow has no call for this either."""
    from sqlalchemy import column, create_engine, table

    engine = create_engine(uri)
    with engine.begin() as database:
        for name in ("metrics", "latest_metrics"):
            ours = column("run_uuid") == run_id, column("key").in_(names)
            database.execute(table(name).delete().where(*ours))
    engine.dispose()

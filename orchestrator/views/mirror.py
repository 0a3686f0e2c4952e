"""The one module that imports MLflow. It makes an experiment's runs equal to those it is given.

MLflow itself is the only record of what has been sent, so a kill at any moment loses nothing and
repeats nothing: a run is created together with the tags that identify it, and each update is the
difference between what the run holds and what it should.
"""

import math
import os
import secrets
import sqlite3
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import Engine, event

from metatrail.orchestrator.store import Store
from metatrail.orchestrator.views import database
from metatrail.orchestrator.views.address import Address
from metatrail.orchestrator.views.runs import Run, as_key

SWEEP, KEY, CREATED, FILES = (f"metatrail.{name}" for name in ("sweep", "key", "created", "files"))
PARENT = "mlflow.parentRunId"
STEP, REVISION = "step", "revision"  # metrics that say how far a run's other metrics have got


@dataclass
class Held:
    """What MLflow holds of one run."""

    id: str
    artifact_uri: str
    status: str
    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]  # the latest of each

    @classmethod
    def of(cls, run: mlflow.entities.Run) -> "Held":
        info, data = run.info, run.data
        return cls(
            info.run_id, info.artifact_uri, info.status, data.tags, data.params, data.metrics
        )


class Mirror:
    def __init__(self, store: Store, tracking_uri: str | None) -> None:
        self.store, self.local = store, tracking_uri is None
        self.engine = self._open_database() if self.local else None
        self.uri = tracking_uri or database.sqlite_uri(store.folder / database.FILE)
        self.client = mlflow.MlflowClient(self.uri)
        address = Address.read(store)
        if address is None:
            address = Address(secrets.token_hex(5))
            address.save(store)
        self.experiment_id = self._experiment("local" if self.local else address.sweep_id)
        if address.experiment_id != self.experiment_id:
            address.experiment_id = self.experiment_id
            address.save(store)
        self.held: dict[str, Held] = {}
        self.unsent: dict[str, Exception] = {}  # why a run's artifacts are missing
        self._list_runs()

    def close(self) -> None:
        if self.engine:
            self.engine.dispose()

    def put(self, run: Run, parent: str | None = None, retract: bool = False) -> None:
        """`retract` blanks totals that the run no longer has, since a metric cannot be deleted."""
        tags = run.tags | ({PARENT: self.held[parent].id} if parent else {})
        held = self._held_for(run, tags)
        tags = {name: "" for name in held.tags if name.startswith("winner.")} | tags
        new_tags = {name: text for name, text in tags.items() if text != held.tags.get(name, "")}
        new_params = {name: text for name, text in run.params.items() if name not in held.params}
        metrics = _new_points(run, held) + _new_totals(run, held, retract)
        if metrics or new_params or any(new_tags.values()):
            params = [Param(name, text) for name, text in new_params.items()]
            set_tags = [RunTag(name, text) for name, text in new_tags.items() if text]
            self.client.log_batch(held.id, metrics, params, set_tags, synchronous=True)
        for name in [name for name, text in new_tags.items() if not text]:
            self.client.delete_tag(held.id, name)
        held.tags |= new_tags
        held.params |= new_params
        held.metrics |= {metric.key: metric.value for metric in metrics}
        self._set_status(held, run.status, run.end_ms)
        try:
            self._send_files(run, held)
            self.unsent.pop(run.key, None)
        except Exception as error:  # a server's artifact store can fail alone; the rest goes on
            self.unsent[run.key] = error

    def kill_running(self) -> None:
        for held in self.held.values():
            if held.status == "RUNNING":
                self._set_status(held, "KILLED")

    def _held_for(self, run: Run, tags: dict[str, str]) -> Held:
        if run.key in self.held and self.held[run.key].tags.get(CREATED, "") != run.created:
            self._discard(self.held.pop(run.key))
        if run.key not in self.held:
            first = {k: v for k, v in (tags | {KEY: run.key, CREATED: run.created}).items() if v}
            made = self.client.create_run(self.experiment_id, run.start_ms, first)
            self.held[run.key] = Held.of(made)
        return self.held[run.key]

    def _send_files(self, run: Run, held: Held) -> None:
        lost = self.local and not (self.store.folder / database.ARTIFACTS / held.id).exists()
        for files in run.files:
            tag = f"{FILES}.{files.name}"
            if lost or files.version != held.tags.get(tag):
                # The client would remember where a run's artifacts lay before the folder moved.
                repository = get_artifact_repository(held.artifact_uri, tracking_uri=self.uri)
                with tempfile.TemporaryDirectory() as folder:
                    for name, content in files.make().items():
                        Path(folder, name).parent.mkdir(exist_ok=True)
                        Path(folder, name).write_bytes(content)
                    repository.log_artifacts(folder)
                self.client.set_tag(held.id, tag, files.version, synchronous=True)
                held.tags[tag] = files.version

    def _set_status(self, held: Held, status: str, end_ms: int | None = None) -> None:
        if status == held.status:
            return
        if status == "RUNNING":
            self.client.update_run(held.id, status)
        else:
            self.client.set_terminated(held.id, status, end_ms)
        held.status = status

    def _discard(self, held: Held) -> None:
        """MLflow keeps it among the deleted runs."""
        if held.status == "RUNNING":
            self._set_status(held, "KILLED")
        self.client.delete_run(held.id)

    def _list_runs(self) -> None:
        runs, token = [], None
        while True:
            page = self.client.search_runs([self.experiment_id], max_results=5000, page_token=token)
            runs += [Held.of(run) for run in page if KEY in run.data.tags]
            if not (token := page.token):
                break
        # A server may have created a run after we gave up waiting for it and asked again.
        for held in sorted(runs, key=lambda held: -len(held.metrics)):
            if self.held.setdefault(held.tags[KEY], held) is not held:
                self._discard(held)

    def _experiment(self, sweep_id: str) -> str:
        found = self.client.search_experiments(
            ViewType.ALL, filter_string=f"tags.`{SWEEP}` = '{sweep_id}'"
        )
        if found:
            if found[0].lifecycle_stage != "active":
                self.client.restore_experiment(found[0].experiment_id)
            return str(found[0].experiment_id)
        name = self.store.sweep().name[:200] + ("" if self.local else f"-{sweep_id}")
        served = self.uri.startswith(("http:", "https:", "databricks"))  # it places them itself
        artifacts = None if served else (self.store.folder / database.ARTIFACTS).as_uri()
        tags = {SWEEP: sweep_id, "mlflow.experimentKind": "custom_model_development"}
        return str(self.client.create_experiment(name, artifacts, tags))

    def _open_database(self) -> Engine:
        path = self.store.folder / database.FILE

        def opened(file: Path) -> Engine:
            """MLflow keeps one pool for each path, which may still hold a deleted file open."""
            engine: Engine = SqlAlchemyStore(database.sqlite_uri(file), path.parent.as_uri()).engine
            engine.dispose()
            if not event.contains(engine, "connect", _skip_disk_waits):
                event.listen(engine, "connect", _skip_disk_waits)
            return engine

        database.prepare(self.store, mlflow.__version__, opened)
        database.relocate(path, SWEEP)
        return opened(path)


def web_app(backend_uri: str, artifacts: Path) -> Any:
    """MLflow's UI, to serve from this process.

    `mlflow ui` would import MLflow twice more, in processes that outlive a killed parent. These
    variables are how it configures the last of them.
    """
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = backend_uri
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = artifacts.as_uri()
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    os.environ["MLFLOW_ENABLE_AI_GATEWAY"] = "false"
    with warnings.catch_warnings(action="ignore"):  # of its own use of deprecated libraries
        from mlflow.server.fastapi_app import app

    return app


def _skip_disk_waits(connection: sqlite3.Connection, _: object) -> None:
    """A kill is still safe. A power cut may damage the file, which is then rebuilt."""
    connection.execute("PRAGMA synchronous = OFF")


def _new_points(run: Run, held: Held) -> list[Metric]:
    """A point's step comes last. Should a batch be cut short, MLflow drops exact repeats."""
    return [
        Metric(as_key(name), value, point.time_ms, point.step)
        for point in run.curve
        if point.step > held.metrics.get(STEP, 0)
        for name, value in (point.metrics | {"score": point.score, STEP: point.step}).items()
    ]


def _new_totals(run: Run, held: Held, retract: bool) -> list[Metric]:
    stale = {name: math.nan for name in held.metrics if retract and name != REVISION}
    totals = {
        name: float(value) if math.isfinite(value) else math.nan
        for name, value in (stale | run.totals).items()
    }
    changed = {
        name: value
        for name, value in totals.items()
        if name not in held.metrics or str(value) != str(float(held.metrics[name]))  # NaN too
    }
    step = run.step
    if step is None:
        step = int(held.metrics.get(REVISION, -1)) + 1
        changed |= {REVISION: step} if changed else {}
    return [Metric(name, value, run.end_ms, step) for name, value in changed.items()]

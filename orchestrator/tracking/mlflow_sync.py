"""Makes an MLflow experiment's runs equal to those it is given.

MLflow itself is the only record of what has been sent, so a kill at any moment loses nothing and
repeats nothing: a run is created together with the tags that identify it, and each update is the
difference between what the run holds and what it should. What a user has done in MLflow stays.
"""

import json
import math
import os
import sqlite3
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunTag, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.db.utils import _upgrade_db
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils.databricks_utils import get_databricks_host_creds
from mlflow.utils.rest_utils import http_request, verify_rest_response
from sqlalchemy import Engine, create_engine, event

from metatrail.orchestrator.config.tracking_uri import DATABASES
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking import database
from metatrail.orchestrator.tracking.experiment_link import ExperimentLink
from metatrail.orchestrator.tracking.logged_models import MODEL, LoggedModels
from metatrail.orchestrator.tracking.runs import CURVE, TOTALS, Files, Run, as_key
from metatrail.orchestrator.tracking.tag_merge import tag_changes

SWEEP, KEY, CREATED, FILES = (f"metatrail.{name}" for name in ("sweep", "key", "created", "files"))
PARENT, DESCRIPTION = "mlflow.parentRunId", "mlflow.note.content"
LINKED = {"graph": ("Block graph", "block_graph.svg"), "report": ("Report", "report.html")}
WHO_AM_I = "/api/2.0/preview/scim/v2/Me"  # on Databricks
ASIDE = "metatrail.set_aside"  # on a run that we deleted, and so may restore
LONGEST_DIGEST = 36
STEP, REVISION = "step", "revision"  # metrics that say how far a run's other metrics have got


@dataclass
class Held:
    """What MLflow holds of one run."""

    id: str
    artifact_uri: str
    status: str
    deleted: bool
    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]  # the latest of each
    has_data: bool

    @classmethod
    def of(cls, run: mlflow.entities.Run) -> "Held":
        info, data = run.info, run.data
        deleted = info.lifecycle_stage != "active"
        held = data.tags, data.params, data.metrics, bool(run.inputs and run.inputs.dataset_inputs)
        return cls(info.run_id, info.artifact_uri, info.status, deleted, *held)


class MlflowSync:
    def __init__(self, store: Store, tracking_uri: str | None) -> None:
        self.store, self.local = store, tracking_uri is None
        self.engine = self._open_database() if self.local else None
        self.uri = tracking_uri or database.sqlite_uri(store.folder / database.FILE)
        self.client = mlflow.MlflowClient(self.uri)
        address = ExperimentLink.of(store)
        self.experiment_id = self._experiment("local" if self.local else address.sweep_id)
        if address.experiment_id != self.experiment_id:
            address.experiment_id = self.experiment_id
            address.save(store)
        self.held: dict[str, dict[str, Held]] = {}  # by key, then by `Run.created`
        self.unsent: dict[str, Exception] = {}  # why a run's artifacts are missing
        self.is_database = self.uri.partition(":")[0].partition("+")[0] in DATABASES
        if self.is_database:
            database.relocate(self.uri, self.experiment_id, store.folder, self.local)
        self._checked: set[tuple[str, str]] = set()  # runs' files that are known to be there
        self._list_runs()

    @cached_property
    def models(self) -> LoggedModels:
        return LoggedModels(self.client, self.experiment_id)

    def save_views(self, tags: dict[str, str]) -> None:
        held = self.client.get_experiment(self.experiment_id).tags
        for name, text in tags.items() - held.items():
            self.client.set_experiment_tag(self.experiment_id, name, text)

    def close(self) -> None:
        if self.engine:
            self.engine.dispose()

    def put(self, run: Run, parent: Run | None = None, retract: bool = False) -> None:
        """`retract` blanks totals that the run no longer has, since a metric cannot be deleted."""
        tags = run.tags | {CREATED: run.created, ASIDE: ""}
        if parent:
            if parent.created not in self.held.get(parent.key, {}):
                self.put(parent)
            tags[PARENT] = self._held_for(parent, parent.tags).id
        held = self._held_for(run, tags)
        if held.deleted:  # by the user
            return
        if run.curve and run.tags.get(CURVE) != held.tags.get(CURVE) and STEP in held.metrics:
            self._forget_curve(run, held)
        if run.data and not held.has_data:
            name, digest = run.data
            data = Dataset(name, digest[:LONGEST_DIGEST], "code", "{}")
            self.client.log_inputs(held.id, [DatasetInput(data)])
            held.has_data = True
        new_params = {name: text for name, text in run.params.items() if name not in held.params}
        metrics = _new_points(run, held) + _new_totals(run, held, retract)
        if metrics or new_params:
            params = [Param(name, text) for name, text in new_params.items()]
            self.client.log_batch(held.id, metrics, params, synchronous=True)
        held.params |= new_params
        held.metrics |= {metric.key: metric.value for metric in metrics}
        self._set_tags(held, tags | ({} if parent else {DESCRIPTION: self._links(run, held)}))
        self._set_status(held, run.status, run.end_ms)
        try:
            for files in run.files:
                self._send(files, held)
            if retract:
                self._set_model(run, held)
            self.unsent.pop(run.key, None)
        except Exception as error:  # a server's artifact store can fail alone; the rest goes on
            self.unsent[run.key] = error

    def settled(self) -> set[str]:
        """The keys of runs that have ended and have all their files."""
        ended = {held.tags[KEY] for held in self._active() if held.status != "RUNNING"}
        return ended - self.unsent.keys()

    def kill_running(self) -> None:
        for held in self._active():
            if held.status == "RUNNING":
                self._set_status(held, "KILLED")

    def set_aside_all_but(self, keys: set[str]) -> Iterator[None]:
        """Other sweeps' runs wait among the deleted ones, until their sweep is run again."""
        for held in self._active():
            if held.tags[KEY] not in keys:
                self._set_aside(held)
                yield

    def _links(self, run: Run, held: Held) -> str:
        page = f"#/experiments/{self.experiment_id}/runs/{held.id}/artifacts"
        paths = {path for files in run.files for path in files.paths}
        return " · ".join(
            f"[{label}]({page}/{path})"
            for name, (label, path) in LINKED.items()
            if path in paths or f'"{path}"' in held.tags.get(f"{FILES}.{name}", "")
        )

    def _forget_curve(self, run: Run, held: Held) -> None:
        """More seeds give a learner another mean curve. A server has to keep the old points too."""
        if self.is_database:
            names = {"score", STEP, *(as_key(name) for x in run.curve for name in x.metrics)}
            database.delete_metrics(self.uri, held.id, names)
        del held.metrics[STEP]

    def _set_model(self, run: Run, held: Held) -> None:
        """One that the user has deleted is not made again, since its run still has its version."""
        if held.tags.get(MODEL) != (run.model and run.model.files.version):
            self._remove_model(held)
        if run.model and MODEL in held.tags:
            self.models.mend(run.model, held.id)
        elif run.model:
            self.models.remove(held.id)  # any that a kill has left half made
            self.models.add(run.model, held.id, run.end_ms, int(held.metrics.get(REVISION, 0)))
            self.client.set_tag(held.id, MODEL, run.model.files.version, synchronous=True)
            held.tags[MODEL] = run.model.files.version

    def _remove_model(self, held: Held) -> None:
        if MODEL in held.tags:
            self.client.delete_tag(held.id, MODEL)
            del held.tags[MODEL]
            self.models.remove(held.id)

    def _active(self) -> list[Held]:
        return [held for runs in self.held.values() for held in runs.values() if not held.deleted]

    def _held_for(self, run: Run, tags: dict[str, str]) -> Held:
        namesakes = self.held.setdefault(run.key, {})
        if run.created not in namesakes and self._is_parent(namesakes.get(""), run.children):
            namesakes[run.created] = namesakes.pop("")
        for created, other in namesakes.items():
            if created != run.created and not other.deleted:
                self._set_aside(other)
        if run.created not in namesakes:
            wanted = tags | {CREATED: run.created}
            first = {name: text for name, text in tag_changes(None, wanted).items() if text}
            made = self.client.create_run(self.experiment_id, run.start_ms, first | {KEY: run.key})
            namesakes[run.created] = Held.of(made)
        held = namesakes[run.created]
        if held.deleted and held.tags.get(ASIDE):
            self.client.restore_run(held.id)
            held.deleted = False
        return held

    def _is_parent(self, held: Held | None, keys: Iterable[str]) -> bool:
        """Format 1 did not say which settings a learner's run was of, but its trials' runs do."""
        runs = (run for key in keys for run in self.held.get(key, {}).values())
        current = (run for run in runs if run.tags.get("in_sweep") == "true")
        return held is not None and any(run.tags.get(PARENT) == held.id for run in current)

    def _set_aside(self, held: Held) -> None:
        if held.tags.get(ASIDE):  # and yet active: the user has restored it
            return
        if held.status == "RUNNING":
            self._set_status(held, "KILLED")
        sent = held.tags.get(f"{FILES}.model", "[")
        if not sent.startswith("[") and "training.finetune_steps" in held.params:
            # An online model of format 1, which holds training images.
            get_artifact_repository(held.artifact_uri, self.uri).delete_artifacts("model")
        self._remove_model(held)
        self._set_tags(held, {ASIDE: "true", "in_sweep": "false"}, only=True)
        self.client.delete_run(held.id)
        held.deleted = True

    def _set_tags(self, held: Held, wanted: dict[str, str], only: bool = False) -> None:
        # Format 1 kept no record of what it wrote. Notes that several runs share were its own.
        unsure = [
            "mlflow.runName",
            DESCRIPTION,
            *(["notes"] * (held.tags.get("notes") not in self._common_notes)),
        ]
        if not tag_changes(held.tags, wanted, only, unsure):
            return
        held.tags = self.client.get_run(held.id).data.tags  # the user may be editing it now
        changes = tag_changes(held.tags, wanted, only, unsure)
        for name in [name for name, text in changes.items() if not text]:
            self.client.delete_tag(held.id, name)
        tags = [RunTag(name, text) for name, text in changes.items() if text]
        self.client.log_batch(held.id, tags=tags, synchronous=True)
        held.tags |= changes

    def _send(self, files: Files, held: Held) -> None:
        """A new version whole, or else those of its files that have gone missing."""
        tag, content = f"{FILES}.{files.name}", json.dumps([files.version, *files.paths])
        if held.tags.get(tag) == content and (held.id, files.name) in self._checked:
            return
        # The client would remember where a run's artifacts lay before the folder moved.
        repository = get_artifact_repository(held.artifact_uri, tracking_uri=self.uri)
        earlier = json.loads(sent)[1:] if (sent := held.tags.get(tag, "")).startswith("[") else []
        folders = {path.rpartition("/")[0] or None for path in (*files.paths, *earlier)}
        present = {file.path for each in folders for file in repository.list_artifacts(each)}
        if wanted := {*files.paths} - (present if sent == content else set()):
            with files.written(wanted) as folder:
                repository.log_artifacts(folder)
        for outdated in present.intersection(earlier).difference(files.paths):
            repository.delete_artifacts(outdated)
        if sent != content:
            self.client.set_tag(held.id, tag, content, synchronous=True)
            held.tags[tag] = content
        self._checked.add((held.id, files.name))

    def _set_status(self, held: Held, status: str, end_ms: int | None = None) -> None:
        if status == held.status:
            return
        if status == "RUNNING":
            self.client.update_run(held.id, status)
        else:
            self.client.set_terminated(held.id, status, end_ms)
        held.status = status

    def _list_runs(self) -> None:
        runs, token = [], None
        while True:
            page = self.client.search_runs(
                [self.experiment_id], "", ViewType.ALL, max_results=5000, page_token=token
            )
            runs += [Held.of(run) for run in page if KEY in run.data.tags]
            if not (token := page.token):
                break
        notes = Counter(held.tags.get("notes") for held in runs)
        self._common_notes = {text for text, count in notes.items() if count > 1}
        # A server may have created a run after we gave up waiting for it and asked again.
        for held in sorted(runs, key=lambda held: (held.deleted, -len(held.metrics))):
            namesakes = self.held.setdefault(held.tags[KEY], {})
            first = namesakes.setdefault(held.tags.get(CREATED, ""), held)
            if first is not held and not held.deleted:
                self._set_status(held, "KILLED")
                self.client.delete_run(held.id)

    def _experiment(self, sweep_id: str) -> str:
        found = self.client.search_experiments(
            ViewType.ALL, filter_string=f"tags.`{SWEEP}` = '{sweep_id}'"
        )
        if found:
            if found[0].lifecycle_stage != "active":
                file = database.FILE if self.local else "tracking.json"
                raise LookupError(
                    f"its experiment was deleted there. Restore it, or delete the sweep's {file} "
                    "to get a new one"
                )
            return str(found[0].experiment_id)
        name = self.store.sweep().name[:200] + ("" if self.local else f"-{sweep_id}")
        if self.uri.startswith("databricks"):  # whose experiments are paths in a workspace
            me = http_request(get_databricks_host_creds(self.uri), WHO_AM_I, "GET")
            name = f"/Users/{verify_rest_response(me, WHO_AM_I).json()['userName']}/{name}"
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

        def upgrade(file: Path) -> None:
            _upgrade_db(engine := create_engine(database.sqlite_uri(file)))
            engine.dispose()

        database.prepare(self.store, mlflow.__version__, opened, upgrade)
        return opened(path)


def web_app(backend_uri: str, artifacts: Path, script: bytes) -> Any:
    """MLflow's UI, to serve from this process, with a script that its page runs first.

    `mlflow ui` would import MLflow twice more, in processes that outlive a killed parent. These
    variables are how it configures the last of them.
    """
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = backend_uri
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = artifacts.as_uri()
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    os.environ["MLFLOW_ENABLE_AI_GATEWAY"] = "false"
    with warnings.catch_warnings(action="ignore"):  # of its own use of deprecated libraries
        from mlflow.server.fastapi_app import app
    from mlflow.server import app as pages

    index = Path(pages.static_folder or "", "index.html").read_bytes()
    pages.view_functions["serve"] = lambda: index.replace(b"<head>", b"<head>" + script)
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
    stale = {name: math.nan for name in held.metrics if retract and name.startswith(TOTALS)}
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

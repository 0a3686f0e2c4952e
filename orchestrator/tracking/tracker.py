"""Keep MLflow in step with the store, from a thread that the sweep never waits for."""

import logging
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote

from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.report.analysis import Comparison, Outcome
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking import database, trial_runs
from metatrail.orchestrator.tracking.first_screen import view_tags
from metatrail.orchestrator.tracking.learner_runs import learner_runs

if TYPE_CHECKING:
    from metatrail.orchestrator.tracking.mlflow_sync import MlflowSync

PAUSE_SECONDS = 1.0  # between rounds, so that a busy trial's changes go out together
LONGEST_PAUSE_SECONDS = 30.0  # while the server is down
CLOSING_ATTEMPTS = 3
STALL_SECONDS = 60.0  # how long closing waits without a single run getting through

PRIVATE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
QUIET = {
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # we retry, after asking what got through
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}


def configure_mlflow() -> None:
    """Call this before MLflow is imported."""
    os.environ.update(PRIVATE)
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # its errors quote the whole URI


class Tracker:
    """Enter it while holding the store's lock. MLflow's failures end up in `problem`."""

    def __init__(
        self,
        store: Store,
        tracking_uri: str | None,
        waiting: bool = False,
        only_at_the_end: bool = False,
    ) -> None:
        """One that is `waiting` sends nothing before the first `notify_sweep`."""
        self.store, self._uri, self._waiting = store, tracking_uri, waiting
        self.problem, self._only_at_the_end = "", only_at_the_end
        self._thread = threading.Thread(target=self._work, name="tracker", daemon=True)
        self._closing, self._abandoned = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._changed: dict[str, None] = {}  # trial ids, in order
        self._sweep_changed = False
        self._progressed_at = 0.0
        # The thread's own:
        self._sync: MlflowSync | None = None
        self._roles: dict[str, trial_runs.Role] = {}
        self._unreadable: dict[str, str] = {}

    def notify(self, trial_id: str) -> None:
        """This stored trial has changed."""
        with self._lock:
            self._changed[trial_id] = None

    def notify_sweep(self) -> None:
        """`sweep.json` has changed."""
        with self._lock:
            self._sweep_changed, self._waiting = True, False

    def __enter__(self) -> Self:
        configure_mlflow()
        self._thread.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._progressed_at = time.monotonic()
        self._closing.set()
        try:
            while self._thread.is_alive():
                if time.monotonic() - self._progressed_at > STALL_SECONDS:
                    self._report("it does not answer")
                    break
                self._thread.join(0.5)
        except KeyboardInterrupt:
            self._report("interrupted")
            raise
        finally:
            self._abandoned.set()

    def _work(self) -> None:
        pause, attempts_left = PAUSE_SECONDS, CLOSING_ATTEMPTS
        if self._only_at_the_end:
            self._closing.wait()
        while not self._abandoned.is_set():
            live = not self._closing.is_set()
            try:
                self._round(live)
            except Exception as error:  # whatever MLflow does, the sweep goes on
                self._disconnect()
                attempts_left -= not live
                if not attempts_left:
                    self._report(str(error) or type(error).__name__)
                    return
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            else:
                if not live:
                    self._disconnect()
                    if self._unreadable:
                        self._report(next(iter(self._unreadable.values())))
                    return
                pause = PAUSE_SECONDS
            if live:
                self._closing.wait(pause)
            else:
                self._abandoned.wait(PAUSE_SECONDS)

    def _round(self, live: bool) -> None:
        from metatrail.orchestrator.tracking.mlflow_sync import (
            MlflowSync,  # MLflow takes seconds to import
        )

        if self._waiting or not self.store.has_sweep():
            return
        with self._lock:
            changed, self._changed = self._changed, {}
            sweep_changed, self._sweep_changed = self._sweep_changed, False
        if self._uri is None and not (self.store.folder / database.FILE).exists():
            self._disconnect()
        if self._sync is None:
            self._sync = MlflowSync(self.store, self._uri)
            self._roles, sweep_changed = {}, True
        sync, fresh = self._sync, {*changed}
        if sweep_changed or not live:
            changed |= dict.fromkeys(self._put_sweep(sync, live))
        models: dict[str, Path] = {}
        if not live:  # also those whose last change came without a word
            with suppress(Refusal):  # a damaged trial, which is reported below
                models = trial_runs.exported_models(self.store)
            settled = sync.settled() - {*models}
            changed |= {i: None for i in self._roles if i not in settled}
        for trial_id in filter(self._roles.__contains__, changed):
            if self._abandoned.is_set():
                return
            try:
                trial = self.store.trial(trial_id)
            except Refusal as damage:
                self._unreadable[trial_id] = str(damage)
                continue
            self._unreadable.pop(trial_id, None)
            if trial:
                role = self._roles[trial_id]
                run = trial_runs.trial_run(self.store, trial, role, live, models.get(trial_id))
                sync.put(run, role.parent)
                if trial.spec.phase == "final" and trial.status == "done" and trial_id in fresh:
                    self.notify_sweep()  # its learner may now have a result
            self._progressed_at = time.monotonic()
        if not live:
            sync.kill_running()
            if sync.unsent:
                raise next(iter(sync.unsent.values()))

    def _put_sweep(self, sync: "MlflowSync", live: bool) -> list[str]:
        """Update the learners' runs, and return the trials whose role has changed."""
        stored = set(self.store.trial_ids())
        sweep = self.store.sweep()
        before, self._roles = self._roles, trial_runs.roles(sweep)
        shown = {
            *(stored & self._roles.keys()),
            *(role.parent.key for role in self._roles.values()),
        }
        found = []
        for experiment in sweep.experiments:
            outcomes = []
            for study in experiment.studies:
                shown.add(key := trial_runs.bare_parent(experiment, study).key)
                try:
                    outcomes.append(Outcome.read(self.store, study))
                    self._unreadable.pop(key, None)
                except Refusal as damage:
                    self._unreadable[key] = str(damage)
            found.append(Comparison(experiment, outcomes))
        sync.save_views(view_tags(sweep))
        for run in learner_runs(self.store, found, live):
            sync.put(run, retract=not live)
            self._progressed_at = time.monotonic()
        for _ in sync.set_aside_all_but(shown):
            self._progressed_at = time.monotonic()
        return [i for i in self._roles if before.get(i) != self._roles[i]]

    def _disconnect(self) -> None:
        """The next round asks MLflow afresh what it holds."""
        if self._sync:
            self._sync.close()
        self._sync = None

    def _report(self, cause: str) -> None:
        cause = " ".join(without_secrets(cause, self._uri or "").split())[:300].rstrip(".")
        self.problem = (
            f"MLflow is not up to date: {cause}.\n"
            "Every result is stored, and running the same command again sends what is missing."
        )


def without_secrets(text: str, uri: str) -> str:
    """Hide the user, password and query of `uri`, wherever an error quotes them."""
    query = uri.partition("?")[2]
    login = uri.partition("://")[2].rpartition("@")[0]
    parts = [login, *re.split(r"[:@/?#]", login), query, *re.findall(r"=([^&]{4,})", query)]
    secrets = {form for part in parts for form in (part, unquote(part)) if form}
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return re.sub(r"(?<=://)[^/\s]*@", "", text)

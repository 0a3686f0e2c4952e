"""Tracking in a real PostgreSQL, and in a stub of Databricks."""

import json
import os
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from mlflow import MlflowClient
from stored_sweep import stored_sweep

from metatrail.orchestrator.config.tracking_uri import check_uri
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking.mlflow_sync import MlflowSync
from metatrail.orchestrator.tracking.tracker import Tracker


@pytest.fixture
def postgres():
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if programs is None:
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.getuid() == 0 else None  # it refuses root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*arguments):
            command = [programs / "pg_ctl", "--silent", "--pgdata", folder, *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True)

        control("init", "-o", "--username=lab --auth=trust --encoding=UTF8 --no-sync")
        control("start", "-o", f"-F -h '' -k {folder}", "--log=log")
        yield f"postgresql+psycopg2://lab@/postgres?host={folder}"
        control("stop", "--mode=immediate")


def held(uri):
    client = MlflowClient(uri)
    (experiment,) = client.search_experiments(filter_string="name LIKE 'made_up-%'")
    found = {}
    for run in client.search_runs([experiment.experiment_id]):
        curve = client.get_metric_history(run.info.run_id, "score")
        found[run.data.tags["metatrail.key"]] = (
            (run.info.status, run.data.params, run.data.metrics),
            sorted((point.step, point.value) for point in curve),
            sorted(file.path for file in client.list_artifacts(run.info.run_id)),
        )
    return found


def test_postgresql_holds_what_sqlite_does_also_after_the_sweep_has_moved(postgres, tmp_path):
    store, sqlite = stored_sweep(tmp_path / "out", trials=2), f"sqlite:///{tmp_path}/lab.db"
    check_uri(postgres)
    for place in ("moved", "moved again"):
        store = Store(store.folder.rename(tmp_path / place))
        for uri in (postgres, sqlite):
            with Tracker(store, uri) as tracker:
                pass
            assert tracker.problem == ""
    assert (runs := held(postgres)) == held(sqlite)
    assert any(curve and "block_graph.svg" in files for _, curve, files in runs.values())


def test_on_databricks_the_experiment_lies_in_the_users_folder(tmp_path, monkeypatch):
    created = []

    class Workspace(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = {"userName": "ann@example.org"} if self.path.endswith("/Me") else {}
            if self.path.endswith("experiments/create"):
                created.append(json.loads(body)["name"])
                answer = {"experiment_id": "7"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Workspace) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("DATABRICKS_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DATABRICKS_TOKEN", "none")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        sync = MlflowSync(stored_sweep(tmp_path / "out", trials=0, seeds=1), "databricks")
        server.shutdown()
    assert sync.experiment_id == "7"
    assert [name.rpartition("-")[0] for name in created] == ["/Users/ann@example.org/made_up"]

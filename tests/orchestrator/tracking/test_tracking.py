import math
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from mlflow import MlflowClient
from sqlalchemy import Engine, event
from stored_sweep import export_models, stored_sweep, trial_of

from metatrail.orchestrator.report.page import write_report
from metatrail.orchestrator.report.summary import summary_rows
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking import mlflow_sync, ui
from metatrail.orchestrator.tracking import tracker as tracker_module
from metatrail.orchestrator.tracking.database import sqlite_uri
from metatrail.orchestrator.tracking.tracker import Tracker


def sync(store, uri=None):
    with Tracker(store, uri) as tracker:
        pass
    return tracker.problem


def client_of(store):
    return MlflowClient(sqlite_uri(store.folder / "mlflow.db"))


def runs_of(store):
    """By trial id, or by name for a learner's."""
    client = client_of(store)
    runs = client.search_runs([client.get_experiment_by_name("made_up").experiment_id])
    found = {run.data.tags.get("trial_id", run.info.run_name): run for run in runs}
    assert len(found) == len(runs)
    return found


def query(store, sql):
    with closing(sqlite3.connect(store.folder / "mlflow.db")) as database:
        return database.execute(sql).fetchall()


def points(store):
    columns = "SELECT name, key, step, value FROM metrics JOIN runs USING (run_uuid)"
    return Counter(query(store, f"{columns} WHERE lifecycle_stage = 'active'"))


def artifacts(run):
    folder = Path(unquote(urlsplit(run.info.artifact_uri).path))
    return {str(path.relative_to(folder)) for path in folder.rglob("*.*")}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def free_port():
    with ui.listen(0) as probe:
        return probe.getsockname()[1]


@contextmanager
def tracking_server(folder, port):
    def listens():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = f"-m mlflow server --backend-store-uri sqlite:///mlflow.db --workers 1 --port {port}"
    light = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    arguments = [sys.executable, *command.split()]
    with subprocess.Popen(arguments, cwd=folder, env=light, start_new_session=True) as server:
        try:
            wait_for(listens)
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def store(tmp_path):
    return stored_sweep(tmp_path / "a b%41?#é", {"stream": ["osml"]}, trials=2)


@pytest.fixture
def study(store):
    return store.sweep().experiments[0].studies[0]


def test_runs_hold_rates_curves_results_and_files(store, study):
    export_models(store)
    store.write("models/osml/notes.txt", b"private")
    write_report(store)
    assert sync(store) == ""
    runs = runs_of(store)
    assert {*runs} == {"osml", *study.search, *study.finals}
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    parent, run, trial = runs["osml"], runs[study.finals[0]], store.trial(study.finals[0])
    assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert {"beta1": "0.1", "seed": "1", "network.width": "8"}.items() <= run.data.params.items()
    curve = client_of(store).get_metric_history(run.info.run_id, "score")
    assert [(m.step, m.value) for m in curve] == [(p.step, p.score) for p in trial.progress.curve]
    assert run.data.metrics["gradients"] == trial.progress.gradients
    assert artifacts(run) == {
        "block_graph.svg",
        "block_graph.json",
        "model/model.json",
        "model/model.safetensors",
    }
    assert [key for key, run in runs.items() if "winner" in run.data.tags] == [study.winner]
    assert parent.data.tags["winner.beta1"] == "0.1"
    assert runs[study.winner].info.run_name.endswith(" (winner)")
    for trial in map(store.trial, study.search):  # one has stopped at the first rung
        rungs = {k: x for k, x in runs[trial.id].data.metrics.items() if k.startswith("rung/")}
        reached = [step for step in (2, 6) if step <= trial.progress.step]
        assert rungs == {f"rung/{step}": trial.progress.score_at(step) for step in reached}
    assert parent.data.metrics["result/accuracy/overall"] == summary_rows(store)[0].mean
    assert {"report.html", "tables/stream-results.tex"} <= artifacts(parent)


def models_of(store):
    return client_of(store).search_logged_models([runs_of(store)["osml"].info.experiment_id])


def test_a_learner_has_one_mean_curve_also_after_more_seeds(tmp_path):
    for seeds in (2, 3):
        store = stored_sweep(tmp_path, {"stream": ["osml"]}, trials=0, seeds=seeds)
        assert sync(store) == ""
        finals = map(store.trial, store.sweep().studies[0].finals)
        means = np.mean([[point.score for point in t.progress.curve] for t in finals], axis=0)
        for key in ("score", "curve/stream"):
            curve = client_of(store).get_metric_history(runs_of(store)["osml"].info.run_id, key)
            assert [point.value for point in curve] == pytest.approx(means)


def test_a_model_has_its_own_results_and_follows_the_export_and_the_folder(store, study, tmp_path):
    for weights in (b"first", b"second"):
        export_models(store, weights)
        assert sync(store) == ""
    moved = Store(store.folder.rename(tmp_path / "moved"))
    shutil.rmtree(moved.folder / "artifacts")
    assert sync(moved) == ""
    (model,) = models_of(moved)
    folder = Path(unquote(urlsplit(model.artifact_location).path))
    assert folder.is_relative_to(moved.folder)
    assert (model.name, (folder / "model.safetensors").read_bytes()) == ("osml", b"second")
    own = np.mean(moved.trial(study.finals[0]).progress.results[0].values)
    assert {x.key: x.value for x in model.metrics}["model/accuracy/overall"] == pytest.approx(own)
    client_of(moved).delete_logged_model(model.model_id)
    assert sync(moved) == ""
    assert not models_of(moved)


def test_a_model_leaves_with_its_sweep_and_returns_with_it(tmp_path):
    for samples in (None, 9, None):
        store = stored_sweep(tmp_path, {"stream": ["osml"]}, trials=0, seeds=1, samples=samples)
        sweep = store.sweep()
        sweep.studies[0].basis = str(samples)
        store.save_sweep(sweep)
        export_models(store)
        assert sync(store) == ""
        assert [x.source_run_id for x in models_of(store)] == [runs_of(store)["osml"].info.run_id]


def test_any_domain_name_gets_its_own_metric(tmp_path):
    domains = ["a(", "a)", "..", "a/../b", "猫", "x" * 300]
    store = stored_sweep(tmp_path, {"stream": ["nt"]}, trials=0, domains=domains)
    assert sync(store) == ""
    assert sum(key.startswith("result/accuracy/") for key in runs_of(store)["nt"].data.metrics) == 7


def test_a_second_pass_changes_nothing(store):
    write_report(store)
    export_models(store)
    sync(store)
    before = (store.folder / "mlflow.db").read_bytes()
    assert sync(store) == ""
    assert (store.folder / "mlflow.db").read_bytes() == before


def test_a_trial_is_followed_interrupted_and_resumed(store, study):
    whole = store.trial(study.finals[0])
    store.save_trial(trial_of(whole.spec, "running", 2))

    def reached(step):
        return ("osml-final-seed1", "step", step, step) in points(store)

    with pytest.raises(KeyboardInterrupt), Tracker(store, None) as tracker:
        wait_for(lambda: (store.folder / "tracking.json").exists() and reached(2))
        assert runs_of(store)[whole.id].info.status == "RUNNING"
        store.save_trial(trial_of(whole.spec, "running", 4))
        tracker.notify(whole.id)
        wait_for(lambda: reached(4))
        raise KeyboardInterrupt
    killed = runs_of(store)
    assert killed[whole.id].info.status == killed["osml"].info.status == "KILLED"

    for point in whole.progress.curve:  # as after a return to an older checkpoint
        point.time_ms += 1
    store.save_trial(whole)
    sync(store)
    info = runs_of(store)[whole.id].info
    assert (info.run_id, info.status) == (killed[whole.id].info.run_id, "FINISHED")
    assert reached(6)
    assert set(points(store).values()) == {1}


def test_stopping_before_any_write_repeats_and_loses_nothing(tmp_path, monkeypatch):
    """Each pass gets one write further than the last, until one gets through."""
    unbroken, broken = (
        stored_sweep(tmp_path / name, {"stream": ["osml"]}, trials=1, seeds=1) for name in "ab"
    )
    export_models(unbroken), export_models(broken)
    sync(unbroken)
    monkeypatch.setattr(tracker_module, "CLOSING_ATTEMPTS", 1)
    monkeypatch.setattr(tracker_module, "PAUSE_SECONDS", 60)
    written = {}

    def stop(connection):
        if connection.connection.driver_connection.in_transaction:
            written["now"] += 1
            if written["now"] > written["allowed"]:
                raise OSError("stopped")

    event.listen(Engine, "commit", stop)
    try:
        for attempt in count():
            written = {"now": 0, "allowed": 1 + attempt // 8}
            if not sync(broken):
                break
    finally:
        event.remove(Engine, "commit", stop)
    assert attempt > 5
    assert [model.status for model in models_of(broken)] == ["READY"]
    assert points(broken) == points(unbroken)
    for key, run in runs_of(broken).items():
        other = runs_of(unbroken)[key]
        assert (run.info.status, run.data.params) == ("FINISHED", other.data.params)
        assert artifacts(run) == artifacts(other)


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_moved_folder_keeps_its_runs_and_artifacts(store, study, tmp_path, transfer):
    sync(store)
    before = {key: run.info.run_id for key, run in runs_of(store).items()}
    moved = Store(Path(transfer(store.folder, tmp_path / "50% #2?")))
    assert sync(moved) == ""
    assert {key: run.info.run_id for key, run in runs_of(moved).items()} == before
    shutil.rmtree(store.folder, ignore_errors=True)
    found = client_of(moved).download_artifacts(before[study.winner], "block_graph.svg", tmp_path)
    assert Path(found).read_text().startswith("<svg")


@pytest.mark.parametrize("harm", ["deleted", "emptied", "cut", "older"])
def test_a_lost_database_is_rebuilt(store, harm):
    sync(store)
    before, path = points(store), store.folder / "mlflow.db"
    if harm == "deleted":
        path.unlink()
    elif harm == "older":
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE alembic_version SET version_num = '451aebb31d03'")
    else:
        path.write_bytes(path.read_bytes()[: 50_000 if harm == "cut" else 0])
    assert sync(store) == ""
    assert points(store) == before
    assert len(list(store.folder.glob("replaced/*.db"))) == (harm != "deleted")


def test_a_changed_sweep_leaves_nothing_stale(store, study):
    sync(store)
    before, sweep = runs_of(store), store.sweep()
    redone = store.trial(study.search[0])
    store.save_trial(redone.model_copy(update={"created_ms": redone.created_ms + 1}))
    store.save_trial(store.trial(study.finals[0]).model_copy(update={"status": "running"}))
    changed = sweep.experiments[0].studies[0]
    changed.winner, changed.finals = study.search[0], ["abc"]
    store.save_sweep(sweep)
    sync(store)
    runs = runs_of(store)
    assert runs[redone.id].info.run_id != before[redone.id].info.run_id
    assert [key for key, run in runs.items() if "winner" in run.data.tags] == [redone.id]
    assert runs["osml"].data.tags["winner.beta1"] == "0.001"
    assert math.isnan(runs["osml"].data.metrics["result/accuracy/overall"])
    dropped = client_of(store).get_run(before[study.finals[0]].info.run_id)
    assert (dropped.info.lifecycle_stage, dropped.data.tags["in_sweep"]) == ("deleted", "false")


def test_a_users_edits_stay_while_our_own_values_still_change(store, study):
    sync(store)
    client, ids = client_of(store), {key: run.info.run_id for key, run in runs_of(store).items()}
    client.update_run(ids[study.winner], name="the good one")
    for name in ("notes", "winner.mine"):
        client.set_tag(ids["osml"], name, "by hand")
    client.delete_tag(ids["osml"], "winner.trial_id")
    client.log_metric(ids["osml"], "mine", 1.0)
    client.delete_run(ids[study.finals[1]])
    sweep = store.sweep()
    sweep.experiments[0].notes = ["Changed."]
    store.save_sweep(sweep)
    assert sync(store) == ""
    runs = runs_of(store)
    assert study.finals[1] not in runs
    assert runs[study.winner].info.run_name == "the good one"
    assert runs[study.winner].data.tags["notes"] == "Changed."
    tags = runs["osml"].data.tags
    assert (tags["notes"], tags["winner.mine"]) == ("by hand", "by hand")
    assert "winner.trial_id" not in tags
    assert runs["osml"].data.metrics["mine"] == 1

    client.delete_experiment(experiment := runs["osml"].info.experiment_id)
    assert "its experiment was deleted there" in sync(store)
    assert client.get_experiment(experiment).lifecycle_stage == "deleted"


def as_released(store):
    """Sync, take out what format 1 did not write, and rename the learner's run."""
    sync(store)
    with closing(sqlite3.connect(store.folder / "mlflow.db")) as database, database:
        database.execute("DELETE FROM tags WHERE key = 'metatrail.written'")
    run_id = runs_of(store)["osml"].info.run_id
    client_of(store).update_run(run_id, name="renamed")
    sweep = store.sweep()
    sweep.studies[0].basis, sweep.experiments[0].notes = "f00d", ["New."]
    return run_id, sweep


def test_edits_in_a_released_database_stay_too(tmp_path):
    store = stored_sweep(tmp_path, {"stream": ["osml"]}, notes=["Old."])
    run_id, sweep = as_released(store)
    store.save_sweep(sweep)
    for _ in range(2):
        assert sync(store) == ""
        run = runs_of(store)["renamed"]
        assert (run.info.run_id, run.data.tags["notes"]) == (run_id, "New.")


def test_another_sweep_takes_no_released_run_over_and_its_images_go(tmp_path):
    store = stored_sweep(tmp_path, {"stream": ["osml"]})
    _, sweep = as_released(store)
    final = runs_of(store)[sweep.studies[0].finals[0]]
    client_of(store).set_tag(final.info.run_id, "metatrail.files.model", "c0ffee")
    client_of(store).log_text(final.info.run_id, "images", "model/model.safetensors")
    sweep = stored_sweep(tmp_path, {"stream": ["osml"]}, samples=9).sweep()
    sweep.studies[0].basis = "beef"
    store.save_sweep(sweep)
    assert sync(store) == ""
    assert "renamed" not in runs_of(store)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_an_older_mlflows_database_is_upgraded_with_its_edits(store):
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    sync(store)
    client_of(store).update_run(runs_of(store)["osml"].info.run_id, name="renamed")
    newest = query(store, "SELECT * FROM alembic_version")
    command.downgrade(_get_alembic_config(sqlite_uri(store.folder / "mlflow.db")), "-1")
    assert query(store, "SELECT * FROM alembic_version") != newest
    assert sync(store) == ""
    assert query(store, "SELECT * FROM alembic_version") == newest
    assert "renamed" in runs_of(store)


def test_a_deleted_artifact_is_made_again_and_an_outdated_one_goes(tmp_path):
    store = stored_sweep(tmp_path, {"stream": ["osml"]})
    write_report(store)
    sync(store)
    before = sorted(store.folder.glob("artifacts/**/*.*"))
    for name in ("block_graph.svg", "stream-results.tex"):
        for path in (path for path in before if path.name == name):
            path.unlink()
    sync(store)
    assert sorted(store.folder.glob("artifacts/**/*.*")) == before
    sweep = store.sweep()
    sweep.studies[0].search, sweep.studies[0].winner = [], None
    store.save_sweep(sweep)
    write_report(store)
    sync(store)
    assert not list(store.folder.glob("artifacts/**/stream-search.*"))


def test_a_database_elsewhere_learns_where_the_artifacts_have_moved(store, tmp_path):
    uri = sqlite_uri(tmp_path / "lab.db")
    sync(store, uri)
    moved = Store(store.folder.rename(tmp_path / "moved"))
    assert sync(moved, uri) == ""
    assert not store.folder.exists()
    runs = MlflowClient(uri).search_runs(["1"])
    assert all("block_graph.svg" in artifacts(run) for run in runs) and runs


def test_a_damaged_trial_or_artifact_store_holds_up_nothing_else(store, study):
    store.write(f"trials/{study.search[0]}/trial.json", b"{")
    assert "damaged" in sync(store)
    assert {*runs_of(store)} == {"osml", study.winner, *study.finals}
    shutil.rmtree(store.folder / "artifacts")
    (store.folder / "mlflow.db").unlink()
    store.write("artifacts", b"not a folder")
    assert "artifacts" in sync(store)
    assert [run.info.status for run in runs_of(store).values()] == ["FINISHED"] * 4


def test_a_server_that_hangs_is_given_up(store, monkeypatch):
    released = threading.Event()

    def hang(*_):
        released.wait()
        raise TimeoutError

    monkeypatch.setattr(mlflow_sync, "MlflowSync", hang)
    monkeypatch.setattr(tracker_module, "STALL_SECONDS", 0.1)
    assert "does not answer" in sync(store)
    released.set()


@pytest.mark.parametrize("uri", ["http://ann:s3%40cret@127.0.0.1:{}", "nope://ann:s3@cret@x:{}"])
def test_a_problem_names_no_credentials(store, uri, caplog, capfd):
    problem = sync(store, uri.format(free_port()))
    assert problem.startswith("MLflow is not up to date")
    said = problem + caplog.text + "".join(capfd.readouterr())
    assert "cret" not in said and "ann:" not in said


def test_a_shared_server_that_is_down_at_first(store, study, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker_module, "LONGEST_PAUSE_SECONDS", 0.5)
    port, other = free_port(), stored_sweep(tmp_path / "other", trials=0, seeds=1)
    uri = f"http://ann:secret@127.0.0.1:{port}"
    backend = stored_sweep(tmp_path / "server", {"stream": []})
    sync(backend)
    tracker = Tracker(store, uri).__enter__()
    with tracking_server(backend.folder, port):
        tracker.__exit__(None, None, None)
        moved = Store(store.folder.rename(tmp_path / "moved"))
        assert tracker.problem == sync(moved, uri) == sync(other, uri) == ""
        client = MlflowClient(uri)
        shared = client.search_experiments(filter_string="name LIKE 'made_up-%'")
        assert sorted(len(client.search_runs([e.experiment_id])) for e in shared) == [4, 5]
        ids = [experiment.experiment_id for experiment in shared]
        (winner,) = client.search_runs(ids, "tags.winner = 'true'")
        assert "block_graph.svg" in {f.path for f in client.list_artifacts(winner.info.run_id)}
    assert not [path for path in tmp_path.rglob("*.*") if b"ann:secret" in path.read_bytes()]

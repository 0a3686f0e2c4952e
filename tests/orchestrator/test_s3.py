"""A sweep in S3, against moto on loopback. A new cache folder stands for a new machine."""

import io
import itertools
import time
from unittest import mock

import pytest
from commands import mlflow_runs, summary
from pyarrow import fs
from rich.console import Console
from s3_server import SECRET, serving_s3
from without_ray import REGRESSION, run_here

from metatrail.orchestrator.cli import main
from metatrail.orchestrator.cli.status import print_status
from metatrail.orchestrator.errors import Refusal, SweepError
from metatrail.orchestrator.models.model import load
from metatrail.orchestrator.storage import s3
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking.ui import bring_in_step


@pytest.fixture(scope="module")
def endpoint():
    with serving_s3() as address, mock.patch.object(s3, "SETTLE_SECONDS", 0):
        yield address


@pytest.fixture
def out(endpoint, tmp_path):
    return f"s3://lab/{tmp_path.name}"


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    numbers = itertools.count()

    def move():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"machine{next(numbers)}"))

    move()
    return move


def objects(out):
    files, root = fs.FileSystem.from_uri(out)
    found = files.get_file_info(fs.FileSelector(root, recursive=True))
    paths = [info.path for info in found if info.is_file]
    return {path[len(root) + 1 :]: files.open_input_stream(path).read() for path in paths}


def test_a_sweep_outlives_the_machines_that_ran_it(out, new_machine, tmp_path, monkeypatch):
    local = tmp_path / "local"
    everything = run_here(monkeypatch, *REGRESSION, f"out={local}")
    with pytest.raises(KeyboardInterrupt):
        run_here(monkeypatch, *REGRESSION, f"out={out}", stop_after=2)
    new_machine()
    store = Store(out)
    (paused,) = map(store.trial, store.trial_ids())
    assert (paused.status, paused.progress.step) == ("paused", 2)
    assert store.checkpoint(paused) is not None
    new_machine()
    assert run_here(monkeypatch, *REGRESSION, f"out={out}") == everything

    stored = objects(out)
    assert stored["summary.csv"] == (local / "summary.csv").read_bytes()
    files = {str(path.relative_to(local)) for path in local.rglob("*") if path.is_file()}
    assert {name for name in stored if "trials" not in name} == {
        name for name in files if not name.startswith((".", "trials", "mlflow.db", "artifacts"))
    }
    assert sum(name.endswith(".safetensors") for name in stored) == 2  # the final run, the model
    assert not any(SECRET.encode() in content for content in stored.values())

    new_machine()
    store, shown = Store(out), io.StringIO()
    print_status(store, Console(file=shown, width=200))
    assert shown.getvalue().startswith(f"{out}: finished")
    main.report(out)
    assert summary(store.folder) == summary(local)
    bring_in_step(store, None)  # what `ui` does before it serves the folder
    assert mlflow_runs(store.folder) == mlflow_runs(local)
    assert load(store.folder / "models/maml").card.trial == everything[-1]
    assert objects(out) == stored
    assert run_here(monkeypatch, *REGRESSION, f"out={out}") == []


def test_trials_that_are_redone_are_set_aside_in_the_bucket(out, new_machine, monkeypatch):
    settings = [*REGRESSION, "search.trials=1", f"out={out}"]
    (trial_id,) = run_here(monkeypatch, *settings)
    store = Store(out)
    with store.driven():
        store.save_trial(store.trial(trial_id).model_copy(update={"code": "older"}))
    new_machine()
    assert run_here(monkeypatch, *settings, "on_code_change=redo") == [trial_id]
    assert sum(name.startswith(f"replaced/{trial_id}") for name in objects(out)) == 2


def test_one_driver_at_a_time_on_all_machines(out, new_machine, monkeypatch):
    monkeypatch.setattr(s3, "RENEW_SECONDS", 0.05)
    first = Store(out)
    new_machine()
    second = Store(out)
    with first.driven():
        assert second.is_locked()
        with pytest.raises(Refusal, match="Another metatrail, on"), second.driven():
            pass
        # As if the first had been cut off for longer than its lease.
        with pytest.raises(SweepError, match="taken over"):
            for _ in range(600):
                with first.bucket.files.open_output_stream(f"{out[5:]}/driver.json") as lease:
                    lease.write(b'{"node": "another", "id": "0"}')
                first.write("summary.csv", b"")
                time.sleep(0.1)
    assert second.is_locked()
    monkeypatch.setattr(s3, "LEASE_SECONDS", -1)
    with second.driven():
        second.write("summary.csv", b"ours")
    assert objects(out) == {"summary.csv": b"ours"}


def test_a_write_that_does_not_arrive_stops_the_sweep(out, new_machine):
    store = Store(out)
    with store.driven(), pytest.raises(SweepError, match="What was stored is intact"):
        store.bucket.root = "deleted/meanwhile"
        store.write("summary.csv", b"")


def test_a_missing_bucket_is_refused(endpoint, new_machine):
    with (
        pytest.raises(Refusal, match="Could not use s3://absent/x"),
        Store("s3://absent/x").driven(),
    ):
        pass


@pytest.mark.parametrize("place", [f"s3://me:{SECRET}@lab/x", f"s3://lab/x?a={SECRET}", "gs://x"])
def test_other_addresses_are_refused_without_being_repeated(endpoint, place):
    with pytest.raises(Refusal, match="s3://BUCKET/PATH") as refusal:
        Store(place)
    assert SECRET not in str(refusal.value)

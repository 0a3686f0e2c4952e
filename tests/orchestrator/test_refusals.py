"""What cannot work is refused before any training, with advice that works."""

import errno
import os
import re
import signal
import sys
import tomllib
from pathlib import Path

import pytest
from sample_data import noise, write_classes
from without_ray import run_here

from metatrail.orchestrator import api
from metatrail.orchestrator.cli.main import main
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.preflight import capacity, checks

SMOKE = ["experiment=folder_stream", "budget=smoke", "learners=[nt]", "search.trials=1"]


@pytest.fixture
def places(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity.cluster, "is_joined", lambda: False)  # other tests leave Ray up
    write_classes(tmp_path / "photos", dict.fromkeys("abcdef", 5), lambda n: noise(n, (32, 32)))
    return [f"images={tmp_path / 'photos'}", f"out={tmp_path / 'out'}", f"cache={tmp_path / 'c'}"]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(arguments))
    printed = capsys.readouterr()
    assert ended.value.code == 2, printed
    assert "No problems" not in printed.out
    return printed.err


def test_smoke_takes_a_stream_as_short_as_it_is(places, monkeypatch, tmp_path):
    run_here(monkeypatch, *SMOKE, *places, "data.ways=2")
    (trial,) = tmp_path.glob("out/trials/*/trial.json")
    assert '"tasks":3' in trial.read_text()
    loaded = loading.load(["experiment=rainbow_digits", "budget=smoke"])
    assert checks.survey_data(loaded)["rainbow_digits"].spec.tasks == 4


@pytest.mark.parametrize(("size", "shrunk"), [(32, False), (48, False), (16, True)])
def test_only_images_that_are_shrunk_are_said_to_be(size, shrunk, places, monkeypatch, capsys):
    run_here(monkeypatch, *SMOKE, *places, f"data.size={size}")
    assert ("shrunk" in capsys.readouterr().out) == shrunk


@pytest.mark.parametrize(
    ("command", "gigabytes", "says"),
    [("check", 2.1, "One trial needs"), ("run", 2.1, "One trial needs")],
)
def test_what_does_not_fit_in_memory_is_refused(
    command, gigabytes, says, places, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(capacity, "machine_bytes", lambda: int(gigabytes * 1e9))
    large = [*SMOKE, *places, "data.size=256", "network.width=128", "gpus_per_trial=0"]
    if command == "run":  # with the thumbnails at hand, it has no need of Ray before it refuses
        refusal(capsys, "check", *large)
    assert says in refusal(capsys, command, *large)
    assert not list(tmp_path.glob("out/trials/*"))


def test_fewer_trials_run_at_once_where_memory_holds_no_more(places, monkeypatch):
    loaded = loading.load([*SMOKE, *places, "gpus_per_trial=0"])
    surveys = checks.survey_data(loaded)
    monkeypatch.setattr(capacity.local, "usable_cpus", lambda: 64)
    monkeypatch.setattr(capacity, "machine_bytes", lambda: 10**12)
    assert capacity.trials_that_fit(loaded, surveys) is None
    monkeypatch.setattr(capacity, "machine_bytes", lambda: 4 * 10**9)
    assert 2 <= capacity.trials_that_fit(loaded, surveys) <= 12


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written_is_named(number, places, monkeypatch, capsys):
    def write_text(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path, "write_text", write_text)
    said = refusal(capsys, "run", *SMOKE, *places)
    assert os.strerror(number) in said
    assert "Set cache=" in said


@pytest.mark.parametrize(
    "uri",
    ["mlruns", "/srv/mlruns", "file:///srv/x", "nope://x", "sqlite:////", "mysql+no://a:pw@x"],
)
def test_an_unusable_tracking_uri_is_refused_at_once(uri, places, monkeypatch, capsys, tmp_path):
    said = refusal(capsys, "run", *SMOKE, *places, f"tracking_uri={uri}")
    assert "tracking_uri=null" in said
    assert "pw" not in said
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert "MLFLOW_TRACKING_URI=" in refusal(capsys, "check", *SMOKE, *places)
    assert loading.load(["tracking_uri=null"]).running.tracking_uri is None
    assert not (tmp_path / "out").exists()


def test_mlflows_own_variable_is_followed(places, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///lab.db")
    run_here(monkeypatch, *SMOKE, *places)
    assert f"MLflow's runs go to sqlite:///{tmp_path}/lab.db." in capsys.readouterr().out
    assert b"nt-final-seed1" in (tmp_path / "lab.db").read_bytes()
    assert not (tmp_path / "out/mlflow.db").exists()


def test_windows_gets_one_sentence(monkeypatch, capsys):
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.delattr(signal, "SIGHUP")
        said = refusal(capsys, "list")
        with pytest.raises(Refusal, match="WSL"):
            api.run()
    assert re.fullmatch(r"metatrail: [^.]* WSL 2\.\n", said)


def test_the_least_pillow_knows_every_format_that_we_ask_it_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (least,) = (each.split(">=")[1] for each in project["dependencies"] if "pillow>" in each)
    assert tuple(map(int, least.split("."))) >= (11, 3)  # before it, AVIF is a KeyError

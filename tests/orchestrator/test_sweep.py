"""A sweep's guarantees, through the real command. A run costs seconds, so each checks several."""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from commands import (
    Command,
    finished,
    mlflow_runs,
    psutil,
    stored_steps,
    stored_trials,
    summary,
    wait_until_gone,
)

pytestmark = pytest.mark.ray

DEMO = [
    "run",
    "experiment=demo",
    "budget=smoke",
    "learners=[osml,hml]",
    "search.trials=3",
    "data.tasks=6",
    "training.steps=64",
    "checkpoint_seconds=0",
    "workers=2",
]
TINY = ["run", "experiment=regression", "budget=smoke", "search.trials=1"]
OUR_LINES = (
    r"Settings of |Decod|Sweep |Trials run |Waiting for |\d+ running; |"
    r"\w+ (osml|hml) (search|seed) "
)
NO_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c"]


def can_cut_off_the_network():
    probe = [*NO_NETWORK, "ip link set lo up"]
    return shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0


def listeners(command):
    found = set()
    for process in command.family():
        with suppress(psutil.Error):
            sockets = process.net_connections("inet")
            found |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    return found


@pytest.fixture(scope="module")
def temp():
    """Short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, temp):
    root = tmp_path_factory.mktemp("unbroken")
    settings, counters = [*DEMO, f"cache={root / 'cache'}"], root / "counters"
    script = f'ip link set lo up; "$@"; code=$?; cat /proc/net/snmp > {counters}; exit $code'
    through = [*NO_NETWORK, script, "sh"] if can_cut_off_the_network() else []
    out = root / "out"
    command = finished(*settings, f"out={out}", through=through, RAY_TMPDIR=str(temp))
    assert command.code == 0, command.stderr
    left = list(temp.iterdir())
    return SimpleNamespace(**locals())


def test_only_our_own_lines_are_printed(unbroken):
    assert unbroken.command.stderr == ""
    progress, _, results = unbroken.command.stdout.partition("\n\n")
    assert [line for line in progress.splitlines() if not re.match(OUR_LINES, line)] == []
    assert results.endswith(f"Browse: metatrail ui {unbroken.out}\n")


def test_ray_leaves_no_files(unbroken):
    assert unbroken.left == []


def test_nothing_tries_to_reach_another_host(unbroken):
    """Where there is only loopback, the kernel counts each attempt as a packet without a route."""
    if not unbroken.through:
        pytest.skip("needs network namespaces")
    names, values = (line.split() for line in unbroken.counters.read_text().splitlines()[:2])
    counted = dict(zip(names, values, strict=True))
    assert int(counted["OutRequests"]) > 0
    assert int(counted["OutNoRoutes"]) == 0


def test_each_trial_records_its_code_node_and_device(unbroken):
    trials = stored_trials(unbroken.out)
    assert len(trials) == 8
    assert {trial["node"] for trial in trials} == {socket.gethostname()}
    assert all(trial["device"] and re.fullmatch("[0-9a-f]{12}", trial["code"]) for trial in trials)


def test_ray_stays_on_loopback_and_kills_and_a_move_change_nothing(unbroken, tmp_path, temp):
    draw, out = random.Random(0), tmp_path / "first"
    addresses = set()
    whole = sum(stored_steps(unbroken.out).values())
    stops = [
        (signal.SIGKILL, os.kill),
        (signal.SIGINT, os.killpg),  # Ctrl-C
        (signal.SIGKILL, os.kill),
        (signal.SIGTERM, os.killpg),  # a scheduler or `timeout`
        (signal.SIGKILL, os.kill),
    ]
    for count, (number, send) in enumerate(stops):
        goal = max(sum(stored_steps(out).values()) + 1, whole * (count + draw.random()) / 8)
        with Command(*unbroken.settings, f"out={out}", RAY_TMPDIR=str(temp)) as command:
            command.wait_until(
                lambda goal=goal: sum(stored_steps(out).values()) >= goal, f"step {goal:.0f}"
            )
            addresses = listeners(command) if count == 0 else addresses
            time.sleep(draw.uniform(0, 0.05))
            family, before = command.family(), stored_steps(out)
            send(command.process.pid, number)
            command.wait()
        assert command.code == (-number if number == signal.SIGKILL else 130), command.stderr
        assert command.stderr.strip() == ""
        assert len(family) >= 3
        wait_until_gone(family)
        after = stored_steps(out)
        assert all(after[trial] >= step for trial, step in before.items())
        if number != signal.SIGKILL:
            assert "RUNNING" not in {status for status, *_ in mlflow_runs(out).values()}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    moved = out.rename(tmp_path / "moved é")
    assert finished(*unbroken.settings, f"out={moved}", RAY_TMPDIR=str(temp)).code == 0
    assert summary(moved) == summary(unbroken.out)
    runs = mlflow_runs(moved)
    assert runs == mlflow_runs(unbroken.out)
    assert {status for status, *_ in runs.values()} == {"FINISHED"}
    assert any("block_graph.svg" in files for *_, files in runs.values())
    assert list(temp.iterdir()) == []


def test_a_finished_sweep_reruns_without_ray_or_torch_and_rebuilds_mlflow(unbroken):
    trials, runs = stored_trials(unbroken.out), mlflow_runs(unbroken.out)
    (unbroken.out / "mlflow.db").unlink()
    again = finished(*unbroken.settings, f"out={unbroken.out}", python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in again.stderr.splitlines()}
    assert again.code == 0
    assert imported & {"ray", "torch", "mlflow"} == {"mlflow"}
    assert stored_trials(unbroken.out) == trials
    assert mlflow_runs(unbroken.out) == runs


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_one_cpu_a_lost_learner_a_second_driver_and_a_tracking_server_that_is_down(tmp_path):
    secret, out = "hunter2-secret", tmp_path / "out"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        uri = f"http://alice:{secret}@127.0.0.1:{closed.getsockname()[1]}"
        settings = [*TINY, "learners=[maml,hml]", "learner.hml.beta=1e30", f"out={out}"]
        settings.append(f"tracking_uri={uri}")
        one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
        with Command(*settings, through=one_cpu) as first:
            first.wait_until((out / "sweep.json").exists, "it had the lock")
            first.process.send_signal(signal.SIGSTOP)
            second = finished(*settings)
            first.process.send_signal(signal.SIGCONT)
            first.wait()
    assert (second.code, second.stderr[:39]) == (2, "metatrail: Another metatrail is working")
    assert (first.code, first.stderr) == (1, "")
    for said in ("1 at a time", "hml seed 1: diverged", "MLflow is not up to date"):
        assert said in first.stdout
    assert {row.split(",")[2] for row in summary(out)[1:]} == {"maml"}
    assert secret not in first.stdout
    assert not [p for p in out.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_absent_gpu_is_refused_before_anything_is_written(tmp_path):
    refused = finished(*TINY, "gpus_per_trial=0.5", f"out={tmp_path / 'out'}")
    assert refused.code == 2
    assert refused.stderr.startswith("metatrail: gpus_per_trial=0.5, but PyTorch finds no GPU")
    assert len(refused.stderr.splitlines()) == 2
    assert list(tmp_path.iterdir()) == []

"""Which Ray a command uses, and what a cluster supplies."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from commands import PATIENCE, environment

from metatrail.orchestrator.config import loading
from metatrail.orchestrator.config.cluster_defaults import cluster_address
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.execution import cluster, local

DECLARED_GPU = """
import os, sys
from dataclasses import replace
from toy_problems import toy_plan
from metatrail.orchestrator.config.schema import Running
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.execution import placement
from metatrail.orchestrator.execution import local
from metatrail.orchestrator.execution import tune

class Pretending(tune.TrialActor):
    def begin(self, job):
        import ray
        from metatrail.orchestrator.trial.worker import work

        def on_the_cpu(job, data, use_gpu):
            share = ray.get_runtime_context().get_assigned_resources().get("GPU")
            device = f"{use_gpu} {share} {os.environ['CUDA_VISIBLE_DEVICES']}"
            return (replace(update, device=device) for update in work(job, data, False))

        self.work = on_the_cpu
        super().begin(job)

tune.TrialActor, counts = Pretending, []
plan, data = toy_plan(sys.argv[1], ["nt"], "search.trials=1", "seeds=4")
with local.connect(cpus=3, gpus=1), placement.machines(Running(gpus_per_trial=0.5)) as on:
    tick = lambda active, left: counts.append(active)
    tune.run_plan(plan, {"folder_stream": data}, on, tick)
    by_default = placement.machines(Running()).__enter__().share
print(*{entry.trial.device for entry in plan.queue.entries.values()}, max(counts) <= 2, by_default)
"""
DECODING_ON_A_GPU = """
import sys, ray
from pathlib import Path
from types import SimpleNamespace
from rich.console import Console
from sample_data import survey_folder, write_classes
from metatrail.datasets.sharding import pipeline
from metatrail.orchestrator.config.schema import Running
from metatrail.orchestrator.execution import local, placement, sharding

class Pretending(pipeline.Decode):
    def __call__(self, block):
        context = ray.get_runtime_context()
        seen = f"{self.device} {context.get_assigned_resources()['GPU']} {context.get_actor_id()}"
        with open(folder / "seen", "a") as file:
            print(seen, file=file)
        return super().__call__(block)  # plain pixels use no device

pipeline.Decode, folder = Pretending, Path(sys.argv[1])
found = survey_folder(write_classes(folder / "images", {"a": 24, "b": 24}), "online", folder)
found.spec.__dict__["backbone"] = "any"
config = SimpleNamespace(cache=folder, running=Running(workers=1))
with local.connect(cpus=2, gpus=1), placement.machines(config.running) as on:
    sharding.shard(found, config, on, Console(quiet=True))
seen = (folder / "seen").read_text().splitlines()
print(len(seen), len(set(seen)), *seen[0].split()[:2], found.shards.missing(folder))
"""
BUSY_THREAD = """
import threading, time, ray
from metatrail.orchestrator.execution import local

def make_garbage():
    while ray.is_initialized():
        time.sleep(0.001)
    while objects:
        cycle = [objects.pop()]
        cycle.append(cycle)
        cycle = [[] for _ in range(3000)]
        time.sleep(0.001)

with local.connect(cpus=1):
    objects = [ray.put(0) for _ in range(1000)]
    threading.Thread(target=make_garbage, daemon=True).start()
print("still here")
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return tmp_path


def test_a_head_supplies_defaults_that_arguments_override(home, monkeypatch):
    assert (cluster_address(), loading.load([]).name) == (None, "demo")
    (home / "metatrail-cluster.yaml").write_text("{experiment: papers, gpus_per_trial: 0.25}")
    loaded = loading.load([])
    assert (cluster_address(), loaded.name, loaded.running.gpus_per_trial) == (
        "auto",
        "papers",
        0.25,
    )
    loaded = loading.load(["experiment=regression", "gpus_per_trial=0"])
    assert (loaded.name, loaded.running.gpus_per_trial) == ("regression", 0)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert (cluster_address(), loading.load([]).name) == (None, "demo")


def test_a_cluster_that_does_not_answer_is_refused(home, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr("ray._private.services.canonicalize_bootstrap_address", str)
        monkeypatch.setenv("RAY_ADDRESS", address)
        with pytest.raises(Refusal, match="none answers"):
            cluster.reachable_address()
        monkeypatch.setenv("RAY_ADDRESS", f"http://{address}")
        with pytest.raises(Refusal, match="ray job submit"):
            cluster.reachable_address()


def test_a_jobs_results_do_not_lie_in_the_folder_that_ray_deletes(home, monkeypatch):
    (unpacked := home / "session/runtime_resources/working_dir_files/job").mkdir(parents=True)
    monkeypatch.chdir(unpacked)
    assert loading.load([]).out == str(home / "runs/demo")
    assert loading.load(["out=/elsewhere"]).out == "/elsewhere"


def test_only_the_scratch_folders_of_dead_runs_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "LONGEST_TEMP_PATH", 1000)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    for file in ("metatrail-dead/claimed", "metatrail-notes/mine.txt"):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).touch()
    with local.scratch_folder() as first, local.scratch_folder() as second:
        assert set(tmp_path.iterdir()) == {first, second, tmp_path / "metatrail-notes"}


def printed(script, *arguments):
    """In a process of its own, which has its own Ray."""
    ran = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        cwd=Path(__file__).parents[1] / "support",
        env=environment(CUDA_VISIBLE_DEVICES="0"),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


@pytest.mark.ray
def test_trials_share_a_declared_gpu(tmp_path):
    assert printed(DECLARED_GPU, tmp_path) == "True 0.5 0 True 0.25\n"


@pytest.mark.ray
def test_a_backbone_gets_a_share_of_a_declared_gpu_within_workers(tmp_path):
    assert printed(DECODING_ON_A_GPU, tmp_path) == "3 1 cuda 0.25 []\n"


@pytest.mark.ray
def test_the_driver_survives_a_thread_that_collects_garbage_while_ray_ends():
    assert printed(BUSY_THREAD) == "still here\n"

"""The real `ray up` and `ray submit` with cluster/own-machines.yaml, over ssh."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml
from commands import PATIENCE, finished, stored_trials, summary, wait_until
from machines import ADDRESSES, KEY, REPOSITORY, Machine

from metatrail.orchestrator.storage.code_hash import code_hash, copy_code

pytestmark = pytest.mark.cluster

FILE, HEAD = "/tmp/cluster.yaml", f"{ADDRESSES['head']}:6379"
SWEEP = [
    "experiment=demo",
    "budget=smoke",
    "data.tasks=8",
    "training.steps=64",
    "checkpoint_seconds=0",
    "gpus_per_trial=0",
]
# The head has code that no worker has, and notices a lost node sooner than by default.
ON_THE_HEAD = """
export PYTHONPATH=~/edited AUTOSCALER_UPDATE_INTERVAL_S=2 AUTOSCALER_HEARTBEAT_TIMEOUT_S=10
export RAY_health_check_failure_threshold=2
"""


def launcher_file():
    """As it ships, but with the blanks filled in, nothing to download, and no CPU on the head."""
    config = yaml.safe_load((REPOSITORY / "cluster/own-machines.yaml").read_text())
    config["provider"] |= {"head_ip": ADDRESSES["head"], "worker_ips": [ADDRESSES["worker"]]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": KEY}
    config["setup_commands"] = [line for line in config["setup_commands"] if "pip" not in line]
    config["head_start_ray_commands"][-1] += " --num-cpus=0"
    config["worker_start_ray_commands"][-1] += " --num-cpus=2 --num-gpus=0"
    return yaml.safe_dump(config)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    assert os.getuid() == 0, "sshd and the namespaces need root"
    root = tmp_path_factory.mktemp("lab")
    subprocess.run(["ssh-keygen", "-qted25519", "-N", "", "-f", root / "metatrail"], check=True)
    laptop = Machine(root, "laptop")
    head, worker = (Machine(root, name, laptop) for name in ("head", "worker"))
    (laptop.disk / "cluster.yaml").write_text(launcher_file())
    with (head.home / ".bashrc").open("a") as file:
        file.write(ON_THE_HEAD)
    with (copy_code(head.home / "edited") / "algorithms/core.py").open("a") as file:
        file.write("EDITED = True\n")
    shutil.copy(REPOSITORY / "benchmarks/sleeper.py", head.home)
    log = root / "log"

    def start(command, *arguments):
        return laptop.start("ray", command, FILE, *arguments, log=log)

    def ray(command, *arguments, code=0):
        assert start(command, *arguments).wait(PATIENCE) == code, log.read_text()
        return log.read_text()

    with ExitStack() as stack:
        for machine in (laptop, head, worker):
            machine.boot()
            stack.callback(machine.pull_the_plug)
        ray("up", "--yes")
        yield SimpleNamespace(**locals())


def test_a_sweep_outlives_its_worker_and_equals_that_of_one_machine(lab, tmp_path):
    out = lab.head.home / "runs/demo"
    learners = "learners=[osml,hml,sleeper.py]"
    submitted = lab.start("submit", "orchestrator/run.py", "--", *SWEEP, learners)

    def under_way():
        trials = [trial for trial in stored_trials(out) if trial["node"] == "worker"]
        seen = {trial["spec"]["learner"]["name"] for trial in trials}
        return seen >= {"osml", "hml"} and any(trial["status"] == "running" for trial in trials)

    try:
        wait_until(under_way, "trials ran on the worker", lambda: submitted.poll() is None)
        lab.worker.pull_the_plug()
        assert summary(out)[1:] == [], "the sweep ended before its worker did"
        shutil.rmtree(lab.worker.disk / "ray")
        lab.worker.boot()  # the autoscaler starts Ray on it again
        assert submitted.wait(PATIENCE) == 0
    finally:
        print(lab.log.read_text())
    assert "Trials run on the cluster" in lab.log.read_text()

    learners = learners.replace("sleeper.py", str(lab.head.home / "sleeper.py"))
    alone = finished("run", *SWEEP, learners, f"out={tmp_path}/out", f"cache={tmp_path}/cache")
    assert alone.code == 0, alone.stderr
    assert summary(out) == summary(tmp_path / "out")
    assert {row.split(",")[2] for row in summary(out)[1:]} == {"osml", "hml", "sleeper"}
    for trial in stored_trials(out):
        assert (trial["node"], trial["device"]) == ("worker", "cpu")
        if (learner := trial["spec"]["learner"])["name"] != "sleeper":
            assert trial["code"] != code_hash(learner["target"])
    for kept_on_the_head in ("trial.json", "*.safetensors", "shards", "sleeper.py"):
        found = lab.worker.disk.rglob(kept_on_the_head)
        assert [path for path in found if "metatrail-project" not in path.parts] == []

    assert ": finished" in lab.ray("exec", "metatrail status runs/demo")
    lab.ray("rsync-down", "runs/demo/", "/tmp/fetched/")
    assert summary(lab.laptop.disk / "fetched") == summary(out)


def test_ray_address_joins_a_cluster_that_supplies_nothing(lab):
    command = f"HOME=/tmp RAY_AUTH_TOKEN_PATH=/tmp/home/.ray/auth_token RAY_ADDRESS={HEAD} "
    command += "metatrail run experiment=regression budget=smoke learners=[maml] out=joined"
    assert "on the cluster, each with one CPU and no GPU" in lab.ray("exec", command)
    assert {trial["node"] for trial in stored_trials(lab.head.home / "joined")} == {"worker"}


def test_by_default_it_waits_for_a_gpu_and_never_takes_the_cpus(lab):
    settings = ["experiment=regression", "budget=smoke", "wait_seconds=12"]
    said = lab.ray("submit", "orchestrator/run.py", "--", *settings, code=1)  # any failure is 1
    assert "Waiting for a worker; giving up in 0:00:0" in said
    assert "No worker with 0.25 of a GPU came within 12 s" in said
    assert stored_trials(lab.head.home / "runs/regression") == []

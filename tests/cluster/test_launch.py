"""The real `ray up` and `ray submit` with cluster/own-machines.yaml, over ssh."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml
from commands import PATIENCE, finished, stored_trials, summary, wait_until
from machines import ADDRESSES, KEY, REPOSITORY, Launcher, Machine
from sample_data import write_classes

from metatrail.orchestrator.storage.code_hash import code_hash, copy_code

pytestmark = pytest.mark.cluster

HEAD = f"{ADDRESSES['head']}:6379"
SWEEP = [
    "experiment=demo",
    "budget=smoke",
    "data.tasks=8",
    "training.steps=64",
    "checkpoint_seconds=0",
    "gpus_per_trial=0",
]
# Added to the head's code, so that a worker notes what it decodes, and can be caught in the act.
WATCHED = """
def table_of(batch, *arguments, plain=table_of):
    import pathlib, time
    with (notes := pathlib.Path("/tmp/decoded")).open("a") as file:
        file.writelines(f"{job.picture.path}\\n" for job in batch)
    while os.path.exists("/tmp/stall") and len(notes.read_text().split()) > 48:
        time.sleep(0.1)
    return plain(batch, *arguments)
"""


def launcher_file():
    """As it ships, but with the blanks filled in, and no CPU on the head."""
    config = yaml.safe_load((REPOSITORY / "cluster/own-machines.yaml").read_text())
    config["provider"] |= {"head_ip": ADDRESSES["head"], "worker_ips": [ADDRESSES["worker"]]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": KEY}
    config["head_start_ray_commands"][-1] += " --num-cpus=0"
    config["worker_start_ray_commands"][-1] += " --num-cpus=2 --num-gpus=0"
    return config


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("lab")
    launcher = Launcher(root)
    launcher.use(launcher_file())
    laptop, log, start, ray = launcher.laptop, launcher.log, launcher.start, launcher.run
    head, worker = (Machine(root, name, laptop) for name in ("head", "worker"))
    head.export({"PYTHONPATH": "~/edited"})  # code that no worker has
    code = copy_code(head.home / "edited")
    edits = {"algorithms/core.py": "EDITED = True\n", "datasets/sharding/batches.py": WATCHED}
    for name, text in edits.items():
        (code / name).write_text((code / name).read_text() + text)
    shutil.copy(REPOSITORY / "benchmarks/sleeper.py", head.home)

    with ExitStack() as stack:
        for machine in (laptop, head, worker):
            machine.boot()
            stack.callback(machine.pull_the_plug)
        ray("up", "--yes")
        yield SimpleNamespace(**locals())


def shards_on(machine):
    found = machine.home.glob(".cache/metatrail/shards/rows-*/*.arrow")
    return {path.name: path.stat().st_mtime_ns for path in found}


def test_the_worker_decodes_and_its_loss_costs_only_the_shards_under_way(lab, tmp_path):
    write_classes(lab.head.home / "photos", dict.fromkeys("abcdefgh", 16))  # 8 shards of 16
    settings = ["experiment=folder_few_shot", "budget=smoke", "learners=[protonet]"]
    settings += ["gpus_per_trial=0", "search.trials=1"]
    (stall := lab.worker.disk / "stall").touch()
    notes, earlier = lab.worker.disk / "decoded", shards_on(lab.head)
    notes.write_text("")
    submitted = lab.start("submit", "orchestrator/run.py", "--", *settings, "images=photos")

    def stalled():
        begun = len(notes.read_text().split()) // 16
        return begun == 5 and len(shards_on(lab.head)) == len(earlier) + 3

    try:
        wait_until(stalled, "three shards were done", lambda: submitted.poll() is None)
        lab.worker.pull_the_plug()
        kept, before = shards_on(lab.head), notes.read_text().split()
        stall.unlink()
        notes.write_text("")
        shutil.rmtree(lab.worker.disk / "ray")
        lab.worker.boot()
        assert submitted.wait(PATIENCE) == 0
    finally:
        print(lab.log.read_text())
    after = notes.read_text().split()
    assert len({*before, *after}) == 128 and len(after) == 128 - 3 * 16
    assert not (lab.head.disk / "decoded").exists()
    assert kept.items() < shards_on(lab.head).items()

    settings += [f"images={lab.head.home}/photos", f"cache={tmp_path}/cache"]
    alone = finished("run", *settings, f"out={tmp_path}/out")
    assert alone.code == 0, alone.stderr
    assert summary(lab.head.home / "runs/folder_few_shot") == summary(tmp_path / "out")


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
        fetched = shards_on(lab.worker)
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
    assert fetched and fetched.items() <= shards_on(lab.worker).items(), "each is fetched once"
    for kept_on_the_head in ("trial.json", "*.safetensors", "sleeper.py"):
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

"""Ray's real launcher and autoscaler with cluster/gpu.yaml, against moto and over ssh."""

import pytest
import yaml
from cloud import VARIABLES, Cloud
from commands import stored_trials, summary, wait_until
from machines import REPOSITORY, Launcher
from sample_data import write_classes

pytestmark = pytest.mark.cluster

ASK_FOR_A_GPU = """
import os, socket, ray

@ray.remote(num_gpus=0.25)
def look():
    return f"{socket.gethostname()} has {ray.get_gpu_ids()} and {os.getenv('LD_LIBRARY_PATH')}."

print(ray.get(look.remote()))
"""


def launcher_file(spot=False):
    """As it ships, but with one CPU on the head, so that a small sweep asks for more."""
    text = (REPOSITORY / "cluster/gpu.yaml").read_text()
    config = yaml.safe_load(text.replace("# InstanceMarket", "InstanceMarket") if spot else text)
    config["available_node_types"]["head"]["resources"] = {"CPU": 1}
    return config


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    launcher.variables = VARIABLES
    (launcher.laptop.disk / "gpu.py").write_text(ASK_FOR_A_GPU)
    launcher.laptop.boot()
    yield launcher
    launcher.laptop.pull_the_plug()


@pytest.fixture
def cloud(launcher, tmp_path):
    with Cloud(tmp_path, launcher.laptop).serving() as cloud:
        yield cloud


def test_a_clusters_life(launcher, cloud):
    launcher.use(launcher_file())
    launcher.run("up", "--yes")
    (head,) = cloud.instances
    home = cloud.machines[head.id].home
    out = home / "runs/folder_few_shot"

    write_classes(home / "photos", dict.fromkeys("abcdef", 8))
    sweep = ["experiment=folder_few_shot", "images=photos", "budget=smoke", "learners=[protonet]"]
    launcher.run("submit", "orchestrator/run.py", "--", *sweep, "gpus_per_trial=0")
    assert {trial["node"] for trial in stored_trials(out)} == {"head"}
    assert cloud.states == ["running"], "work on CPUs rents no GPU machine"
    results = summary(out)

    assert "worker has [0] and None." in launcher.run("submit", "/tmp/gpu.py")
    launcher.run("down", "--yes")
    assert cloud.states == ["stopped", "stopped"]

    cloud.full_zone = cloud.instances[1].availability_zone
    launcher.run("up", "--yes")
    assert cloud.states == ["running", "terminated"] and summary(out) == results

    launcher.use(launcher_file(spot=True) | {"idle_timeout_minutes": 0.05})
    launcher.run("up", "--yes", "--no-restart")
    assert "worker2 has [0] and None." in launcher.run("submit", "/tmp/gpu.py")
    second = cloud.instances[2]
    assert cloud.refused and second.availability_zone != cloud.full_zone
    assert (second.image_id, second.lifecycle) == (head.image_id, "spot")
    wait_until(lambda: second.state != "running", "the idle worker had gone")
    assert cloud.states == ["running", "terminated", "terminated"]

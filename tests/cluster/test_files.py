"""The launcher files, without launching anything."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from metatrail.orchestrator.config import loading

FOLDER = Path(__file__).parents[2] / "cluster"
FILES = ["gpu.yaml", "own-machines.yaml"]


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


@pytest.mark.parametrize("name", FILES)
def test_it_passes_rays_schema_and_inherits_no_command(name):
    written = read(name)
    prepared = prepare_config(read(name))
    validate_config(prepared)
    assert written["auth_mode"] == "token"
    for role in ("head", "worker"):
        assert prepared[f"{role}_setup_commands"] == written["setup_commands"]
        assert len(prepared[f"{role}_start_ray_commands"]) == len(
            written[f"{role}_start_ray_commands"]
        )
    assert "--dashboard-host=127.0.0.1" in prepared["head_start_ray_commands"][-1]
    assert "--constraint" in written["setup_commands"][-1]


@pytest.mark.parametrize("name", FILES)
def test_with_no_arguments_it_runs_the_papers_on_gpus(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    (echo,) = (line for line in read(name)["head_start_ray_commands"] if line.startswith("echo"))
    subprocess.run(["bash", "-c", echo], check=True)
    loaded = loading.load([])
    assert (loaded.name, loaded.running.gpus_per_trial) == ("papers", 0.25)


def test_gpu_workers_scale_to_zero_and_get_the_heads_image(tmp_path):
    written = read("gpu.yaml")
    (bootstrap := tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(written))
    (line,) = (line for line in written["head_start_ray_commands"] if "ami-id" in line)
    script = f"ec2metadata() {{ echo ami-123; }}; {line}"
    subprocess.run(["bash", "-c", script], env=os.environ | {"HOME": str(tmp_path)}, check=True)
    on_the_head = json.loads(bootstrap.read_text())
    worker = on_the_head["available_node_types"]["gpu"]
    assert (worker["min_workers"], worker["node_config"]["ImageId"]) == (0, "ami-123")
    assert on_the_head["head_start_ray_commands"] == written["head_start_ray_commands"]

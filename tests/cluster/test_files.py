"""The launcher files, without launching anything."""

import subprocess
import tomllib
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
        setup = f"{role}_setup_commands"
        assert prepared[setup] == written["setup_commands"] + written[setup]
        assert len(prepared[f"{role}_start_ray_commands"]) == len(
            written[f"{role}_start_ray_commands"]
        )
    assert "--dashboard-host=127.0.0.1" in prepared["head_start_ray_commands"][-1]


@pytest.mark.parametrize("name", FILES)
def test_with_no_arguments_it_runs_the_papers_on_gpus(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    (echo,) = (line for line in read(name)["head_start_ray_commands"] if line.startswith("echo"))
    subprocess.run(["bash", "-c", echo], check=True)
    loaded = loading.load([])
    assert (loaded.name, loaded.running.gpu_gib) == ("papers", 22)


@pytest.mark.parametrize("name", FILES)
def test_it_sends_all_that_is_installed_and_not_the_rest_of_the_clone(name):
    project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text())
    needed = {*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"]}
    needed |= {"cluster", "pyproject.toml", "constraints.txt"}
    assert read(name)["file_mounts"] == {f"~/metatrail-project/{path}": path for path in needed}


def test_nodes_get_the_projects_python_and_a_driver_for_its_cuda():
    import torch

    wanted = (FOLDER.parent / ".python-version").read_text().strip()
    assert f"\nPYTHON={wanted}." in (FOLDER / "install.sh").read_text()
    # A new major version needs a newer driver: see the two files, and docs/cluster.md.
    assert torch.version.cuda is None or torch.version.cuda.startswith("13.")

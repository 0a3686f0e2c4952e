"""A patch of a name that Ray has moved fails loudly. One that Ray no longer reads would not."""

import inspect
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from metatrail.orchestrator.execution import ray_patches

ROOT = Path(__file__).parents[2]
READERS = {
    "set_sigterm_handler": "_private.worker:init",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "_raylet",
    "get_entrypoint_name": "_private.worker:init",
    "ENABLE_RAY_CLUSTER": "_private.services",
    "start_api_server": "_private.node:Node.start_head_processes",
    "get_dashboard_dependency_error": "_private.services:start_raylet",
    "ConsolePopen": "_private.services:start_ray_process",
    "_build_python_executable_command_memory_profileable": "_private.services:start_raylet",
    "get": "tune.execution.tune_controller:TuneController",
}


@pytest.mark.parametrize(
    "name", [*ray_patches.ANY_START, *ray_patches.PRIVATE_START, *ray_patches.for_tune()]
)
def test_ray_still_has_and_uses_what_we_patch(name):
    pkgutil.resolve_name(f"ray.{name}")
    last = name.rpartition(".")[2]
    use = "_class_cache.get(" if last == "get" else last
    reader = pkgutil.resolve_name(f"ray.{READERS[last]}")
    if inspect.ismodule(reader):  # which may be compiled
        assert use.encode() in Path(reader.__file__).read_bytes()
    else:
        assert use in inspect.getsource(reader)


def test_ray_is_patched_in_no_other_file():
    sources = (p for folder in ("datasets", "orchestrator") for p in (ROOT / folder).rglob("*.py"))
    patching = [path.name for path in sources if re.search(r"mock\.patch\(", path.read_text())]
    assert patching == ["ray_patches.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
@pytest.mark.parametrize("orphan", [False, True])
def test_an_agent_does_not_start_once_its_raylet_has_died(orphan):
    agent = [sys.executable, "-c", "print('started')"]
    raylet = {"RAY_RAYLET_PID": str(os.getpid() + orphan)}
    printed = subprocess.check_output(
        [sys.executable, "-c", ray_patches.DIE_WITH_PARENT, *agent], env=os.environ | raylet
    )
    assert (b"started" in printed) != orphan

"""Whether this command belongs to a cluster, what that cluster supplies, and how to join it."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.overrides import Flat, read_file, without_credentials

DEFAULTS_FILE = "~/metatrail-cluster.yaml"
"""Written on the head by the files in cluster/. `ray submit` leaves no other sign of itself."""

CONNECT_SECONDS = 10


def address() -> str | None:
    """None where the sweep gets a Ray of its own."""
    if given := os.environ.get("RAY_ADDRESS"):  # `ray job submit` sets it too
        return None if given == "local" else given
    return "auto" if Path(DEFAULTS_FILE).expanduser().is_file() else None


def is_wanted() -> bool:
    return address() is not None or is_joined()


def is_joined() -> bool:
    """A Python caller may have connected to Ray by itself."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def defaults() -> Flat:
    path = Path(DEFAULTS_FILE).expanduser()
    return read_file(path) if address() and path.is_file() else {}


def lasting_folder() -> Path:
    """Where a relative `out` begins. Ray deletes a job's working directory after the job."""
    return Path.home() if "runtime_resources" in Path.cwd().parts else Path()


@contextmanager
def join() -> Iterator[None]:
    """Workers run the driver's code, whatever version is installed on them."""
    if is_joined():
        yield
        return
    from metatrail.orchestrator import runtime
    from metatrail.orchestrator.provenance import copy_code

    os.environ.update(runtime.QUIET)
    from ray.exceptions import AuthenticationError

    found = reachable_address()
    with runtime.scratch_folder() as scratch:
        shipped = {"py_modules": [str(copy_code(scratch))], "excludes": ["__pycache__"]}
        try:
            try:
                runtime.init(address=found, runtime_env=shipped)
            except (AuthenticationError, ConnectionError, RuntimeError, ValueError) as error:
                raise Refusal(f"Cannot join the Ray cluster at {found}: {error}") from None
            yield
        finally:
            runtime.shutdown()


def reachable_address() -> str:
    """Ray itself would try a dead address for many minutes."""
    from ray._private.services import canonicalize_bootstrap_address

    given = address() or "auto"
    if "://" in given:
        raise Refusal(
            f"RAY_ADDRESS={without_credentials(given)} is for submitting jobs, and the driver has "
            "to run on a node of the cluster.\nUse `ray job submit -- metatrail run ...`, or "
            "RAY_ADDRESS=local to run on this machine."
        )
    try:
        found = str(canonicalize_bootstrap_address(given))
        host, _, port = found.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, ValueError):
        sign = f"RAY_ADDRESS={given}" if os.environ.get("RAY_ADDRESS") else DEFAULTS_FILE
        raise Refusal(
            f"{sign} ties this command to a Ray cluster, and none answers.\n"
            "Start it with `ray up`, or set RAY_ADDRESS=local to run on this machine alone."
        ) from None
    return found


def has_gpus() -> bool:
    """Now, or among the nodes that its autoscaler may start."""
    import ray
    from ray._private.state import state

    possible = state.get_max_resources_from_cluster_config() or {}
    return bool(ray.cluster_resources().get("GPU") or possible.get("GPU"))

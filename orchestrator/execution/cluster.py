"""Whether this command belongs to a cluster, and how to join it."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from metatrail.orchestrator.config.cluster_defaults import DEFAULTS_FILE, cluster_address
from metatrail.orchestrator.config.overrides import without_credentials
from metatrail.orchestrator.errors import Refusal

LAUNCHER_FILE = "~/ray_bootstrap_config.yaml"  # the cluster file, as `ray up` leaves it on a head
CONNECT_SECONDS = 10
# By default a task on a node that vanishes, as a spot one may, is given up after seven minutes.
KEEPALIVE = {f"RAY_grpc_client_keepalive_{wait}_ms": "60000" for wait in ("time", "timeout")}
MOST_PENDING = 64  # that ask for a worker at once; the autoscaler sizes the cluster by them


def is_wanted() -> bool:
    return cluster_address() is not None or is_joined()


def is_joined() -> bool:
    """A Python caller may have connected to Ray by itself."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


@contextmanager
def join() -> Iterator[None]:
    """Workers run the driver's code, whatever version is installed on them."""
    if is_joined():
        yield
        return
    from metatrail.orchestrator.execution import local
    from metatrail.orchestrator.storage.code_hash import copy_code

    os.environ.update(KEEPALIVE | os.environ | local.QUIET)
    from ray.exceptions import AuthenticationError

    found = reachable_address()
    with local.scratch_folder() as scratch:
        shipped = {"py_modules": [str(copy_code(scratch))], "excludes": ["__pycache__"]}
        try:
            try:
                local.init(address=found, runtime_env=shipped)
            except (AuthenticationError, ConnectionError, RuntimeError, ValueError) as error:
                raise Refusal(f"Cannot join the Ray cluster at {found}: {error}") from None
            yield
        finally:
            local.shutdown()


def reachable_address() -> str:
    """Ray itself would try a dead address for many minutes."""
    from ray._private.services import canonicalize_bootstrap_address

    given = cluster_address() or "auto"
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
    """Now, or among the nodes that its autoscaler may start, of which Ray itself does not tell."""
    import ray

    resources = [ray.cluster_resources()]
    with suppress(FileNotFoundError):
        launched = yaml.safe_load(Path(LAUNCHER_FILE).expanduser().read_text())
        resources += [x["resources"] for x in launched.get("available_node_types", {}).values()]
    return any(each.get("GPU") for each in resources)


def labels_for(gpu_share: float) -> dict[str, str]:
    """Work on CPUs keeps off the GPU machines of cluster/gpu.yaml, or it would have them rented."""
    return {} if gpu_share else {"rented-for": "!gpu"}


def no_worker_came(needs: str, seconds: float) -> str:
    return (
        f"No worker with {needs} came within {seconds:g} s.\n"
        "`ray status` and `ray monitor` say why. Run the command again to go on; "
        "wait_seconds= waits longer, and gpus_per_trial=0 uses CPUs."
    )

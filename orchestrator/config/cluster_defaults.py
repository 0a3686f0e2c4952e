"""Whether this machine belongs to a cluster, and the settings that the cluster supplies."""

import os
from pathlib import Path

from metatrail.orchestrator.config.overrides import Flat, read_file

DEFAULTS_FILE = "~/metatrail-cluster.yaml"
"""Written on the head by the files in cluster/. `ray submit` leaves no other sign of itself."""


def cluster_address() -> str | None:
    """None where the sweep gets a Ray of its own."""
    if given := os.environ.get("RAY_ADDRESS"):  # `ray job submit` sets it too
        return None if given == "local" else given
    return "auto" if Path(DEFAULTS_FILE).expanduser().is_file() else None


def cluster_defaults() -> dict[str, Flat]:
    path = Path(DEFAULTS_FILE).expanduser()
    return {DEFAULTS_FILE: read_file(path)} if cluster_address() and path.is_file() else {}

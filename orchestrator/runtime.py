"""Start a private Ray on this machine, or join the cluster that the command was sent to."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

QUIET_AND_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback alone
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def connect(cpus: int | None = None, gpus: int = 0) -> Iterator[None]:
    """An embedded Ray that listens on loopback and sends nothing anywhere else."""
    os.environ.update(QUIET_AND_PRIVATE)  # Ray reads some of these when it is imported
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader

    ray_constants.ENABLE_RAY_CLUSTER = False  # in case the caller had imported Ray already
    with tempfile.TemporaryDirectory(prefix="mt") as private:
        # Ray asks three clouds' metadata addresses where it runs, unless this file is in HOME.
        # There is no switch.
        Path(private, "ray_bootstrap_config.yaml").write_text("{}")
        moved = {
            "HOME": private,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "PYTHONUSERBASE": site.getuserbase(),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        }
        AuthenticationTokenLoader.instance().reset_cache()  # of any earlier Ray in this process
        with mock.patch.dict(os.environ, moved):
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        try:
            yield
        finally:
            ray.shutdown()

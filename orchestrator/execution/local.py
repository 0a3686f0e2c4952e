"""A private Ray on this machine, and what every connection to Ray has in common."""

import gc
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from filelock import FileLock

from metatrail.orchestrator.execution.ray_patches import ANY_START, PRIVATE_START, patched
from metatrail.orchestrator.storage.code_hash import copy_code

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}
SCRATCH_PREFIX = "metatrail-"
LONGEST_TEMP_PATH = 20  # Ray's sockets lie deep inside, and their paths end at 103 bytes


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def connect(cpus: int | None = None, gpus: int = 0) -> Iterator[None]:
    """An embedded Ray that listens on loopback, sends nothing elsewhere, and leaves nothing."""
    os.environ.update(QUIET)  # Ray reads some of these when it is imported
    from ray._private.utils import get_num_cpus

    cpus = cpus or min(usable_cpus(), int(get_num_cpus()))
    with scratch_folder() as scratch:
        # Workers import a copy, so that an edit during the sweep cannot reach one that starts late.
        code = copy_code(scratch / "code").parent
        private = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback alone
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")])),
        }
        forget_token()
        try:
            with mock.patch.dict(os.environ, private), patched(PRIVATE_START):
                init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    _temp_dir=str(scratch),
                    # By default an idle worker is ended in the instant before Tune asks for it.
                    _system_config={"num_workers_soft_limit": 2 * cpus},
                )
            yield
        finally:
            shutdown()
            forget_token()


def init(**options: Any) -> None:
    """`ray.init`, without its hold on our signals."""
    import ray

    with patched(ANY_START):
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


def shutdown() -> None:
    """Ray ends the whole process if another thread's collection frees its objects meanwhile."""
    import ray

    was_enabled = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown()
    finally:
        if was_enabled:
            gc.enable()


def forget_token() -> None:
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for one run. Those that killed runs left behind are removed first."""
    usual = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    root = Path(usual if len(os.fsencode(usual)) <= LONGEST_TEMP_PATH else "/tmp")
    root.mkdir(parents=True, exist_ok=True)
    for claim in root.glob(f"{SCRATCH_PREFIX}*/claimed"):
        with suppress(OSError):  # in use, or another user's
            if claim.stat().st_uid == os.getuid():
                with FileLock(claim.with_name("lock"), blocking=False):
                    shutil.rmtree(claim.parent)
    with (
        tempfile.TemporaryDirectory("", SCRATCH_PREFIX, root, ignore_cleanup_errors=True) as folder,
        FileLock(Path(folder, "lock")),
    ):
        Path(folder, "claimed").touch()
        yield Path(folder)

"""A private Ray on this machine, and what every connection to Ray has in common."""

import gc
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from filelock import FileLock

from metatrail.orchestrator.provenance import copy_code

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}
DIE_WITH_PARENT = (  # PR_SET_PDEATHSIG, SIGKILL
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
)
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
            with mock.patch.dict(os.environ, private), pared_down():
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


@contextmanager
def pared_down() -> Iterator[None]:
    """Changes to the way Ray starts, for which it has no switch."""
    changes: dict[str, object] = {
        "ray_constants.ENABLE_RAY_CLUSTER": False,  # read when Ray was imported
        # Even with the dashboard off, its server asks three clouds' metadata addresses.
        "node.Node.start_api_server": mock.Mock(),
        "node.Node.start_monitor": mock.Mock(),
        "node.Node.start_log_monitor": mock.Mock(),
        # With ray[default] installed, an agent would also serve metrics and jobs.
        "utils.get_dashboard_dependency_error": ImportError,
    }
    if sys.platform == "linux":  # where the kernel ends Ray's processes with the driver
        # A signal to our process group would end Ray first, and Ray would then abort the driver.
        changes["services.ConsolePopen"] = partial(subprocess.Popen, process_group=0)
        # Ray's two agents would outlive a killed driver by a minute.
        command = [sys.executable, "-S", "-c", DIE_WITH_PARENT, sys.executable, "-u"]
        changes["services._build_python_executable_command_memory_profileable"] = lambda *_: command
    with ExitStack() as stack:
        for name, value in changes.items():
            stack.enter_context(mock.patch(f"ray._private.{name}", value))
        yield


def init(**options: Any) -> None:
    """`ray.init`, without its hold on our terminal and signals."""
    import ray

    with (
        mock.patch("ray._private.worker.listen_error_messages"),  # we report failures by trial
        mock.patch("ray._private.utils.set_sigterm_handler"),
        mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # Ray would record the whole command line, with any password in tracking_uri.
        mock.patch("ray._private.utils.get_entrypoint_name", return_value="metatrail run"),
    ):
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

"""Every change that we make to Ray's insides, for want of a switch.

tests/orchestrator/test_ray_patches.py fails when a release of Ray moves or stops using one.
"""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

DIE_WITH_PARENT = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(1, 9)  # PR_SET_PDEATHSIG, SIGKILL
if os.getppid() == int(os.environ["RAY_RAYLET_PID"]):  # else it died before that took hold
    os.execv(sys.argv[1], sys.argv[1:])
"""


def _nothing(*_: object, **__: object) -> None:
    pass


ANY_START = {
    # Ray's handlers would end the driver before it has paused the sweep.
    "_private.utils.set_sigterm_handler": _nothing,
    "_private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
    # Ray would record the whole command line, with any password in tracking_uri.
    "_private.utils.get_entrypoint_name": lambda: "metatrail run",
}
PRIVATE_START: dict[str, object] = {
    # Listen on loopback alone, even if Ray was imported before we set its variable.
    "_private.ray_constants.ENABLE_RAY_CLUSTER": False,
    # Even with the dashboard off, its server asks three clouds' metadata addresses.
    "_private.node.Node.start_api_server": _nothing,
    # With ray[default] installed, an agent would also serve metrics and jobs.
    "_private.utils.get_dashboard_dependency_error": ImportError,
}
if sys.platform == "linux":  # where the kernel ends Ray's processes with the driver
    _python = [sys.executable, "-S", "-c", DIE_WITH_PARENT, sys.executable, "-u"]
    PRIVATE_START |= {
        # A signal to our process group would end Ray first, and Ray would then abort the driver.
        "_private.services.ConsolePopen": partial(subprocess.Popen, process_group=0),
        # Ray's two agents would outlive a killed driver by a minute.
        "_private.services._build_python_executable_command_memory_profileable": lambda *_: _python,
    }


def for_tune() -> dict[str, object]:
    import ray

    # Tune gives its actors a runtime environment of their own. That copies AWS credentials into
    # Ray's logs, and starts each in a new process instead of one that is ready.
    plain_actor = cache(lambda _, trainable: ray.remote(trainable))
    return {"tune.execution.class_cache._ActorClassCache.get": plain_actor}


@contextmanager
def patched(changes: Mapping[str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in changes.items():
            stack.enter_context(mock.patch(f"ray.{name}", value))
        yield

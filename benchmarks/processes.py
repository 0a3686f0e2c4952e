"""Whole commands, timed from outside."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

METATRAIL = str(Path(sys.executable).with_name("metatrail"))


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # of the command's own process


def run(*command: object, code: int = 0, cwd: Path | None = None, **variables: str) -> Cost:
    environment = os.environ | {"RAY_ADDRESS": "local"} | variables
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=cwd, env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != code:
            log.seek(0)
            raise RuntimeError(f"{command} ended with {process.returncode}:\n{log.read()[-3000:]}")
    return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))

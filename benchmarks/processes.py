"""Whole commands, timed from outside."""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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
        with ThreadPoolExecutor(1) as pool:
            peak = pool.submit(peak_bytes, process)
            process.wait()
            seconds = time.perf_counter() - started
        if process.returncode != code:
            log.seek(0)
            raise RuntimeError(f"{command} ended with {process.returncode}:\n{log.read()[-3000:]}")
    return Cost(seconds, peak.result())


def peak_bytes(process: subprocess.Popen[bytes]) -> int:
    """Linux only. `getrusage` would report this process's own peak, which a child inherits."""
    peak = 0
    while process.returncode is None:
        with suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(int(kb) * 1024 for kb in re.findall(r"VmHWM:\s*(\d+)", status))])
        time.sleep(0.02)
    return peak

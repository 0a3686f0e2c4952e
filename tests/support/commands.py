"""The real `metatrail` command in a process of its own, and what it leaves in a folder."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote, urlparse

import ray  # noqa: F401  (it brings psutil)

import psutil  # isort: skip

PATIENCE = 300  # seconds; only a failing test on a busy machine comes near it


def wait_until(condition, what, alive=lambda: True, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert alive() or condition(), f"it ended before {what}"
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.02)
    return found


def environment(**changes):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "TUNE_", "MLFLOW_"))}
    # Ray's workers yield to other programs, which would starve them on a busy machine.
    return kept | {"RAY_ADDRESS": "local", "RAY_worker_niceness": "0"} | changes


class Command:
    """It leads a process group, as a shell's job does."""

    def __init__(self, *arguments, through=(), python=(), **variables):
        self.files = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        program = [sys.executable, *python, str(Path(sys.executable).with_name("metatrail"))]
        self.process = subprocess.Popen(
            [*through, *program, *map(str, arguments)],
            stdout=self.files[0],
            stderr=self.files[1],
            env=environment(**variables),
            start_new_session=True,
            # A script's background jobs ignore Ctrl-C, and would hand that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()

    def alive(self):
        return self.process.poll() is None

    def wait_until(self, condition, what):
        try:
            return wait_until(condition, what, self.alive)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.stdout}\n{self.stderr}") from None

    def wait(self):
        self.code = self.process.wait(PATIENCE)
        return self

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    @property
    def stdout(self):
        return os.pread(self.files[0].fileno(), 2**24, 0).decode()

    @property
    def stderr(self):
        return os.pread(self.files[1].fileno(), 2**24, 0).decode()


def finished(*arguments, **options):
    with Command(*arguments, **options) as command:
        return command.wait()


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    # Left alone, Ray's agents would give up after a minute.
    try:
        wait_until(lambda: all(map(is_gone, processes)), "Ray's processes had ended", seconds=40)
    except AssertionError as error:
        error.add_note(f"Left: {[each.cmdline()[:3] for each in processes if not is_gone(each)]}")
        raise


def stored_trials(out):
    return [json.loads(path.read_bytes()) for path in Path(out).glob("trials/*/trial.json")]


def stored_steps(out):
    return {trial["id"]: trial["progress"]["step"] for trial in stored_trials(out)}


def summary(out):
    return Path(out, "summary.csv").read_text().splitlines()


def mlflow_runs(out):
    """Each run's status, params, curve of scores and artifacts. No point may be there twice."""
    with closing(sqlite3.connect(Path(out, "mlflow.db"))) as database:
        rows = database.execute
        twice = "SELECT key, step FROM metrics GROUP BY run_uuid, key, step HAVING count(*) > 1"
        assert rows(twice).fetchall() == []
        found = {}
        for run, key, status, uri in rows(
            "SELECT run_uuid, value, status, artifact_uri FROM runs JOIN tags USING (run_uuid) "
            "WHERE key = 'metatrail.key'"
        ).fetchall():
            folder = Path(unquote(urlparse(uri).path))
            assert key not in found
            assert folder.is_relative_to(Path(out).resolve())
            params = rows("SELECT key, value FROM params WHERE run_uuid = ?", [run])
            scores = rows(
                "SELECT step, value FROM metrics WHERE run_uuid = ? AND key = 'score'", [run]
            )
            files = [str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()]
            found[key] = (status, dict(params), sorted(scores), sorted(files))
        assert len(found) == rows("SELECT count(*) FROM runs").fetchone()[0]
    return found

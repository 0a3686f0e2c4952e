"""Fifty kills at random moments. It takes minutes, so it runs only with METATRAIL_SOAK=1."""

import os
import random
import time
from collections import Counter
from contextlib import suppress

import pytest
from commands import Command, finished, mlflow_runs, psutil, stored_steps, summary, wait_until_gone

KILLS = 50
TRIAL_TITLES = ("ray::TrialActor", "ray::ResourceTrainable")  # between steps, and in one
SWEEP = [
    "run",
    "experiment=demo",
    "budget=smoke",
    "learners=[osml,hml]",
    "search.trials=6",
    "seeds=2",
    "data.tasks=12",
    "training.steps=160",
    "checkpoint_seconds=0",
    "workers=2",
    "retries=50",
]


def trial_processes(command):
    found = []
    for process in command.family():
        with suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith(TRIAL_TITLES)
    return found


@pytest.mark.ray
@pytest.mark.skipif("METATRAIL_SOAK" not in os.environ, reason="METATRAIL_SOAK is not set")
def test_fifty_kills_lose_nothing(tmp_path):
    unbroken, out, draw = tmp_path / "unbroken", tmp_path / "out", random.Random()
    assert finished(*SWEEP, f"out={unbroken}", f"cache={tmp_path / 'other'}").code == 0
    whole, kills = sum(stored_steps(unbroken).values()), Counter()
    settings, start_up = [*SWEEP, f"out={out}", f"cache={tmp_path / 'cache'}"], 10.0

    def advanced(command):
        """To a random point that leaves work for the kills to come."""
        now = sum(stored_steps(out).values())
        goal = now + 1 + draw.random() * (0.9 * whole - now) / (KILLS - kills.total())
        command.wait_until(lambda: sum(stored_steps(out).values()) >= goal, f"step {goal:.0f}")

    def trained():
        return (out / "summary.csv").exists() and summary(out) == summary(unbroken)

    while kills.total() < KILLS:
        with Command(*settings) as command:
            started = time.monotonic()
            if kills.total() == KILLS - 1:
                (out / "summary.csv").unlink(missing_ok=True)
                command.wait_until(trained, "training had ended")
                moment = "driver, as it exported and reported"
            elif draw.random() < 0.3:
                time.sleep(draw.random() * start_up)
                moment = "driver, as it started"
            else:
                advanced(command)
                start_up, moment = time.monotonic() - started, "driver, as it trained"
                while draw.random() < 0.5 and kills.total() < KILLS - 2:
                    with suppress(psutil.NoSuchProcess, IndexError):
                        draw.choice(trial_processes(command)).kill()
                        kills["trial"] += 1
                    advanced(command)
                time.sleep(draw.random() * 0.02)
            family, before = command.family(), stored_steps(out)
            assert command.alive() and command.stderr == "", command.stderr
        kills[moment] += 1
        wait_until_gone(family)
        after = stored_steps(out)
        assert all(after[trial] >= step for trial, step in before.items())
    last = finished(*settings)
    assert (last.code, last.stderr) == (0, "")
    assert summary(out) == summary(unbroken)
    assert mlflow_runs(out) == mlflow_runs(unbroken)
    print(dict(kills))

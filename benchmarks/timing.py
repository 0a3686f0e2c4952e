"""How a workload is checked and timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from metatrail.algorithms.engine.replay.recorded_steps import BRANCH_AFTER

Run = Callable[[], dict[str, Tensor]]
"""Does the work once, and returns results that show whether two codes did the same work."""

WARM_UP_SECONDS, WARM_UP_CALLS = 15.0, 101  # ours records a step that keeps coming back


class Timing(NamedTuple):
    seconds: float
    warm_up: float | None = None  # the first calls, less their usual time


@dataclass(frozen=True)
class Row:
    workload: str
    ours: Timing
    peers: dict[str, Timing] = field(default_factory=dict)  # the fastest goes into the CSV file


class Contest(NamedTuple):
    ours: Run
    peers: dict[str, Run]


def compare(workload: str, build: Callable[[bool], Contest], rounds: int) -> list[Row]:
    """Check a small form of the contest, `build(True)`, then time the full one."""
    check(build)
    contest = build(False)
    timings = interleaved({"ours": contest.ours} | contest.peers, rounds)
    return [Row(workload, timings.pop("ours"), timings)]


def check(build: Callable[[bool], Contest]) -> None:
    """In float64, where rounding does not flip the choices of ReLUs and pools."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        contest = build(True)
        ours = contest.ours()
        for name, run in contest.peers.items():
            torch.testing.assert_close(
                run(), ours, rtol=1e-6, atol=1e-9, msg=lambda why, peer=name: f"{peer}: {why}"
            )
    finally:
        torch.set_default_dtype(before)


def interleaved(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, Timing]:
    """Median times. The runs take turns, so that a change in the machine's load hits all alike."""
    first = {name: [seconds(run)] for name, run in runs.items()}
    ours = first.get("ours")
    calls = BRANCH_AFTER + 2 if torch.cuda.is_initialized() else WARM_UP_CALLS
    while ours and sum(ours) < WARM_UP_SECONDS and len(ours) < calls:
        ours.append(seconds(runs["ours"]))
    times = [[seconds(run) for run in runs.values()] for _ in range(rounds)]
    medians = dict(zip(runs, map(statistics.median, zip(*times, strict=True)), strict=True))
    return {
        name: Timing(x, max(0, sum(first[name]) - len(first[name]) * x))
        for name, x in medians.items()
    }


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start

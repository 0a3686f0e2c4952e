"""`make test-gpu`: every check, then the kernels beside their peers. It needs no test runner."""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import checks
import torch
from every_learner import learners

from benchmarks.__main__ import KERNELS
from benchmarks.__main__ import main as benchmark
from metatrail.algorithms import gpu


def outcome(check):
    """Whether it passed, its peak memory in GiB, and what it says."""
    torch.set_num_threads(1)
    gpu.use_float32()
    warnings.filterwarnings("error", "A step runs slowly")
    try:
        passed, words = True, check()
    except Exception:
        passed, words = False, traceback.format_exc(-6)
    return passed, torch.cuda.max_memory_reserved() / 2**30, words


def run_apart(named, workers):
    """Each in a fresh process, since a failure may spoil CUDA for all that follows."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, spawn, max_tasks_per_child=1) as pool:
        outcomes = pool.map(outcome, named.values())
        for name, (passed, peak, words) in zip(named, outcomes, strict=True):
            print(
                f"{'ok' if passed else 'FAILED':<7}{name:<34}{peak:5.1f} GiB  {words}", flush=True
            )
            yield passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-benchmarks", action="store_true")
    options, started = parser.parse_args(), time.perf_counter()
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU here.")
    print(f"{gpu.described('cuda')}; PyTorch {torch.__version__}", flush=True)
    kinds, lacking = learners()
    sharing = {check.__name__: check for check in checks.SHARING}
    sharing |= {name: partial(checks.learner_agrees, name) for name in kinds}
    room = torch.cuda.get_device_properties().total_memory // 2**32
    passed = [*run_apart(sharing, max(1, min(os.cpu_count(), room)))]
    passed += run_apart({check.__name__: check for check in checks.ALONE}, 1)
    for reason in lacking:
        print(f"skipped: {reason}")
    if not options.no_benchmarks:
        benchmark([*KERNELS, "--brief"])
    print(f"{sum(passed)} of {len(passed)} checks passed in {time.perf_counter() - started:.0f} s")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

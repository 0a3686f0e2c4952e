"""`workers=0`: the plan's trials run in the driver, where a debugger and a profiler reach them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from metatrail.algorithms.engine.process import choose_matrix_products
from metatrail.algorithms.engine.replay.threads import threads
from metatrail.datasets.catalog import Data
from metatrail.orchestrator.execution.placement import Machines
from metatrail.orchestrator.search.plan import Plan
from metatrail.orchestrator.trial.worker import work


def run_plan(
    plan: Plan, data: dict[str, Data], machines: Machines, tick: Callable[[int, float], None]
) -> None:
    """Run until the plan is finished."""
    with as_a_worker(machines.cpus):
        while entry := plan.queue.reserve():
            job = plan.queue.start(entry.spec.id)
            for update in work(job, data[job.data], bool(machines.share), has_terminal=True):
                if not plan.record(entry.spec.id, update):
                    break
                tick(1, plan.queue.settings.wait_seconds)
            if entry.given_up:
                print(update.error.partition("\n\n")[2], end="", file=sys.stderr)


@contextmanager
def as_a_worker(cpus: int) -> Iterator[None]:
    """Trials change PyTorch's settings, which a notebook will want back."""
    before, threads.count = torch.get_num_threads(), cpus
    try:
        yield
    finally:
        torch.set_num_threads(before)
        threads.count = 1
        choose_matrix_products(large=False)

"""Runs inside a worker: one job's trial loop, with its output and failures turned into updates."""

import linecache
import socket
import sys
import traceback
import warnings
from bdb import BdbQuit
from collections.abc import Iterator
from dataclasses import replace

import torch

from metatrail.algorithms import gpu
from metatrail.algorithms.engine.process import choose_matrix_products, keep_freed_memory
from metatrail.datasets.catalog import Data
from metatrail.orchestrator.storage.code_hash import code_hash
from metatrail.orchestrator.trial.loop import run_trial
from metatrail.orchestrator.trial.messages import Job, Update
from metatrail.orchestrator.trial.output import TrialOutput


def work(job: Job, data: Data, use_gpu: bool, has_terminal: bool = False) -> Iterator[Update]:
    if not has_terminal:
        sys.breakpointhook = _pass_breakpoint
    updates, output = _updates(job, data, use_gpu), TrialOutput()
    while True:
        with output.captured():  # not across a yield, after which the caller may never return
            update = next(updates, None)
        if update is None:
            return
        text, warned = output.take()
        yield replace(update, output=text, warnings=warned)


def _updates(job: Job, data: Data, use_gpu: bool) -> Iterator[Update]:
    torch.set_num_threads(1)  # more would change results, except as a recorded step uses them
    keep_freed_memory()
    _let_tracebacks_quote(job.spec.learner.target.rpartition(":")[0], job.source)
    _let_tracebacks_quote(job.spec.network.body, job.spec.network.source)
    node = socket.gethostname()
    try:
        if not job.code.startswith(found := code_hash(job.spec.learner.target, job.source)):
            raise RuntimeError(f"{node} has the code {found}, and the driver {job.code}")
        device = gpu.proven_device() if use_gpu else "cpu"
        choose_matrix_products(large=device == "cpu" and len(job.spec.data.input_shape) == 3)
        for update in run_trial(job, data, device):
            yield replace(update, node=node, device=gpu.described(device))
    except BdbQuit:  # the user has left a debugger
        raise KeyboardInterrupt from None
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        yield Update(0, error=f"{cause}\n\n{traceback.format_exc()}", node=node)


def _pass_breakpoint(*_: object, **__: object) -> None:
    warnings.warn("A worker cannot stop at breakpoint(). Add workers=0 to debug.", stacklevel=2)


def _let_tracebacks_quote(file: str, source: str | None) -> None:
    """A user's file reaches the worker as text alone."""
    if source:
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)

"""Counts gradient evaluations: one for each task in each backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

# Every backward pass goes through this, however the learner imported `grad` or `backward`.
BACKWARD_PASS = "torch.autograd._engine_run_backward"


@dataclass
class WorkMeter:
    gradients: int = 0
    watching: bool = False  # for backward passes that the engine does not make
    _in_engine: bool = False
    _tasks_reached: int = 0

    @contextmanager
    def engine_pass(self, tasks: int) -> Iterator[None]:
        self.gradients += tasks
        self._in_engine = True
        try:
            yield
        finally:
            self._in_engine = False

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Count plain autograd too, which a user's learner may call.

        A pass counts the tasks of each `Network` output that it is the first to reach, or else 1.
        """
        run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

        def counted(*arguments: Any, **options: Any) -> Any:
            self._tasks_reached = 0
            found = run(*arguments, **options)
            self.gradients += 0 if self._in_engine else max(self._tasks_reached, 1)
            return found

        with mock.patch(BACKWARD_PASS, counted), mock.patch.object(self, "watching", True):
            yield

    def follow(self, features: Tensor) -> None:
        if self.watching and features.requires_grad:
            unreached = [len(features)]

            def reached(_: Tensor) -> None:
                self._tasks_reached += unreached.pop() if unreached else 0

            features.register_hook(reached)


meter = WorkMeter()

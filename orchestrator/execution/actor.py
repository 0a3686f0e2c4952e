"""Tune's trainable. It runs one of our trials from its checkpoint until the driver says stop."""

import socket
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune

from metatrail.datasets.catalog import Data
from metatrail.datasets.sharding import transfer
from metatrail.datasets.specs import DataError
from metatrail.orchestrator.trial.messages import Job, Update


class Parcel:
    """Carries a checkpoint through Tune, which keeps every trial's last result."""

    def __init__(self, update: Update) -> None:
        self._content = [update]

    def take(self) -> Update:
        return self._content.pop()


class TrialActor(tune.Trainable):
    def setup(self, config: dict[str, Any], **given: Any) -> None:
        from metatrail.orchestrator.trial.worker import (
            work,  # the driver needs no PyTorch for this class
        )

        self.data: dict[str, Data] = given["data"]  # by survey, as the driver's node has it
        self.driver_node: str = given["driver_node"]
        self.here: dict[str, Data] = {}
        self.work = work

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def begin(self, job: Job) -> None:
        """Called between Tune's set-up or reset and its first step."""
        self.updates = self.run(job)

    def run(self, job: Job) -> Iterator[Update]:
        name = job.data
        try:
            if name not in self.here:
                self.here[name] = transfer.data_here(self.data[name], self.driver_node)
        except DataError as error:
            node = socket.gethostname()
            yield Update(0, error=f"{node} cannot keep the data: {error}", node=node)
        else:
            yield from self.work(job, self.here[name], bool(ray.get_gpu_ids()))

    def use_threads(self, count: int) -> None:
        """From the next update on."""
        from metatrail.algorithms.engine.replay.threads import threads

        threads.count = count

    def step(self) -> dict[str, Any]:
        return {"update": Parcel(next(self.updates))}

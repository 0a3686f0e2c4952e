"""Tune's trainable. It runs one of our trials from its checkpoint until the driver says stop."""

from typing import Any

import ray
from ray import tune

from metatrail.datasets.catalog import Data
from metatrail.orchestrator.trial.messages import Job, Update


class Parcel:
    """Carries a checkpoint through Tune, which keeps every trial's last result."""

    def __init__(self, update: Update) -> None:
        self._content = [update]

    def take(self) -> Update:
        return self._content.pop()


class TrialActor(tune.Trainable):
    def setup(self, config: dict[str, Any], **data: Data) -> None:
        from metatrail.orchestrator.trial.worker import (
            work,  # the driver needs no PyTorch for this class
        )

        self.data, self.work = data, work

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def begin(self, job: Job) -> None:
        """Called between Tune's set-up or reset and its first step."""
        self.updates = self.work(job, self.data[job.spec.experiment], bool(ray.get_gpu_ids()))

    def use_threads(self, count: int) -> None:
        """From the next update on."""
        from metatrail.algorithms.engine.replay.threads import threads

        threads.count = count

    def step(self) -> dict[str, Any]:
        return {"update": Parcel(next(self.updates))}

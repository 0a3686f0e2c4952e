"""A learner whose steps take a set time and no work, so that all else is orchestration."""

import time
from dataclasses import dataclass
from typing import Any, ClassVar

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, State
from metatrail.algorithms.networks import Network


@dataclass(frozen=True)
class Sleeper:
    network: Network
    seconds: float = 0.0
    guess: float = 0.5

    space: ClassVar[dict[str, Any]] = {"guess": {"low": 1e-4, "high": 1e4}}

    def init(self, key: Key) -> State:
        return {"weights": self.network.new_body(key)}

    def learn(self, state: State, episodes: Episodes, key: Key) -> tuple[State, Metrics]:
        time.sleep(self.seconds)
        return state, {}

    def adapt(self, state: State, support: Batch, key: Key) -> Predictor:
        return lambda inputs: inputs.new_full((*inputs.shape[:2], support.outputs), self.guess)

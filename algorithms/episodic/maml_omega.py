"""MAML with HML's transformation omega, and without its nested sub-tasks.

A control: what HML gains over it is owed to the hierarchy.
"""

from dataclasses import dataclass

from metatrail.algorithms.core import Episodes, Key, Metrics
from metatrail.algorithms.episodic.maml import MAML
from metatrail.algorithms.gradients import trainable
from metatrail.algorithms.optimisers import Trainable
from metatrail.algorithms.options import Rate


@dataclass(frozen=True, kw_only=True)
class MAMLOmega(MAML):
    gamma: Rate  # meta-update of omega, which no inner loop adapts

    def init(self, key: Key) -> Trainable:
        return trainable(super().init(key)["weights"] | self.network.new_omega())

    def learn(self, state: Trainable, episodes: Episodes, key: Key) -> tuple[Trainable, Metrics]:
        rates = {n: self.gamma if n.startswith("omega.") else self.beta for n in state["weights"]}
        state, loss, _ = self.network.descend(self.meta_loss, state, rates, episodes)
        return state, {"loss": loss}

"""DPM: a Dirichlet-process mixture of initialisations. Jerfel, Grant, Griffiths and Heller (2019),
arXiv:1812.06080.

Each component is a whole MAML initialisation. Tasks are shared out by how well each component
fits them once adapted, under a Chinese-restaurant prior; a task that fits none spawns another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from metatrail.algorithms.core import Episodes, Key, Metrics, Predictor, Task, Weights
from metatrail.algorithms.gradients import Losses, inner_loop, trainable
from metatrail.algorithms.online.setup import Replay, Setup, store_heads
from metatrail.algorithms.optimisers import Trainable
from metatrail.algorithms.options import Amount, Count, Rate, ReplaySteps, Whole
from metatrail.algorithms.weights import per_task, stack

WINDOW = 5  # meta-steps over which a component's tasks are counted
LEAST_COUNT = 0.01  # keeps log n finite; a component does not train on a smaller share of a task
NOISE = 0.1  # spread of the base prior, as a multiple of each tensor's standard deviation
SPAWN_SHARE = 0.95  # of an even share of the responsibility


class Mixture(TypedDict):
    components: list[Trainable]
    heads: list[list[Weights]]  # by component, then task; empty until it is first needed
    window: Tensor  # [WINDOW, components]: their responsibilities in the latest meta-steps
    chosen: list[int]  # each task's most responsible component
    cool_until: int  # the first task that may spawn again


@dataclass(frozen=True, kw_only=True)
class DPM:
    setup: Setup
    beta3: Rate  # meta-update; the rates are named as in OSML
    beta4: Rate  # inner step
    beta5: Rate  # fine-tune
    meta_steps: ReplaySteps
    meta_batch: Count  # T, and the concentration zeta
    inner_steps: Count
    second_order: bool
    prior_weight: Amount  # of the log counts, against the support log-likelihood
    temperature: Amount
    warm_up: Whole  # tasks before the first spawn
    cool_down: Whole  # tasks after a spawn before the next

    def init(self, key: Key) -> Mixture:
        return {
            "components": [trainable(self.setup.new_weights(key))],
            "heads": [[]],
            "window": self.setup.network.zeros(WINDOW, 1) + self.meta_batch,
            "chosen": [],
            "cool_until": 0,
        }

    def learn(self, state: Mixture, tasks: Sequence[Task], key: Key) -> tuple[Mixture, Metrics]:
        state = {**state, "components": list(state["components"])}
        state["heads"] = [[*heads, {}] for heads in state["heads"]]
        newest, metrics = len(tasks) - 1, {}
        own = self.setup.replay(tasks, [newest], self.meta_batch, key / "own")
        before = len(state["components"])
        if newest >= max(self.warm_up, state["cool_until"]):
            state = self.maybe_spawn(state, own, tasks, key / "spawn")
        components = state["components"]
        # A new component first learns the task that spawned it, while the others stay frozen.
        spawned = len(components) > before
        learning = range(before if spawned else 0, len(components))
        among = [newest] if spawned else range(len(tasks))

        for step in range(self.meta_steps):
            replay = self.setup.replay(tasks, among, self.meta_batch, key / step)
            gamma = self.responsibilities(state, self.counts(state), replay, tasks, key)  # E-step
            state["window"] = torch.cat([state["window"][1:], gamma.sum(0)[None]])
            for n in learning:  # M-step
                shares = gamma[:, n].tolist()
                if not (rows := [row for row, share in enumerate(shares) if share >= LEAST_COUNT]):
                    continue
                picks, episodes = replay.only(rows)
                heads = self.heads_of(state, n, picks, tasks, key)
                weights = gamma[rows, n] * len(rows) / self.meta_batch  # `descend` takes a mean
                components[n], metrics["loss"], adapted = self.setup.network.descend(
                    self.meta_loss, components[n], self.beta3, heads, episodes, weights
                )
                store_heads(state["heads"][n], picks, adapted)

        gamma = self.responsibilities(state, self.counts(state), own, tasks, key)
        state["chosen"] = [*state["chosen"], int(gamma.sum(0).argmax())]
        self.heads_of(state, state["chosen"][-1], [newest], tasks, key)
        return state, {**metrics, "components": len(components)}

    def counts(self, state: Mixture) -> Tensor:
        return state["window"].sum(0).clamp_min(LEAST_COUNT)

    def maybe_spawn(self, state: Mixture, own: Replay, tasks: Sequence[Task], key: Key) -> Mixture:
        """Offer the new task a candidate from the base prior, and keep it if it is wanted."""
        counts = self.counts(state)
        grown: Mixture = {
            **state,
            "components": [*state["components"], self.candidate(state["components"], counts, key)],
            "heads": [*state["heads"], [{} for _ in tasks]],
        }
        zeta = counts.new_full((1,), self.meta_batch)
        gamma = self.responsibilities(grown, torch.cat([counts, zeta]), own, tasks, key)
        share = gamma[:, -1].sum()
        if share <= SPAWN_SHARE * self.meta_batch / len(grown["components"]):
            return state
        window = torch.cat([state["window"], share.expand(WINDOW, 1)], 1)
        return {**grown, "window": window, "cool_until": len(tasks) + self.cool_down}

    def candidate(self, components: list[Trainable], counts: Tensor, key: Key) -> Trainable:
        """A draw from a Gaussian around the count-weighted mean of the components."""
        drawn = {}
        for name, values in stack([component["weights"] for component in components]).items():
            mean = torch.tensordot(counts / counts.sum(), values, 1)
            noise = self.setup.network.tensor((key / name).generator().normal(size=mean.shape))
            drawn[name] = mean + NOISE * mean.std(correction=0) * noise
        return trainable(drawn)

    def heads_of(
        self, state: Mixture, component: int, picks: list[int], tasks: Sequence[Task], key: Key
    ) -> Weights:
        """The picked tasks' heads for one component's features, each fitted when first needed."""
        heads, weights = state["heads"][component], state["components"][component]["weights"]
        for pick in picks:
            heads[pick] = heads[pick] or self.setup.own_head(weights, tasks[pick], key / pick)
        return stack([heads[pick] for pick in picks])

    def responsibilities(
        self, state: Mixture, counts: Tensor, replay: Replay, tasks: Sequence[Task], key: Key
    ) -> Tensor:
        """Gamma, `[tasks, components]`, from the adapted support likelihoods and the prior."""
        network, support = self.setup.network, replay.episodes.support
        if len(counts) == 1:
            return counts.new_ones(len(replay.picks), 1)
        likelihoods = []
        for n, component in enumerate(state["components"]):
            weights = per_task(component["weights"], len(replay.picks))
            weights |= self.heads_of(state, n, replay.picks, tasks, key)
            adapted = inner_loop(network, weights, support, self.beta4, self.inner_steps)
            with torch.no_grad():
                likelihoods.append(-network.loss(adapted, support) * self.setup.batch_size)
        scores = torch.stack(likelihoods, 1) + self.prior_weight * counts.log()
        return (scores / self.temperature).softmax(1)

    def meta_loss(
        self, theta: Weights, heads: Weights, episodes: Episodes, gamma: Tensor
    ) -> Losses:
        query, _, kept = self.setup.adapted_loss(
            theta, heads, episodes, self.beta4, self.inner_steps, self.second_order
        )
        return Losses(gamma * query, kept=kept)

    def adapt(self, state: Mixture, task: Task, key: Key) -> Predictor:
        return self.recall(state, task, -1, key)

    def recall(self, state: Mixture, task: Task, place: int, key: Key) -> Predictor:
        chosen = state["chosen"][place]
        weights = state["components"][chosen]["weights"] | state["heads"][chosen][place]
        return self.setup.finetuned(weights, task, self.beta5, key)

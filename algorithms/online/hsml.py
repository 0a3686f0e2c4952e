"""HSML: hierarchically structured meta-learning. Yao, Wei, Huang and Li (2019), arXiv:1905.05301.

An autoencoder embeds a task's support set, a soft tree of clusters summarises the embedding, and
both set a gate on every weight of a shared MAML initialisation. This is the form with the pooling
autoencoder and a fixed 4-2-1 tree, trained on FTML's buffer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from metatrail.algorithms.core import Batch, Episodes, Key, Metrics, Predictor, Task, Weights
from metatrail.algorithms.gradients import Losses, shared, trainable
from metatrail.algorithms.online.setup import Setup, SharedStart
from metatrail.algorithms.options import Count, Rate, ReplaySteps
from metatrail.algorithms.weights import is_of_linear_map, per_task, without

LEAVES, BRANCHES = 4, 2
SIGMA = 10.0  # of the soft assignment to leaves
RECONSTRUCTION_WEIGHT = 0.01
MOST_GATES = 2**20  # each has 256 weights; a larger network gets one gate for each filter


@dataclass(frozen=True, kw_only=True)
class HSML:
    setup: Setup
    beta3: Rate  # meta-update; the rates are named as in OSML
    beta4: Rate  # inner step
    beta5: Rate  # fine-tune
    gate_rate: Rate  # meta-update of the embedder, the tree and the gate
    meta_steps: ReplaySteps
    meta_batch: Count
    inner_steps: Count
    second_order: bool
    hidden: Count

    def init(self, key: Key) -> SharedStart:
        network, theta, hidden = self.setup.network, self.setup.new_weights(key), self.hidden
        *sides, channels = network.input_shape
        flat = 32 * math.prod(-(-side // 4) for side in sides) if sides else channels
        sizes = [(value.numel(), len(value)) for value in gated_part(theta).values()]
        weights, filters = map(sum, zip(*sizes, strict=True))
        example = 64 + self.setup.outputs
        shapes = {
            **({"conv1": (32, channels, 5, 5), "conv2": (32, 32, 5, 5)} if sides else {}),
            "embed1": (384, flat),
            "embed2": (64, 384),
            "encode1": (96, example),
            "encode2": (hidden, 96),
            "summary": (hidden, hidden),
            "decode1": (96, hidden),
            "decode2": (example, 96),
            "leaves": (LEAVES * hidden, hidden),
            "branches": (BRANCHES * hidden, hidden),
            "assign": (BRANCHES, hidden),
            "root": (hidden, hidden),
            "gate": (weights if weights <= MOST_GATES else filters, 2 * hidden),
        }
        own = {"hsml.centres": network.uniform(key / "centres", LEAVES, hidden)}
        for name, shape in shapes.items():
            own[f"hsml.{name}.weight"] = network.uniform(key / name, *shape)
            own[f"hsml.{name}.bias"] = network.zeros(shape[0])
        if network.is_pretrained:  # a gate that starts at one half would halve them
            own["hsml.gate.bias"] += 3
        return {"shared": trainable(theta | own), "heads": []}

    def learn(
        self, state: SharedStart, tasks: Sequence[Task], key: Key
    ) -> tuple[SharedStart, Metrics]:
        weights = state["shared"]["weights"]
        head = self.setup.own_head(self.start_for(weights, tasks[-1], key), tasks[-1], key)
        state = {**state, "heads": [*state["heads"], head]}
        rates = {n: self.gate_rate if n.startswith("hsml.") else self.beta3 for n in weights}
        steps, count = self.meta_steps, self.meta_batch
        return self.setup.replayed(self.meta_loss, state, rates, tasks, steps, count, key)

    def meta_loss(self, weights: Weights, heads: Weights, episodes: Episodes) -> Losses:
        start, reconstruction = customise(weights, episodes.support)
        query, _, kept = self.setup.adapted_loss(
            start, heads, episodes, self.beta4, self.inner_steps, self.second_order
        )
        return Losses(query + RECONSTRUCTION_WEIGHT * reconstruction, kept=kept)

    @torch.no_grad()
    def start_for(self, weights: Weights, task: Task, key: Key) -> Weights:
        support = self.setup.episodes([task], key / "gate").support
        return shared(customise(per_task(weights, 1), support)[0])

    def adapt(self, state: SharedStart, task: Task, key: Key) -> Predictor:
        return self.recall(state, task, -1, key)

    def recall(self, state: SharedStart, task: Task, place: int, key: Key) -> Predictor:
        weights = self.start_for(state["shared"]["weights"], task, key) | state["heads"][place]
        return self.setup.finetuned(weights, task, self.beta5, key)


def gated_part(theta: Weights) -> Weights:
    """Every weight but batch norm's."""
    return {name: theta[name] for name in sorted(theta) if is_of_linear_map(name)}


def customise(weights: Weights, support: Batch) -> tuple[Weights, Tensor]:
    """Each task's gated initialisation, and its reconstruction loss."""
    theta = without(weights, "hsml.")
    own = shared(without(weights, *theta))
    task, reconstruction = autoencode(own, embed(own, support))
    gates = dense(own, "gate", torch.cat([task, cluster(own, task)], -1)).sigmoid()
    gated = gated_part(theta)
    shapes = [value.shape[1:] for value in gated.values()]
    if gates.shape[-1] < sum(map(math.prod, shapes)):
        shapes = [torch.Size([shape[0], *[1] * (len(shape) - 1)]) for shape in shapes]
    parts = gates.split([shape.numel() for shape in shapes], -1)
    for name, shape, gate in zip(gated, shapes, parts, strict=True):
        theta[name] = theta[name] * gate.reshape(-1, *shape)
    return theta, reconstruction


def dense(own: Weights, name: str, inputs: Tensor) -> Tensor:
    return functional.linear(inputs, own[f"hsml.{name}.weight"], own[f"hsml.{name}.bias"])


def embed(own: Weights, support: Batch) -> Tensor:
    """Each example's embedding beside its label, `[tasks, n, 64 + outputs]`."""
    maps = support.inputs.flatten(0, 1)
    if maps.dim() == 4:
        maps = maps.permute(0, 3, 1, 2)
        for name in ("hsml.conv1", "hsml.conv2"):
            maps = functional.conv2d(maps, own[f"{name}.weight"], own[f"{name}.bias"], padding=2)
            maps = local_response_norm(functional.max_pool2d(maps, 3, stride=2, padding=1).relu())
    features = dense(own, "embed2", dense(own, "embed1", maps.flatten(1)).relu()).relu()
    return torch.cat([features.unflatten(0, support.inputs.shape[:2]), support.targets], -1)


def local_response_norm(maps: Tensor) -> Tensor:
    """Over 9 channels, with alpha 0.001. As a product with a band, it is several times faster."""
    channels = maps.shape[1]
    band = maps.new_full((channels, channels), 0.001 / 9).triu(-4).tril(4)
    root = (maps.movedim(1, -1).square() @ band + 1).rsqrt().movedim(-1, 1)
    return maps * root * root.sqrt()


def autoencode(own: Weights, examples: Tensor) -> tuple[Tensor, Tensor]:
    """The task embedding g, and the loss of rebuilding each example from its code."""
    codes = dense(own, "encode2", dense(own, "encode1", examples).relu()).relu()
    rebuilt = dense(own, "decode2", dense(own, "decode1", codes).relu())
    task = dense(own, "summary", codes.mean(1)).relu()
    return task, 0.5 * (rebuilt - examples).square().mean((1, 2))


def cluster(own: Weights, task: Tensor) -> Tensor:
    """The root of the tree: softly assign the task to leaves, and the leaves to branches."""
    distances = (task[:, None] - own["hsml.centres"]).square().sum(-1)
    to_leaves = (-distances / (2 * SIGMA)).softmax(-1)[..., None]
    leaves = to_leaves * dense(own, "leaves", task).unflatten(-1, (LEAVES, -1)).tanh()
    to_branches = dense(own, "assign", leaves).softmax(-1)[..., None]
    carried = dense(own, "branches", leaves).unflatten(-1, (BRANCHES, -1)).tanh()
    return dense(own, "root", (to_branches * carried).sum(1)).tanh().sum(1)

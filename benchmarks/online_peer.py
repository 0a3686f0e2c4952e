"""One OSML task on plain PyTorch, with a shared head. It draws the same minibatches as ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import plain
from benchmarks.plain import Parameters
from metatrail.algorithms.core import Batch, Episodes, Key, State, Task
from metatrail.algorithms.online.osml import OSML

Graph = list[list[Parameters]]


@dataclass(frozen=True)
class PlainOSML:
    settings: OSML
    channels_last: bool = False

    def run(self, state: State, tasks: Sequence[Task], key: Key, tests: Tensor) -> Tensor:
        """Learn the last task, and give the logits of `tests`. Adam starts afresh."""
        graph = [[plain.parameters(block["weights"]) for block in row] for row in state["graph"]]
        pathway = self.search(graph, tasks[-1], key / "search")
        self.update(graph, [*state["pathways"], pathway], tasks, key)
        weights = self.finetune(along(graph, pathway), tasks[-1], key)
        images, _ = self.data(self.settings.setup.sample(tasks[-1], key / "statistics"))
        return self.predict(weights, images, plain.planes(tests, self.channels_last))

    def data(self, batch: Batch, task: int = 0) -> tuple[Tensor, Tensor]:
        return plain.planes(batch.inputs[task], self.channels_last), batch.targets[task].argmax(-1)

    def query_loss(
        self, loss: Callable[..., Tensor], weights: Parameters, episodes: Episodes, task: int = 0
    ) -> Tensor:
        """After first-order SGD on the support."""
        support = self.data(episodes.support, task)
        for _ in range(self.settings.inner_steps):
            at = {name: value.detach().requires_grad_() for name, value in weights.items()}
            slopes = torch.autograd.grad(loss(at, *support), list(at.values()))
            weights = {
                name: weights[name] - self.settings.beta4 * slope
                for name, slope in zip(at, slopes, strict=True)
            }
        return loss(weights, *self.data(episodes.query, task))

    def search(self, graph: Graph, task: Task, key: Key) -> list[int]:
        settings, network = self.settings, self.settings.setup.network
        candidates = [
            [plain.parameters(block) for block in (*row, network.new_block(key / layer, layer))]
            for layer, row in enumerate(graph[:-1])
        ]
        weights = plain.parameters(graph[-1][0])
        for row in candidates:
            weights |= {
                f"{n}/{name}": x for n, block in enumerate(row) for name, x in block.items()
            }
        importance = [network.zeros(len(row)).requires_grad_() for row in candidates]

        def loss(weights: Parameters, maps: Tensor, labels: Tensor) -> Tensor:
            for layer, row in enumerate(candidates):
                blocks = [
                    {name: weights[f"{n}/{name}"] for name in row[n]} for n in range(len(row))
                ]
                first, *rest = (
                    share * plain.block(block, layer, maps)
                    for share, block in zip(importance[layer].softmax(0), blocks, strict=True)
                )
                maps = sum(rest, first)
            return functional.cross_entropy(plain.head(weights, maps), labels)

        groups = [{"params": weights.values()}, {"params": importance, "lr": settings.beta2}]
        adam = torch.optim.Adam(groups, settings.beta1, fused=True)
        for step in range(settings.search_steps):
            adam.zero_grad()
            episodes = settings.setup.episodes([task], key / "step" / step)
            self.query_loss(loss, weights, episodes).backward()
            adam.step()
        pathway = [int(logits.argmax()) for logits in importance]
        for row, offered, chosen in zip(graph, candidates, pathway, strict=False):
            if chosen == len(row):
                row.append(offered[chosen])
        return [*pathway, 0]

    def update(
        self, graph: Graph, pathways: list[list[int]], tasks: Sequence[Task], key: Key
    ) -> None:
        settings = self.settings
        blocks = [row[chosen] for row, chosen in zip(graph, pathways[-1], strict=True)]
        adams = [torch.optim.Adam(block.values(), settings.beta3, fused=True) for block in blocks]
        for step in range(settings.meta_steps):
            for layer, (block, adam) in enumerate(zip(blocks, adams, strict=True)):
                sharers = [k for k, way in enumerate(pathways) if way[layer] == pathways[-1][layer]]
                picks, episodes = settings.setup.replay(
                    tasks, sharers, settings.meta_batch, key / step / layer
                )
                adam.zero_grad()
                for n, pick in enumerate(picks):
                    fixed = {name: x.detach() for name, x in along(graph, pathways[pick]).items()}
                    (
                        self.query_loss(plain.loss, fixed | block, episodes, n) / len(picks)
                    ).backward()
                adam.step()

    def finetune(self, start: Parameters, task: Task, key: Key) -> Parameters:
        setup, weights = self.settings.setup, plain.parameters(start)
        adam = torch.optim.Adam(weights.values(), fused=True)
        for step in range(setup.finetune_steps):
            adam.param_groups[0]["lr"] = self.settings.beta5 * (1 - step / setup.finetune_steps)
            batch = setup.sample(task, key / "finetune" / step, setup.finetune_batch_size)
            adam.zero_grad()
            plain.loss(weights, *self.data(batch)).backward()
            adam.step()
        return weights

    @torch.no_grad()
    def predict(self, weights: Parameters, known: Tensor, tests: Tensor) -> Tensor:
        for layer in range(self.settings.setup.network.depth):
            convolve = partial(functional.conv2d, weight=weights[f"{layer}.weight"], padding=1)
            affine = weights[f"{layer}.scale"], weights[f"{layer}.shift"]
            known, mean, inverse = torch.native_batch_norm(
                convolve(known), *affine, None, None, True, 0.0, 1e-5
            )
            tests = functional.batch_norm(convolve(tests), mean, inverse**-2 - 1e-5, *affine)
            known, tests = (functional.max_pool2d(maps.relu(), 2) for maps in (known, tests))
        return plain.head(weights, tests)


def along(graph: Graph, pathway: list[int]) -> Parameters:
    return {name: x for row, n in zip(graph, pathway, strict=True) for name, x in row[n].items()}

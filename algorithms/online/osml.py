"""OSML: online structured meta-learning. Yao et al. (2020), arXiv:2010.11545.

The meta-learner is a graph with several blocks in each layer. A new task searches for a pathway
through it, which may add blocks; the pathway's blocks are meta-updated on the earlier tasks that
share them; a copy is fine-tuned. Equation and line numbers are the paper's.

A head that all tasks share is kept as one more layer, with a single block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from torch import Tensor

from metatrail.algorithms.core import Episodes, Key, Metrics, Predictor, Task, Weights
from metatrail.algorithms.gradients import Losses, inner_loop, trainable
from metatrail.algorithms.online.setup import Setup, store_heads
from metatrail.algorithms.optimisers import Trainable
from metatrail.algorithms.options import Amount, Count, Rate, ReplaySteps, Steps
from metatrail.algorithms.weights import select, separate, side_by_side, stack, without

Graph = list[list[Trainable]]  # by layer, then block
Pathway = list[int]


class Memory(TypedDict):
    graph: Graph
    pathways: list[Pathway]  # by task
    heads: list[Weights]  # by task; empty dicts if all tasks share a head


@dataclass(frozen=True, kw_only=True)
class OSML:
    setup: Setup
    beta1: Rate  # weights, in the search
    beta2: Rate  # the blocks' importance o, in the search
    beta3: Rate  # meta-update of a block
    beta4: Rate  # inner step; also the alpha of eq. 4
    beta5: Rate  # fine-tune
    search_steps: Steps
    meta_steps: ReplaySteps  # N_meta
    meta_batch: Count  # the K of eq. 6
    inner_steps: Count
    routing: Literal["search", "fixed", "random", "oracle"]  # the others are controls
    novel: Literal["random", "copy"]  # a copy is of the last task's block, with noise
    margin: Amount  # by which a novel block's o must lead
    search_moves_graph: bool  # eq. 5 to the letter: the search changes every block
    buffer: Count  # the latest tasks that are replayed; the paper keeps all

    def init(self, key: Key) -> Memory:
        network = self.setup.network
        graph = [
            [trainable(block) for block in network.new_blocks(key, layer)]
            for layer in range(network.depth)
        ]
        if self.setup.shared_head:
            graph.append([trainable(self.setup.new_head(key))])
        return {"graph": graph, "pathways": [], "heads": []}

    def learn(self, state: Memory, tasks: Sequence[Task], key: Key) -> tuple[Memory, Metrics]:
        graph, task = [list(blocks) for blocks in state["graph"]], tasks[-1]
        pathway = self.route(graph, state["pathways"], tasks, key)  # line 5
        pathways = [*state["pathways"], pathway]
        heads = [*state["heads"], self.setup.own_head(along(graph, pathway), task, key)]
        metrics = self.update_blocks(graph, pathways, heads, tasks, key)
        counts = {f"blocks/layer{n + 1}": len(graph[n]) for n in range(self.setup.network.depth)}
        return {"graph": graph, "pathways": pathways, "heads": heads}, {**metrics, **counts}

    def route(
        self, graph: Graph, earlier: list[Pathway], tasks: Sequence[Task], key: Key
    ) -> Pathway:
        """The new task's pathway. Novel blocks on it join `graph`."""
        if not earlier or self.routing in ("fixed", "random"):  # the first task has no choice
            random = (key / "pathway").generator()
            return [int(random.integers(len(blocks))) for blocks in graph]
        if tasks[-1].domain is not None:
            return self.by_domain(graph, earlier, tasks, key / "domain")
        found = self.search(graph, earlier[-1], tasks[-1], key / "search")
        return self.select_blocks(graph, found)

    def search(self, graph: Graph, previous: Pathway, task: Task, key: Key) -> Weights:
        """Eq. 5, on a copy of the graph with a novel block in each layer. `L.mix` holds the o."""
        network = self.setup.network
        weights = graph[-1][0]["weights"] if self.setup.shared_head else {}
        for layer, blocks in enumerate(graph[: network.depth]):
            novel = self.novel_block(blocks[previous[layer]]["weights"], layer, key / layer)
            wide = side_by_side([*(block["weights"] for block in blocks), novel])
            weights = weights | wide | {f"{layer}.mix": network.zeros(len(blocks) + 1)}

        # Through a head that knows nothing, no block would look better than another.
        weights = weights | self.setup.own_head(weights, task, key)
        copy = trainable(weights)
        rates = {name: self.beta2 if name.endswith(".mix") else self.beta1 for name in weights}
        for step in range(self.search_steps):
            episodes = self.setup.episodes([task], key / "step" / step)
            copy = network.descend(self.search_loss, copy, rates, episodes).trainable
        if self.search_moves_graph:
            take_over(graph, copy["weights"], network.depth)
        return copy["weights"]

    def select_blocks(self, graph: Graph, searched: Weights) -> Pathway:
        """In each layer the block with the highest o. A tie goes to an old one."""
        pathway = [0] * len(graph)
        for layer, blocks in enumerate(graph[: self.setup.network.depth]):
            importance = searched[f"{layer}.mix"].tolist()
            importance[-1] -= self.margin
            pathway[layer] = importance.index(max(importance))
            if pathway[layer] == len(blocks):
                novel = blocks_in(searched, layer)[-1]
                blocks.append(trainable({name: value.clone() for name, value in novel.items()}))
        return pathway

    @property
    def is_oracle(self) -> bool:
        return self.routing == "oracle"

    def by_domain(
        self, graph: Graph, pathways: list[Pathway], tasks: Sequence[Task], key: Key
    ) -> Pathway:
        """The oracle's routing: one pathway for each true domain, grown when that first comes."""
        for earlier, pathway in zip(tasks, pathways, strict=False):
            if earlier.domain == tasks[-1].domain:
                return list(pathway)
        for layer, blocks in enumerate(graph[: self.setup.network.depth]):
            last_used = blocks[pathways[-1][layer]]["weights"]
            blocks.append(trainable(self.novel_block(last_used, layer, key / layer)))
        return [len(blocks) - 1 for blocks in graph]

    def novel_block(self, last_used: Weights, layer: int, key: Key) -> Weights:
        network = self.setup.network
        if self.novel == "random":
            return network.new_block(key, layer)
        return network.nudged(last_used, key)

    def search_loss(self, weights: Weights, episodes: Episodes) -> Tensor:
        """Eq. 4: adapt all blocks, mixed by softmax(o), then take the query loss."""
        network, support = self.setup.network, episodes.support
        importance = {name: value for name, value in weights.items() if name.endswith(".mix")}
        blocks = without(weights, *importance)
        adapted = inner_loop(
            network, blocks, support, self.beta4, self.inner_steps, fixed=importance
        )
        return network.loss(adapted, episodes.query)

    def update_blocks(
        self,
        graph: Graph,
        pathways: list[Pathway],
        heads: list[Weights],
        tasks: Sequence[Task],
        key: Key,
    ) -> Metrics:
        """Lines 6 to 12: meta-update the newest pathway's blocks, from the lowest layer up."""
        metrics = {}
        kept = range(len(pathways))[-self.buffer :]
        sharers = [
            [k for k in kept if pathways[k][layer] == block]
            for layer, block in enumerate(pathways[-1])
        ]
        for step in range(self.meta_steps):
            for layer, block in enumerate(pathways[-1]):
                own = graph[layer][block]
                picks, episodes = self.setup.replay(
                    tasks, sharers[layer], self.meta_batch, key / step / layer
                )
                # Each task keeps to its own pathway in the other layers.
                networks = [along(graph, pathways[k]) | heads[k] for k in picks]
                rest = stack([without(weights, *own["weights"]) for weights in networks])
                step_taken = self.setup.network.descend(
                    self.block_loss, own, self.beta3, rest, episodes
                )
                graph[layer][block], metrics["loss"], adapted = step_taken
                store_heads(heads, picks, adapted)
        return metrics

    def block_loss(self, block: Weights, rest: Weights, episodes: Episodes) -> Losses:
        """Eq. 6: adapt each task's own pathway; the first-order gradient goes to one block."""
        network = self.setup.network
        adapted = inner_loop(network, block | rest, episodes.support, self.beta4, self.inner_steps)
        kept = {} if self.setup.shared_head else select(adapted, "head.")
        return Losses(network.loss(adapted, episodes.query), kept=kept)

    def adapt(self, state: Memory, task: Task, key: Key) -> Predictor:
        return self.recall(state, task, -1, key)

    def recall(self, state: Memory, task: Task, place: int, key: Key) -> Predictor:
        weights = along(state["graph"], state["pathways"][place]) | state["heads"][place]
        return self.setup.finetuned(weights, task, self.beta5, key)  # eq. 7

    def pathways(self, state: Memory) -> list[Pathway]:
        return [pathway[: self.setup.network.depth] for pathway in state["pathways"]]


def along(graph: Graph, pathway: Pathway) -> Weights:
    """The network that a pathway picks out."""
    blocks = (layer[block]["weights"] for layer, block in zip(graph, pathway, strict=True))
    return {name: value for block in blocks for name, value in block.items()}


def blocks_in(searched: Weights, layer: int) -> list[Weights]:
    wide = select(searched, f"{layer}.")
    count = len(wide.pop(f"{layer}.mix"))
    return separate(wide, count)


def take_over(graph: Graph, searched: Weights, depth: int) -> None:
    """The ablation `search_moves_graph`: every old block keeps what the search did to it."""
    for layer, blocks in enumerate(graph):
        moved = blocks_in(searched, layer) if layer < depth else [select(searched, "head.")]
        blocks[:] = [{**was, "weights": now} for was, now in zip(blocks, moved, strict=False)]

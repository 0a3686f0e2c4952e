"""The real OSML learner on a stream shaped like Rainbow MNIST, with random images."""

import statistics
from dataclasses import replace

import numpy as np
import torch

from benchmarks.online_peer import PlainOSML
from benchmarks.timing import Contest, Row, Run, Timing, compare, seconds
from metatrail.algorithms.core import Key, Task, Weights, to_inputs
from metatrail.algorithms.networks import Network
from metatrail.algorithms.online.osml import OSML
from metatrail.algorithms.online.setup import Setup

KEY, WAYS, SHAPE = Key((0,)), 10, (28, 28, 3)


def osml_task(device: str) -> list[Row]:
    """Search, meta-updates, fine-tune and 100 predictions, on a graph of 2, 2, 2 and 1 blocks.

    Each block gets 16 episodes, a fifth of what the quick budget gives it.
    """
    network = Network(SHAPE, blocks=(2, 2, 2, 1), device=device)
    return compare("osml_task", lambda small: contest(network, small), 3)


def contest(network: Network, small: bool) -> Contest:
    osml = learner(network, 2, 2, 2, 10) if small else learner(network, 10, 16, 150, 20)
    tasks = stream(network, 3, 20 if small else 900)
    tests = to_inputs(tasks[0].pool[: 10 if small else 100])
    state = osml.init(KEY) | {"pathways": [[0] * 5, [1, 0, 1, 0, 0]], "heads": [{}, {}]}

    def ours() -> Weights:
        learned = osml.learn(state, tasks, KEY)[0]
        return {"logits": osml.adapt(learned, tasks[-1], KEY)(tests[None])[0]}

    def peer(channels_last: bool) -> Run:
        return lambda: {"logits": PlainOSML(osml, channels_last).run(state, tasks, KEY, tests)}

    return Contest(ours, {"loop": peer(False), "loop, channels-last": peer(True)})


def osml_stream(device: str, length: int = 560) -> list[Row]:
    """Median time to learn a task in the first and last tenth of a long stream.

    Without growth only the buffer grows. With it, the search also runs every block so far; random
    images and one search step make the choice arbitrary, so the rows name the blocks reached.
    """
    network, rows = Network(SHAPE, width=8, device=device), []
    tasks, tenth = stream(network, length, 20), length // 10
    for name, margin in (("osml_buffer", float("inf")), ("osml_growth", 0.0)):
        osml = replace(learner(network, 2, 1, 0, 10), margin=margin)
        state, times, blocks = osml.init(KEY), [], []
        for count in range(1, length + 1):

            def learn(osml: OSML = osml, count: int = count) -> None:
                nonlocal state
                state = osml.learn(state, tasks[:count], KEY / count)[0]

            times.append(seconds(learn))
            blocks.append(sum(map(len, state["graph"][:-1])))
        for end in (tenth, length):
            label = f"{name}_t{end}_b{blocks[end - 1]}"
            rows.append(Row(label, Timing(statistics.median(times[end - tenth : end]))))
    return rows


def learner(network: Network, search: int, meta: int, finetune: int, batch: int) -> OSML:
    setup = Setup(network, WAYS, True, batch, finetune, 32)
    return OSML(
        setup=setup,
        beta1=0.001,
        beta2=0.01,
        beta3=0.001,
        beta4=0.01,
        beta5=0.001,
        search_steps=search,
        meta_steps=meta,
        meta_batch=1,
        inner_steps=1,
        routing="search",
        novel="random",
        margin=0.0,
        search_moves_graph=False,
        buffer=100_000,
    )


def stream(network: Network, length: int, images: int) -> list[Task]:
    pixels = KEY.generator().integers(256, size=(length * images, *network.input_shape), dtype="u1")
    pool, rows = torch.from_numpy(pixels).to(network.device), np.arange(images)
    return [Task(pool, rows + n * images, rows % WAYS, WAYS) for n in range(length)]

"""One meta-step of the real MAML and HML learners, Adam included, on random images."""

import importlib.util
from typing import Any

import torch

from benchmarks import episodic_peers as peers
from benchmarks import plain
from benchmarks.timing import Contest, Row, Run, compare
from metatrail.algorithms.core import Batch, Episodes, Key, Weights
from metatrail.algorithms.engine.recorders import CudaRecorder
from metatrail.algorithms.episodic.hml import HML
from metatrail.algorithms.episodic.maml import MAML
from metatrail.algorithms.networks import Network

KEY, WAYS = Key((0,)), 5
ALPHA, BETA = 0.01, 0.001
OPTIONS: dict[str, Any] = {"outputs": WAYS, "alpha": ALPHA, "beta": BETA}
OPTIONS |= {"initial_head": "random", "head": "zero", "test_steps": 1, "test_scale": 1.0}


def maml_omniglot(device: str) -> list[Row]:
    network = Network((28, 28, 1), width=64, device=device)
    return compare("maml_omniglot", lambda small: maml(network, 32, 1, 1, 1, True, small), 7)


def ftml_rainbow(device: str) -> list[Row]:
    """FTML's meta-step is first-order MAML on tasks from its buffer."""
    network = Network((28, 28, 3), device=device)
    return compare("ftml_rainbow", lambda small: maml(network, 4, 2, 2, 5, False, small), 21)


def maml_mini(device: str) -> list[Row]:
    network = Network((84, 84, 3), device=device)
    return compare("maml_mini", lambda small: maml(network, 4, 5, 15, 5, True, small), 3)


def hml_step(device: str) -> list[Row]:
    network = Network((28, 28, 1), width=64, depth=3, device=device)
    return compare("hml_step", lambda small: hml(network, 8, small), 7)


def maml(
    network: Network,
    tasks: int,
    shots: int,
    queries: int,
    steps: int,
    second_order: bool,
    small: bool,
) -> Contest:
    if small:
        tasks, shots, queries, steps = 2, 1, 1, min(steps, 2)
    learner = MAML(network=network, inner_steps=steps, second_order=second_order, **OPTIONS)
    method = peers.maml(ALPHA * WAYS, steps, second_order)
    return contest(learner, method, episodes(network, tasks, shots, queries), small)


def hml(network: Network, tasks: int, small: bool) -> Contest:
    learner = HML(network=network, gamma=BETA, inner_steps=1, omega="new_head", **OPTIONS)
    drawn = episodes(network, 2 if small else tasks, 1, 1)
    return contest(learner, peers.hml(ALPHA, WAYS), drawn, small)


def episodes(network: Network, tasks: int, shots: int, queries: int) -> Episodes:
    def batch(name: str, each: int) -> Batch:
        images = (KEY / name).generator().uniform(size=(tasks, WAYS * each, *network.input_shape))
        targets = torch.eye(WAYS, device=network.device).repeat_interleave(each, 0)
        return Batch(network.tensor(images), targets.repeat(tasks, 1, 1))

    return Episodes(batch("support", shots), batch("query", queries))


def contest(learner: Any, method: peers.Method, drawn: Episodes, small: bool) -> Contest:
    state = learner.init(KEY)
    start = state["weights"]

    def ours() -> Weights:
        nonlocal state
        state = learner.learn(state, drawn, KEY)[0]
        return dict(state["mean"])

    def peer(by: Any, channels_last: bool = False, capturable: bool = False) -> Run:
        support, query = (plain.planes(part.inputs, channels_last) for part in drawn[:2])
        data = support, drawn.support.targets.argmax(-1), query, drawn.query.targets.argmax(-1)
        return peers.stepper(by, method, start, data, BETA, capturable)

    usual = {"loop": peer(peers.by_loop), "vmap": peer(peers.by_vmap)}
    if importlib.util.find_spec("higher"):
        usual["higher"] = peer(peers.by_higher)
    if drawn.support.inputs.is_cpu:
        return Contest(ours, usual, {"loop, channels-last": peer(peers.by_loop, True)})
    if small:  # recording takes steps, so the captured peer is checked as plain vmap
        return Contest(ours, usual, {})
    replay, mean = CudaRecorder().capture(peer(peers.by_vmap, capturable=True))
    return Contest(ours, usual, {"vmap, CUDA graph": lambda: replay() or mean})

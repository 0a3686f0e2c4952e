"""One meta-step of the real MAML and HML learners, Adam included, on random images."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks import episodic_peers as peers
from benchmarks import module, plain
from benchmarks.timing import Contest, Row, Run, compare
from metatrail.algorithms.core import Batch, Episodes, Key, Weights
from metatrail.algorithms.engine.replay.recorders import CudaRecorder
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


def resnet12_step(device: str) -> list[Row]:
    """With no inner step, this is plain training on the queries."""
    network = Network((32, 32, 3), width=64, body="resnet12", device=device)
    return compare("resnet12_step", lambda small: maml(network, 1, 1, 13, 0, False, small), 5)


def resnet12_maml(device: str) -> list[Row]:
    network = Network((32, 32, 3), width=64, body="resnet12", device=device)
    return compare("resnet12_maml", lambda small: maml(network, 1, 5, 5, 1, True, small), 3)


def module_step(device: str) -> list[Row]:
    network = Network((32, 32, 3), body=module.build, device=device)
    return compare("module_step", lambda small: maml(network, 4, 1, 5, 2, False, small), 21)


def module_maml(device: str) -> list[Row]:
    network = Network((32, 32, 3), body=module.build, device=device)
    return compare("module_maml", lambda small: maml(network, 4, 1, 5, 2, True, small), 21)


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
        network = replace(network, width=min(network.width, 8))
    learner = MAML(network=network, inner_steps=steps, second_order=second_order, **OPTIONS)
    if isinstance(network.body, str):
        body = {"conv": plain.conv, "resnet12": plain.resnet12}[network.body]
    else:
        body = plain.of_module(network.body(network.input_shape[-1], network.input_shape[0]))
    method = peers.maml(ALPHA * WAYS, steps, second_order, body)
    # A module's batch norm cannot be kept from vmap's wrong gradient, and with no inner step
    # higher has nothing to do.
    unfit = ["vmap"] * (second_order and callable(network.body)) + ["higher"] * (not steps)
    return contest(learner, method, episodes(network, tasks, shots, queries), small, unfit)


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


def contest(
    learner: Any, method: peers.Method, drawn: Episodes, small: bool, unfit: Sequence[str] = ()
) -> Contest:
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

    def captured(by: Any) -> Run:
        step = peer(by, capturable=True)
        replay, mean = CudaRecorder().capture(step)
        return lambda _kept=step: replay() or mean  # the graph reads the step's tensors

    ways = {"loop": peers.by_loop, "vmap": peers.by_vmap}
    if importlib.util.find_spec("higher"):
        ways["higher"] = peers.by_higher
    ways = {name: by for name, by in ways.items() if name not in unfit}
    usual = {name: peer(by) for name, by in ways.items()}
    if drawn.support.inputs.is_cpu:
        usual["loop, channels-last"] = peer(peers.by_loop, True)
    elif not small:  # recording takes steps, so a captured peer is checked in its plain form
        usual |= {f"{name}, CUDA graph": captured(ways[name]) for name in ways.keys() - {"higher"}}
    return Contest(ours, usual)

"""The schedule for a GPU's streams, run on the CPU in orders that such streams could take."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from reference import random_batch, random_weights
from torch import fx

from metatrail.algorithms.engine.compiled import calls
from metatrail.algorithms.engine.replay.branches import OnStreams, Schedule
from metatrail.algorithms.engine.replay.recorders import CudaRecorder, Tape
from metatrail.algorithms.gradients import gradient, inner_loop
from metatrail.algorithms.networks import Network

NETWORK = Network((8, 8, 3), 3, 2)
WEIGHTS, BATCH = random_weights(NETWORK, 0, 3), random_batch(NETWORK, 0, 2, 3, 3)


class Stream:
    """Queues kernels and waits, as a card's does. An event is a place in a queue."""

    def __init__(self):
        self.queue, self.done = [], 0

    def record_event(self):
        return self, len(self.queue)

    def wait_event(self, event):
        self.queue.append(event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def can_go_on(self):
        if self.done == len(self.queue):
            return False
        step = self.queue[self.done]
        return isinstance(step, fx.Node) or step[0].done >= step[1]


def scheduled(function, inputs, lanes):
    with Tape(inputs) as tape:
        results = function(*inputs)
    schedule = Schedule(tape.module(results), lanes)
    with torch.no_grad():
        schedule.run(*inputs)
    return schedule


def shuffled_kernels(schedule, inputs, seed, monkeypatch):
    """Those that end before the main stream goes on, when some streams are far faster."""
    main, streams, kernels = Stream(), [Stream() for _ in schedule.awaited], iter(schedule.places)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: main)
    monkeypatch.setattr(torch.cuda, "stream", lambda x: nullcontext(x.queue.append(next(kernels))))
    OnStreams(schedule, streams)(*inputs)
    by_speed = [main, *random.Random(seed).sample(streams, len(streams))]
    while main.done < len(main.queue):
        stream = next(filter(Stream.can_go_on, by_speed))
        stream.done += 1
        if isinstance(step := stream.queue[stream.done - 1], fx.Node):
            yield step


@torch.no_grad()
def run_in_order(schedule, kernels, inputs):
    runner, graph = fx.Interpreter(schedule.module), schedule.module.graph
    runner.env = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))

    def run(node):
        for needed in node.all_input_nodes:
            if needed not in runner.env:
                assert needed not in schedule.places, f"{node} starts before {needed}"
                run(needed)
        runner.env[node] = runner.run_node(node)
        return runner.env[node]

    for kernel in kernels:
        run(kernel)
    return run(graph.output_node())


def through_views_and_draws(x):
    doubled = x * 2
    before = doubled.exp().sin().cos() + doubled  # a slow reader, which the change must wait for
    doubled[:2].add_(1)
    torch.neg(x[2:], out=doubled[2:])
    torch._foreach_mul_([doubled], 3)
    return before, doubled.sum(), torch.rand_like(before), torch.rand_like(x)


def second_order_step(x):
    def loss(weights, batch):
        return NETWORK.loss(inner_loop(NETWORK, weights, batch, 0.1, 1, second_order=True), batch)

    weights = {name: value * x[0] for name, value in WEIGHTS.items()}
    return tuple(gradient(loss, weights, BATCH)[1].values())


@pytest.mark.parametrize("lanes", [2, 8])
@pytest.mark.parametrize("function", [through_views_and_draws, second_order_step])
def test_no_order_of_the_streams_changes_a_bit(function, lanes, monkeypatch):
    monkeypatch.setattr(calls, "HAS_COMPILER", False)
    inputs = [torch.linspace(1, 2, 4)]
    schedule = scheduled(function, inputs, lanes)
    orders = {tuple(shuffled_kernels(schedule, inputs, seed, monkeypatch)) for seed in range(8)}
    assert len(orders) > 1
    for order in orders:
        torch.manual_seed(0)
        expected = function(*inputs)
        torch.manual_seed(0)
        torch.testing.assert_close(run_in_order(schedule, order, inputs), expected, rtol=0, atol=0)


def test_independent_chains_run_side_by_side():
    def chains(x):
        return [x.add(n).sin().view(2, 2).cos() for n in range(4)]

    schedule = scheduled(chains, [torch.ones(4)], lanes=8)
    assert sorted(place.end for place in schedule.places.values()) == [1] * 4 + [2] * 4 + [3] * 4
    assert not any(place.after for place in schedule.places.values())
    assert schedule.allocated == 12 * 16


@pytest.mark.parametrize(("held", "rehearsals"), [(130, 0), (120, 1)])
def test_a_step_that_needs_its_share_of_the_card_gets_no_branches(held, rehearsals, monkeypatch):
    card, seen = SimpleNamespace(total_memory=1000), []
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: held)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: pytest.fail("it went on to record"))

    def step(x):
        seen.append(x)
        return [x + 1]  # 100 bytes more

    replay = object()
    assert CudaRecorder().branched(step, replay, [torch.ones(25)]) is replay
    assert len(seen) == rehearsals

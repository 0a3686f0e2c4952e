"""What `make test-gpu` checks. Each check raises, or returns a few words on what it found."""

import gc
import itertools
import multiprocessing
import time
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
from every_learner import BODIES, KEY, WAYS, batch, learners, logits, network_for, small
from every_learner import with_dropout as dropout

from metatrail.algorithms import gpu
from metatrail.algorithms.core import Episodes, HostPool, Task, seeded
from metatrail.algorithms.engine.chunks import GPU_POSITIONS, room
from metatrail.algorithms.engine.replay import recorded_steps
from metatrail.algorithms.engine.replay.turns import turns
from metatrail.algorithms.episodic.finetune import Finetune
from metatrail.algorithms.episodic.maml import MAML
from metatrail.algorithms.gradients import REPLAYERS, descend, trainable
from metatrail.algorithms.networks import Network

REPLAYER = REPLAYERS["cuda"]
COUNTER = itertools.count(1)


def float32_is_the_cpus():
    error = gpu.gradient_error("cuda")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    rounded = gpu.gradient_error("cuda")
    gpu.use_float32()
    assert error < gpu.TOLERANCE and gpu.proven_device() == "cuda", error
    return f"a second-order gradient differs by {error:.0e}; with TF32, by {rounded:.0e}"


def learner_agrees(name):
    """With the CPU in float64 and, in float32, to the last bit with a run that never replays."""
    kind, errors, recorded = learners()[0][name], [], 0
    for body in BODIES:
        torch.set_default_dtype(torch.float64)
        expected, found = (logits(kind, network_for(body, at)).cpu() for at in ("cpu", "cuda"))
        errors.append(float((found - expected).norm() / expected.norm()))
        assert errors[-1] < 1e-6, f"{body}: differs from the CPU by {errors[-1]:.0e}"
        torch.set_default_dtype(torch.float32)
        network = network_for(body, "cuda")
        if body == "module":
            network = replace(network, body=dropout)
        replayed = logits(kind, network)
        recorded += sum(bool(each.replay) for each in REPLAYER.kinds.values())
        gpu.forget_recordings()
        with mock.patch.object(recorded_steps, "BRANCH_AFTER", 1):
            assert torch.equal(logits(kind, network), replayed), f"{body}: branches differ"
        gpu.forget_recordings()
        REPLAYER.patience = -1
        plain, REPLAYER.patience = logits(kind, network), 1
        gpu.forget_recordings()
        assert torch.equal(replayed, plain), (
            f"{body}: replays differ by {(replayed - plain).norm()}"
        )
    return f"{len(BODIES)} bodies, {recorded} recordings, error {max(errors):.0e}"


@dataclass(frozen=True)
class Objectives:
    network: Network

    def plain(self, weights, batch):
        return self.network.loss(weights, batch)

    def reads_back(self, weights, batch):
        losses = self.plain(weights, batch)
        return losses * losses[0].item()

    def drifts(self, weights, batch):
        """Python's state is not a part of a recording."""
        return self.plain(weights, batch) * next(COUNTER)


def three_steps(objective, each=1):
    network = objective.__self__.network
    state = trainable(network.new_body(KEY) | network.new_head(KEY, WAYS, "random"))
    for step in range(3):
        state = descend(objective, state, 0.01, batch(network, KEY / step, each)).trainable
    return next(reversed(REPLAYER.kinds.values()))


def faulty_recordings_are_not_used():
    objectives = Objectives(network_for("conv", "cuda"))
    for objective in (objectives.reads_back, objectives.drifts):
        with warnings.catch_warnings(record=True, action="always") as told:
            assert three_steps(objective).replay is None
        assert any("without a recording" in str(each.message) for each in told)
    assert three_steps(objectives.plain).replay
    return "a read-back and a wrong replay both warn, and take the plain path"


def branches_change_no_bit():
    """Over enough steps for a race between streams to show."""
    network = replace(network_for("module", "cuda"), body=dropout)
    learner, states, recordings = small(MAML, network), [], []
    for after in (-1, 2):
        gpu.forget_recordings()
        state, used = learner.init(KEY), set()
        with mock.patch.object(recorded_steps, "BRANCH_AFTER", after):
            for key in (KEY / step for step in range(300)):
                drawn = Episodes(batch(network, key / 0, 2), batch(network, key / 1, 2))
                with seeded(key):
                    state, _ = learner.learn(state, drawn, key)
                used |= {each.replay for each in REPLAYER.kinds.values() if each.replay}
        states.append(state["weights"])
        recordings.append(len(used))
    assert recordings == [1, 2], recordings
    torch.testing.assert_close(*states, rtol=0, atol=0)
    return "300 second-order steps of a module with dropout"


def evicted_recordings_are_freed():
    gc.disable()
    for each in range(1, 2 * recorded_steps.KEPT):
        three_steps(Objectives(network_for("adapter", "cuda")).plain, each)
    alive = len(REPLAYER.record.graphs)
    gc.enable()
    assert alive == recorded_steps.KEPT, alive
    return f"{alive} of {each} are alive"


def a_recording_outlives_another():
    def long_sum(rows):  # cuBLAS cuts it into parts, which it keeps in a workspace
        return [rows.T @ rows]

    rows = torch.randn(2**18, 64, device="cuda")
    kept, other = (REPLAYER.record(long_sum, [rows.clone()]) for _ in range(2))
    expected = kept(rows)[0]
    del other
    torch.cuda.empty_cache()
    assert torch.equal(kept(rows)[0], expected)
    return "it uses no memory that was freed with the other"


def data_may_stay_on_the_host():
    pool = KEY.generator().integers(256, size=(500, 84, 84, 3), dtype="u1")
    task = Task(HostPool(pool, torch.device("cuda")), np.arange(500), np.arange(500) % WAYS, WAYS)
    draws = [(KEY / n).generator().choice(500, 100) for n in range(50)]
    found = [task.take(positions).inputs for positions in draws]  # none waits for its copy
    on_card = replace(task, pool=torch.from_numpy(pool).cuda())
    assert all(torch.equal(x, on_card.take(at).inputs) for x, at in zip(found, draws, strict=True))
    return "the same batches"


def large_step(kind, tasks, steps=3):
    network = Network((84, 84, 3), width=64, device="cuda")
    learner, parts = small(kind, network), [batch(network, KEY / n, 8) for n in range(2)]
    parts = [type(x)(*(y.repeat_interleave(tasks // 2, 0) for y in x)) for x in parts]
    drawn = Episodes(*parts, torch.arange(WAYS, device="cuda").repeat(tasks, 1))
    state = learner.init(KEY)
    for _ in range(steps):
        state, metrics = gpu.with_room(lambda state=state: learner.learn(state, drawn, KEY))
    return float(metrics["loss"])


def a_full_card_takes_smaller_pieces():
    said = []
    for kind, tolerance in ((MAML, 1e-2), (Finetune, 0.2)):  # many tasks, and one that is cut
        torch.cuda.reset_peak_memory_stats()
        whole, peak = large_step(kind, 8), torch.cuda.max_memory_allocated()
        gpu.forget_recordings()
        torch.cuda.set_per_process_memory_fraction(peak / 2 / torch.cuda.mem_get_info()[1])
        with warnings.catch_warnings(record=True, action="always") as told:
            cut = large_step(kind, 8)
        assert told and all("out of memory" in str(each.message) for each in told), told[-1].message
        assert abs(cut - whole) < tolerance * whole, (cut, whole)
        said.append(f"{kind.__name__} in half of {peak / 2**30:.1f} GiB")
        torch.cuda.set_per_process_memory_fraction(1.0)
        room.positions = GPU_POSITIONS
        gpu.forget_recordings()
    return "; ".join(said)


def timed_steps(start=None, results=None):
    """Seconds on the clock, and those that the steps are charged."""
    gpu.proven_device()
    network = Network((84, 84, 3), width=32, device="cuda")
    learner = small(MAML, network)
    drawn = Episodes(batch(network, KEY, 8), batch(network, KEY / 1, 8))
    state = learner.init(KEY)
    for step in range(-3, 100):
        if step == 0:
            torch.cuda.synchronize()
            start and start.wait(120)
            started, waited = time.perf_counter(), turns.seconds_waited
        state, _ = learner.learn(state, drawn, KEY)
    torch.cuda.synchronize()
    wall = time.perf_counter() - started
    found = wall, wall - (turns.seconds_waited - waited)
    return results.put(found) if results else found


def neighbours_are_not_charged():
    alone, spawn = timed_steps()[1], multiprocessing.get_context("spawn")
    start, results = spawn.Barrier(4), spawn.Queue()
    for _ in range(4):
        spawn.Process(target=timed_steps, args=(start, results), daemon=True).start()
    wall, charged = np.mean([results.get(timeout=180) for _ in range(4)], 0) / alone
    assert charged < 1.5 < wall, (charged, wall)
    return f"four trials each take {wall:.1f} times as long, and are charged {charged:.2f}"


SHARING = [
    float32_is_the_cpus,
    faulty_recordings_are_not_used,
    evicted_recordings_are_freed,
    a_recording_outlives_another,
    data_may_stay_on_the_host,
    a_full_card_takes_smaller_pieces,
]
ALONE = [branches_change_no_bit, neighbours_are_not_charged]

"""The rules of a fair experiment that the trial loop enforces."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_problems import last_update, outcome, stream_data, toy_data, toy_spec

from metatrail.algorithms.core import Batch, Task
from metatrail.orchestrator.search.plan import changed
from metatrail.orchestrator.trial import loop
from metatrail.orchestrator.trial.scoring import least_squares

KINDS = [("ftml", "online"), ("maml", "few_shot")]


def with_test_classes_mixed_up(data):
    """The same training and validation data; the test images keep their rows but change class."""
    tests = [each.test for each in data.classes if each.test]
    dealt = iter(np.random.default_rng(0).permutation(np.ravel(tests)).reshape(len(tests), -1))
    classes = [
        each._replace(test=list(next(dealt))) if each.test else each for each in data.classes
    ]
    return replace(data, classes=classes)


@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_test_data_cannot_reach_a_search(name, kind):
    data, spec = toy_data(kind), toy_spec(name)
    blanked = data.inputs.copy()
    blanked[[row for each in data.classes for row in each.test]] = 0
    other = replace(with_test_classes_mixed_up(data), inputs=blanked)
    assert outcome(last_update(spec, data).progress) == outcome(last_update(spec, other).progress)


@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_test_labels_change_the_score_and_nothing_that_is_learned(name, kind):
    data, spec = toy_data(kind), toy_spec(name, phase="final", seed=1)
    true, mixed = last_update(spec, data), last_update(spec, with_test_classes_mixed_up(data))
    states = [loop.restore(each.checkpoint, "cpu")[0] for each in (true, mixed)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert [r.chosen for r in true.progress.results] == [r.chosen for r in mixed.progress.results]
    assert [r.values for r in true.progress.results] != [r.values for r in mixed.progress.results]


def lessons_of(monkeypatch, spec):
    """Everything that the trial loop hands a learner to learn from and to predict on."""
    seen = []

    def spy(spec, network, source):
        built = build(spec, network, source)
        learn, adapt = type(built).learn, type(built).adapt

        def learning(self, state, lesson, key):
            newest = lesson[-1] if spec.kind == "online" else lesson.support
            seen.append(newest.rows.tobytes() if isinstance(newest, Task) else newest.inputs.sum())
            return learn(self, state, lesson, key)

        def adapting(self, state, examples, key):
            predict = adapt(self, state, examples, key)
            return lambda inputs: (seen.append(inputs.sum()), predict(inputs))[1]

        patch.setattr(type(built), "learn", learning)
        patch.setattr(type(built), "adapt", adapting)
        return built

    build = loop.build_learner
    with monkeypatch.context() as patch:
        patch.setattr(loop, "build_learner", spy)
        last_update(spec)
    return seen


@pytest.mark.parametrize("names", [("osml", "ft"), ("hml", "protonet")])
def test_one_seed_gives_every_learner_the_same_tasks_and_images(monkeypatch, names):
    first, second = (lessons_of(monkeypatch, toy_spec(name)) for name in names)
    assert first == second
    assert lessons_of(monkeypatch, toy_spec(names[1], seed=1)) != second


def test_cost_counts_the_gradients_of_the_protocol_alone():
    data = stream_data(shared_labels=True)
    nt, ftml = (last_update(toy_spec(n, data=data, phase="final"), data) for n in ("nt", "ftml"))
    assert nt.progress.gradients == 5 * 6  # tasks x fine-tune steps; not its variant's too
    assert ftml.progress.gradients == 5 * (6 + 2 * 4 * 2)  # + meta-steps x tasks x (inner + outer)
    assert 0 < nt.progress.seconds < nt.progress.wall_seconds


def test_sample_efficiency_leaves_the_stream_alone_and_marks_misses():
    spec = toy_spec("ftml", "learner.ftml.beta5=0.03", phase="final")
    laddered = changed(spec, training=spec.training.model_copy(update={"sample_ladder": [3, 18]}))
    plain, measured = (last_update(each).progress for each in (spec, laddered))
    assert outcome(plain)["curve"] == outcome(measured)["curve"]
    found = {each.metric: each.values for each in measured.results}
    assert {*found["samples_to_90"]} & {3, 18}
    columns = (found[metric] for metric in ("accuracy", "samples_to_90", "missed_90"))
    for accuracy, samples, missed in zip(*columns, strict=True):
        assert missed == (100 if samples == 36 and accuracy < 90 else 0)


def test_the_least_squares_bound_is_exact_with_enough_points():
    x, w = torch.randn(2, 30, 10), torch.randn(2, 10, 5)
    fitted = least_squares(Batch(x[:, :20], x[:, :20] @ w + 3), x[:, 20:])
    torch.testing.assert_close(fitted, x[:, 20:] @ w + 3, atol=1e-3, rtol=1e-3)

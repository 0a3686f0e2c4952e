"""The search and its bookkeeping, with a stand-in trial loop whose scores are known."""

import itertools
import math
import os

import numpy as np
import pytest
from toy_problems import drive, toy_config, toy_data, toy_plan, toy_survey

from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.preflight import checks
from metatrail.orchestrator.search import searchers
from metatrail.orchestrator.search.halving import Halving
from metatrail.orchestrator.storage.schema import Point, Progress
from metatrail.orchestrator.trial.messages import Update

BEST_RATE = 0.02


def scripted(job, data):
    """Scores fall with the distance of beta5 from the best rate. A checkpoint is its step."""
    spec = job.spec
    score = -abs(math.log(spec.learner.options["beta5"] / BEST_RATE))
    for step in range(int(job.checkpoint or 0) + 1, spec.steps + 1):
        curve = [Point(step=n, time_ms=step, score=score, metrics={}) for n in range(1, step + 1)]
        done = step == spec.steps
        progress = Progress(step=step, curve=curve, outcome="done" if done else None)
        progress.pathways = [[0, 0], [1, 0], [1, 2]]
        keeps = not done or spec.phase == "final"
        yield Update(step, score, progress, b"%d" % step if keeps else None)


def run(folder, *overrides, learners=("nt",), loop=scripted, **driving):
    plan, data = toy_plan(folder, learners, *overrides)
    return plan, drive(plan, data, loop=loop, **driving)


def picture(plan):
    """The stored sweep, and how far each of its trials came."""
    store = plan.queue.store
    trials = [store.trial(each) for each in store.trial_ids()]
    return store.sweep().experiments, [(t.id, t.status, t.progress.step) for t in trials]


def rates(plan, name="beta5"):
    return [plan.queue.entries[t].spec.learner.options[name] for t in plan.studies[0].study.search]


def test_the_best_rate_wins_and_runs_on_fresh_seeds(tmp_path):
    plan, _ = run(tmp_path)
    study, entries = plan.studies[0], plan.queue.entries
    best = min(rates(plan), key=lambda rate: abs(math.log(rate / BEST_RATE)))
    assert entries[study.study.winner].spec.learner.options["beta5"] == best
    assert [(e.spec.seed, e.spec.learner.options["beta5"]) for e in study.finals] == [
        (seed, best) for seed in (1, 2, 3)
    ]
    assert {entries[each].spec.seed for each in study.study.search} == {0}
    statuses = [entries[each].trial.status for each in study.study.search]
    assert statuses[0] == "done"
    assert statuses.count("stopped") >= 3


def test_the_search_opens_with_the_defaults_and_the_papers_values(tmp_path):
    plan, _ = toy_plan(tmp_path, ["osml"])
    learner = plan.studies[0].learner
    first, second = (plan.queue.entries[t].spec.learner for t in plan.studies[0].study.search[:2])
    assert first.options == learner.spec.options
    assert second.options.items() >= learner.paper.items()


@pytest.mark.parametrize("method", ["climb", "sobol", "grid", "optuna"])
def test_neither_workers_nor_interruptions_change_a_sweep(tmp_path, method):
    settings = [f"search={method}", "search.trials=12", "search.points=11"]
    expected = picture(run(tmp_path / "alone", *settings)[0])
    assert len(expected[0][0].studies[0].search) == 12
    for seed in range(3):
        random, folder = np.random.default_rng(seed), tmp_path / str(seed)
        for stop_after in (*random.integers(1, 15, 2), None):
            driving = {"workers": random.integers(1, 6), "random": random, "stop_after": stop_after}
            plan, _ = run(folder, *settings, **driving)
        assert picture(plan) == expected


def searched(learner, search, score):
    """The options that a search tries, when each gets `score(options)` at once."""
    tried, batch = [], searchers.up_front(learner, search)
    while batch:
        tried += [(options, score(options)) for options in batch]
        batch = searchers.following(learner, search, tried) if search.method == "climb" else []
    return tried


def ftml_search(*overrides):
    experiment = toy_config(["ftml"], *overrides).experiments[0]
    return experiment.learners[0], experiment.search


def test_climbing_comes_nearer_to_the_best_rates_than_points_spread_over_the_space():
    random, found = np.random.default_rng(0), {"climb": [], "sobol": []}
    searches = {method: ftml_search(f"search={method}") for method in found}
    learner = searches["climb"][0]
    for _ in range(50):
        best = {name: learner.spec.options[name] * random.lognormal() for name in learner.space}

        def score(options, best=best):
            return -sum(math.log(options[name] / best[name]) ** 2 for name in best)

        for method, scores in found.items():
            tried = searched(*searches[method], score)
            assert len(tried) == 8
            scores.append(max(score for _, score in tried))
    assert np.mean(found["climb"]) > 0.6 * np.mean(found["sobol"])


@pytest.mark.parametrize("score", [lambda options: -math.inf, lambda options: options["beta3"]])
def test_a_long_climb_spends_its_whole_budget_on_distinct_trials_within_the_bounds(score):
    listed = "learner.ftml.space.inner_steps.values=[1,2,3]"
    learner, search = ftml_search("search.trials=60", listed)
    tried = [options for options, _ in searched(learner, search, score)]
    assert len({frozenset(options.items()) for options in tried}) == len(tried) == 60
    assert all(x | searchers.inside(x, x, learner.space) == x for x in tried)
    fewer = searched(learner, search.model_copy(update={"trials": 23}), score)
    assert [options for options, _ in fewer] == tried[:23]


def test_the_second_best_of_three_goes_on():
    halving, scores = Halving([1, 2], keep=0.5), {"a": 53.9, "b": 11.1, "c": 48.7, "d": 35.8}
    for trial in scores:
        halving.enter(trial)
    decisions = halving.judge(lambda trial, step: scores[trial] if step == 1 else None)
    assert dict(decisions) == {"a": 2, "b": None, "c": 2, "d": None}


def test_more_trials_seeds_and_learners_run_only_what_is_new(tmp_path):
    _, first = run(tmp_path, "search.trials=6", "seeds=1")
    assert run(tmp_path, "search.trials=6", "seeds=1")[1] == []
    plan, second = run(tmp_path, "search.trials=8", "seeds=2", learners=["nt", "ft"])
    assert not set(first) & set(second)
    assert set(second) & set(plan.studies[0].study.search) == set(plan.studies[0].study.search[6:])


def test_changed_bounds_take_effect(tmp_path):
    run(tmp_path)
    plan, _ = run(tmp_path, "learner.nt.space.beta5.low=0.1", "learner.nt.space.beta5.high=0.2")
    assert len(rates(plan)) == 8
    assert all(0.1 <= rate <= 0.2 for rate in rates(plan))


def test_one_trial_means_no_search(tmp_path):
    plan, started = run(tmp_path, "search.trials=1")
    assert started == plan.studies[0].study.finals
    assert plan.studies[0].finals[0].spec.learner == plan.studies[0].learner.spec


def test_every_learner_gets_the_same_search_budget_data_and_fine_tune(tmp_path):
    plan, _ = run(tmp_path, learners=["osml", "ftml", "nt", "ft"])
    terms = [
        (len(p.study.search), p.halving.rungs, p.spec.data, p.spec.training, p.spec.network)
        for p in plan.studies
    ]
    assert terms == [terms[0]] * 4


def test_a_large_form_is_sized_from_the_final_graph(tmp_path):
    plan, _ = run(tmp_path, "search.trials=1", learners=["nt_large"])
    assert [entry.spec.network.blocks for entry in plan.studies[1].finals] == [[2, 3]] * 3


def test_checkpoints_are_bounded_and_those_of_the_search_are_pruned(tmp_path):
    plan, data = toy_plan(tmp_path, ["nt"], "search.trials=10")
    drive(plan, data, workers=10, random=np.random.default_rng(0), stop_after=25, loop=scripted)
    for folder in tmp_path.glob("trials/*"):
        assert len(list(folder.glob("*.safetensors"))) <= 2
    plan, _ = run(tmp_path, "search.trials=10")
    kept = [path.parent.name for path in tmp_path.glob("trials/*/*.safetensors")]
    assert sorted(kept) == sorted(plan.studies[0].study.finals)


def test_a_cut_off_checkpoint_falls_back_to_the_one_before_and_keeps_its_points(tmp_path):
    plan, (trial_id,) = run(tmp_path, "search.trials=1", "seeds=1", stop_after=3)
    trial = plan.queue.entries[trial_id].trial
    (tmp_path / "trials" / trial_id / trial.checkpoints[0].file).write_bytes(b"")
    assert plan.queue.store.checkpoint(trial) == b"2"
    plan, _ = run(tmp_path, "search.trials=1", "seeds=1")
    assert [point.time_ms for point in plan.queue.entries[trial_id].progress.curve] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_damaged_last_checkpoint_of_the_exported_run_is_made_again(tmp_path):
    plan, _ = run(tmp_path, "search.trials=1")
    first = plan.studies[0].study.finals[0]
    next(tmp_path.glob(f"trials/{first}/*.safetensors")).write_bytes(b"cut")
    plan, started = run(tmp_path, "search.trials=1")
    assert started == [first]
    assert plan.queue.store.checkpoint(plan.queue.entries[first].trial) == b"5"


@pytest.mark.parametrize("leaves_in_order", [False, True], ids=["killed", "interrupted"])
def test_a_stop_in_the_middle_of_any_write_changes_nothing(tmp_path, monkeypatch, leaves_in_order):
    settings = ["search.trials=3", "seeds=1"]
    monkeypatch.setattr(os, "fsync", lambda file: None)
    expected = picture(run(tmp_path / "unbroken", *settings)[0])
    for last in itertools.count():
        plan, data = toy_plan(tmp_path / str(last), ["nt"], *settings)
        writes = itertools.count()

        def cut_short(file, last=last, writes=writes):
            if next(writes) == last:
                os.ftruncate(file, 1)
                raise KeyboardInterrupt

        monkeypatch.setattr(os, "fsync", cut_short)
        try:
            drive(plan, data, loop=scripted)
            break
        except KeyboardInterrupt:
            if leaves_in_order:
                plan.queue.pause_all()
        resumed, _ = run(tmp_path / str(last), *settings)
        assert picture(resumed) == expected
        assert resumed.queue.store.checkpoint(resumed.studies[0].finals[0].trial) == b"5"
    assert last > 20


def failing(when):
    def loop(job, data):
        if when(job.spec):
            yield Update(0, error="RuntimeError: no luck\n\nTraceback ...")
        yield from scripted(job, data)

    return loop


def test_a_failing_trial_is_retried_then_reported_while_the_others_go_on(tmp_path):
    loop = failing(lambda spec: spec.learner.name == "ft")
    plan, started = run(tmp_path, "search.trials=2", learners=["ft", "nt"], loop=loop)
    ft, nt = (each.study for each in plan.studies)
    assert [started.count(each) for each in ft.search] == [3, 3]
    assert ft.problem.endswith("failed: RuntimeError: no luck")
    assert plan.queue.store.trial(ft.search[0]).status == "failed"
    assert (len(nt.finals), nt.problem) == (3, "")
    mended, _ = run(tmp_path, "search.trials=2", learners=["ft", "nt"])
    unbroken, _ = run(tmp_path / "other", "search.trials=2", learners=["ft", "nt"])
    assert picture(mended) == picture(unbroken)


def test_a_lost_seed_leaves_no_result_rather_than_a_lucky_mean(tmp_path):
    plan, _ = run(tmp_path, "search.trials=1", loop=failing(lambda spec: spec.seed == 2))
    assert "seed 2 failed" in plan.studies[0].study.problem


@pytest.mark.parametrize("values", ["[1e30,0.01]", "[0.01,1e30]"])
def test_a_diverged_trial_never_wins(tmp_path, values):
    plan, data = toy_plan(tmp_path, ["nt"], "seeds=1", f"learner.nt.space.beta5.values={values}")
    drive(plan, data)
    statuses = [plan.queue.entries[each].trial.status for each in plan.studies[0].study.search]
    assert dict(zip(rates(plan), statuses, strict=True)) == {1e30: "diverged", 0.01: "done"}
    assert plan.studies[0].finals[0].spec.learner.options["beta5"] == 0.01


def test_if_all_diverge_there_is_no_result(tmp_path):
    plan, data = toy_plan(tmp_path, ["maml"], "learner.maml.space.beta.values=[1e30,1e31]")
    drive(plan, data)
    assert plan.studies[0].study.problem.endswith("diverged")
    assert plan.studies[0].study.finals == []


def test_the_ladder_always_carries_the_best_trial_to_the_end():
    for seed in range(100):
        scores = np.random.default_rng(seed).normal(size=seed % 20 + 1)
        ladder = Halving([1, 2, 4], keep=0.5)
        for n in range(len(scores)):
            ladder.enter(str(n))
        list(ladder.judge(lambda trial, step, scores=scores: scores[int(trial)]))
        assert ladder.settled
        assert ladder.winner == str(scores.argmax())


@pytest.mark.parametrize("choice", ["stop", "keep", "redo"])
def test_changed_code_is_never_mixed_in_silently(tmp_path, choice):
    plan, _ = run(tmp_path, "search.trials=1", learners=["nt", "ft"])
    store, old = plan.queue.store, plan.studies[0].study.finals
    for trial in map(store.trial, old):
        trial.code = "older"
        store.save_trial(trial)

    def settle(choice):
        config = toy_config(["nt", "ft"], f"on_code_change={choice}")
        surveys = {"folder_stream": toy_survey(config.experiments[0], toy_data("online"))}
        return checks.settle_code_changes(config, surveys, store)

    if choice == "stop":
        with pytest.raises(Refusal, match=r"3 stored trials ran \(nt\)"):
            settle(choice)
        return
    for trial in settle(choice):
        store.set_aside(trial)
    settle("stop")  # asks only once
    _, started = run(tmp_path, "search.trials=1", learners=["nt", "ft"])
    assert started == (old if choice == "redo" else [])
    assert len(list(tmp_path.glob("replaced/*"))) == len(started)

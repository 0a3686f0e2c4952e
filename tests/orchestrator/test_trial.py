import pytest
from toy_problems import last_update, toy_plan, toy_spec

from metatrail.datasets import catalog
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.search.plan import changed, first_spec


@pytest.mark.parametrize(("scale", "outcome"), [(0.5, "done"), (1e10, "diverged")])
def test_an_error_that_explodes_but_stays_finite_has_diverged(scale, outcome, tmp_path):
    settings = ["experiment=regression", "budget=smoke", "learners=[maml]"]
    settings += ["learner.maml.test_steps=1", f"learner.maml.test_scale={scale}"]
    (experiment,) = loading.load(settings).experiments
    survey = catalog.survey(experiment.data, "few_shot", None, None, tmp_path)
    spec = first_spec(experiment, experiment.learners[0], survey)
    assert last_update(spec, catalog.load(survey, tmp_path)).progress.outcome == outcome


def test_a_cooldown_changes_the_score_at_its_rung_and_nothing_after_it():
    spec = toy_spec("protonet", "training.steps=8", "training.validation_episodes=20")
    plain = last_update(spec).progress
    cooled = last_update(changed(spec, cooldowns={2: 30})).progress
    assert cooled.score_at(2) > plain.score_at(2) + 5
    assert [point.score for point in cooled.curve[2:]] == [point.score for point in plain.curve[2:]]


@pytest.mark.parametrize(
    ("setting", "cooldowns"),
    [("search=climb", {16: 4, 32: 4}), ("search=sobol", {}), ("training.schedule=constant", {})],
)
def test_only_annealed_trials_of_a_search_cool_down(setting, cooldowns, tmp_path):
    plan, _ = toy_plan(tmp_path, ["protonet"], "training.steps=64", setting)
    assert [entry.spec.cooldowns for entry in plan.queue.entries.values()][:2] == [cooldowns] * 2

from dataclasses import replace

import pytest
import torch
from toy_problems import last_update, toy_data, toy_plan, toy_spec

from metatrail.datasets import catalog
from metatrail.datasets.sampling.episodes import sampler
from metatrail.datasets.specs import Shape
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.search.plan import changed, first_spec
from metatrail.orchestrator.trial.fixed_features import FixedFeatures
from metatrail.orchestrator.trial.loop import restore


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


def final_state(learner, *settings, data=None):
    spec = toy_spec(learner, "network.running_statistics=true", *settings, phase="final", seed=1)
    return restore(last_update(spec, data).checkpoint, "cpu")[0]


@pytest.mark.parametrize("learner", ["protonet", "hml_plus"])
def test_stored_statistics_are_of_training_images_as_they_are(learner):
    """Weights that cannot move leave the images as all that could differ."""
    still, data = f"learner.{learner}.beta=0", toy_data("few_shot")
    blanked = data.inputs.copy()
    blanked[[row for each in data.classes for row in (*each.validation, *each.test)]] = 0
    expected = final_state(learner, still, "network.jitter=0")["statistics"]
    found = final_state(learner, still, "network.jitter=0.3", data=replace(data, inputs=blanked))
    torch.testing.assert_close(found["statistics"], expected)


def test_a_learner_that_takes_steps_at_test_time_keeps_the_support_s_statistics():
    assert "statistics" not in final_state("maml")


@pytest.mark.parametrize("learner", ["protonet", "hml_plus"])
@pytest.mark.parametrize("setting", ["network.members=2", "network.transductive=true"])
def test_embedding_each_image_once_changes_no_score(learner, setting, monkeypatch):
    settings = ["network.running_statistics=true", "network.views=2", "training.test_episodes=40"]
    data = toy_data("few_shot")
    spec = toy_spec(learner, *settings, setting, phase="final", seed=1)
    embedded, embed = [], FixedFeatures.embedded
    monkeypatch.setattr(FixedFeatures, "embedded", lambda *x: embedded.append(x[2]) or embed(*x))
    once = last_update(spec, data).progress
    assert embedded.count("test") == ("members" in setting)
    monkeypatch.setattr(FixedFeatures, "pays", lambda *_: False)
    each_time = last_update(spec, data).progress
    assert once.results == each_time.results and len(set(once.results[0].values)) > 3
    assert [x.score for x in once.curve] == [x.score for x in each_time.curve]


@pytest.mark.parametrize(("episodes", "share"), [(2, 1), (10, (60 + 80) / 270), (100, 80 / 2700)])
def test_an_estimate_counts_the_80_test_images_once(episodes, share):
    spec, shapes = toy_spec("protonet"), [Shape(2, 1), Shape(7, 1)]  # of 6 and 21 images
    fixed = FixedFeatures(None, {"statistics": {"features.mean": torch.zeros(4)}})
    source = sampler(toy_data("few_shot"), spec.data.spec, "cpu")
    assert fixed.share_embedded(source, shapes, episodes) == share

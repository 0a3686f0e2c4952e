import pytest
from toy_problems import last_update

from metatrail.datasets import catalog
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.search.plan import first_spec


@pytest.mark.parametrize(("scale", "outcome"), [(0.5, "done"), (1e10, "diverged")])
def test_an_error_that_explodes_but_stays_finite_has_diverged(scale, outcome, tmp_path):
    settings = ["experiment=regression", "budget=smoke", "learners=[maml]"]
    settings += ["learner.maml.test_steps=1", f"learner.maml.test_scale={scale}"]
    (experiment,) = loading.load(settings).experiments
    survey = catalog.survey(experiment.data, "few_shot", None, None, tmp_path)
    spec = first_spec(experiment, experiment.learners[0], survey)
    assert last_update(spec, catalog.load(survey, tmp_path)).progress.outcome == outcome

"""The learner that the manual shows, run from the manual's own text."""

import re
from pathlib import Path

import pytest
import torch
from toy_problems import drive, last_update, toy_plan, toy_spec, toy_survey

from metatrail.algorithms.core import Batch
from metatrail.orchestrator import api
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models.export import exported

MANUAL = Path(__file__).parents[2] / "docs" / "own-learner.md"
REPTILE, ANIL = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "reptile.py").write_text(REPTILE)
    return tmp_path / "reptile.py"


def test_it_is_searched_resumed_and_exported_and_it_learns(file, tmp_path):
    settings = ["search.trials=3", "seeds=1", "training.steps=64", "training.meta_batch=4"]
    settings += ["data.test_ways=[5]", "training.validation_episodes=30"]
    plan, data = toy_plan(tmp_path / "out", [str(file)], *settings)
    drive(plan, data, stop_after=2)
    plan, data = toy_plan(tmp_path / "out", [str(file)], *settings)
    drive(plan, data)
    (study,) = plan.studies
    assert len(study.study.search) == 3
    assert str(tmp_path) not in study.spec.model_dump_json()
    curve = study.finals[0].progress.curve
    assert curve[-1].score > curve[0].score + 5

    exported(study, study.finals[0], toy_survey(study.experiment, data), data).save(tmp_path / "m")
    file.unlink()
    with pytest.raises(Refusal, match="--trust-code"):
        api.load(tmp_path / "m")
    images = torch.from_numpy(data.inputs[None, :32:8]) / 255
    predict = api.load(tmp_path / "m", trust_code=True).fit(Batch(images, torch.eye(4)[None]))
    assert predict(images).argmax(-1).tolist() == [[0, 1, 2, 3]]


def test_the_second_order_example_learns_and_its_order_matters(tmp_path):
    curves = []
    for source in (ANIL, ANIL.replace("second_order=True", "second_order=False")):
        (file := tmp_path / "anil.py").write_text(source)
        spec = toy_spec(str(file), "training.steps=64", "training.validation_episodes=20")
        curves.append([point.score for point in last_update(spec, source=source).progress.curve])
    assert curves[0][-1] > curves[0][0] + 5
    assert curves[0] != curves[1]


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('"epsilon": {"low"', '"epsilom": {"low"', "Did you mean epsilon?"),
        ('["epsilon"]', '["beta"]', "has no option beta"),
        ("def adapt(", "def predict(", "with init, learn and adapt"),
        ("alpha: Rate = 0.3", "alpha: Rate", "give alpha a default"),
        ("import torch", "import torhc", "No module named 'torhc'"),
    ],
)
def test_mistakes_in_the_file_are_named(file, old, new, says):
    file.write_text(REPTILE.replace(old, new))
    with pytest.raises(Refusal) as refusal:
        loading.load(["experiment=omniglot", f"learners=[{file}]"])
    assert says in str(refusal.value)


@pytest.mark.parametrize("experiment", ["regression", "omniglot", "folder_few_shot"])
def test_an_experiments_settings_for_all_pass_over_options_that_it_lacks(file, experiment):
    file.write_text(REPTILE.replace("alpha", "step"))
    (found,) = loading.load([f"experiment={experiment}", f"learners=[{file}]"]).experiments
    assert set(found.learners[0].space) == {"step", "epsilon"}


PLAIN = """
from dataclasses import dataclass
import torch
from torch.autograd import grad
from metatrail.algorithms.networks import Network
from metatrail.algorithms.networks import per_task

@dataclass(frozen=True)
class Plain:
    network: Network

    def init(self, key):
        return self.network.new_body(key) | self.network.new_head(key, 3)

    def learn(self, state, episodes, key):
        weights = {{name: value.clone().requires_grad_() for name, value in state.items()}}
        loss = self.network.loss(per_task(weights, 2), episodes.query).sum()
        {step}
        return state, {{}}

    def adapt(self, state, support, key):
        return lambda inputs: torch.zeros(*inputs.shape[:2], support.outputs)
"""


@pytest.mark.parametrize(
    ("step", "each"),
    [
        ("loss.backward()", 2),
        ("grad(loss, list(weights.values()))", 2),
        ("torch.func.grad(torch.sum)(torch.ones(1))", 1),
        ("pass", 0),
    ],
)
def test_plain_autograd_is_counted(file, step, each):
    file.write_text(source := PLAIN.format(step=step))
    assert last_update(toy_spec(str(file)), source=source).progress.gradients == 4 * each


def test_the_engines_passes_are_counted_once(file):
    progress = last_update(toy_spec(str(file)), source=REPTILE).progress
    assert progress.gradients == 4 * 2 * 3  # steps x tasks x inner steps


def test_an_online_learner_with_an_adapt_of_its_own_is_scored_on_arrival_alone(file):
    file.write_text(
        source := """
from dataclasses import dataclass
from metatrail.algorithms.online.nt import NT

@dataclass(frozen=True)
class Mine(NT):
    beta5: float = 0.01

    def adapt(self, state, task, key):
        return super().adapt(state, task.first(6), key)
"""
    )
    progress = last_update(toy_spec(str(file), phase="final"), source=source).progress
    assert [result.metric for result in progress.results] == ["accuracy"]

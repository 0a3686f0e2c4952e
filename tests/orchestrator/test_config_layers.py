"""Where a value comes from, and experiments in the user's own files."""

import pkgutil
import re
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

from metatrail.orchestrator.cli.main import main
from metatrail.orchestrator.config import learners
from metatrail.orchestrator.config.layers import choices
from metatrail.orchestrator.config.loading import load
from metatrail.orchestrator.errors import Refusal

MANUAL = Path(__file__).parents[2] / "docs" / "configuration.md"


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["config", *arguments])
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_each_value_is_printed_with_its_source(capsys, tmp_path):
    (file := tmp_path / "mine.yaml").write_text("seeds: 5\nlearner: {all: {beta: 0.002}}")
    settings = ["experiment=omniglot", "learners=[fomaml,hml_plus]", "budget=paper", "ways=10"]
    lines = printed(capsys, *settings, f"config={file}", "tracking_uri=https://me:secret@host")
    assert "recipe/modern (for every learner, as hml_plus asks; recipe=plain declines)" in lines[0]
    for line in [
        "network.running_statistics=false default",
        "network.smoothing=0.0 config",
        "learner.fomaml.alpha=0.03 learner/maml",
        "learner.fomaml.second_order=false learner/fomaml",
        "learner.hml_plus.against=images experiment/omniglot",
        "network.depth=4 recipe/modern when kind=few_shot",
        "network.jitter=0.25 recipe/modern when experiment=omniglot",
        "training.meta_batch=32 budget/paper when experiment=omniglot",
        f"learner.fomaml.beta=0.002 {file}",
        "data.ways=10 command line",
        "tracking_uri=https://host command line",
    ]:
        assert line in lines
    assert not [line for line in lines if "space.beta" in line]  # the user has fixed it


def test_a_change_of_defaults_with_few_samples_is_announced():
    said = [load(["experiment=rainbow_mnist", f"samples={n}"]).experiments[0] for n in (120, 121)]
    assert ["when samples<=120" in each.description for each in said] == [True, False]


@pytest.mark.parametrize("name", choices("learner"))
def test_a_default_has_one_home_and_lies_within_its_bounds(name):
    content = learners.defaults(name)
    owner = next(layer.values for layer in learners.files_of(name) if "_target_" in layer.values)
    in_class = fields(pkgutil.resolve_name(content["_target_"]))
    assert not {field.name for field in in_class if field.default is not MISSING} & owner.keys()
    experiment = "rainbow_mnist" if content["kind"] == "online" else "omniglot"
    loaded = load([f"experiment={experiment}", f"learners=[{name}]"])
    learners.check_bounds(loaded.experiments[0].learners[-1])


def test_the_manuals_experiment_file(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    file = tmp_path / "wide.yaml"
    file.write_text(re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    loaded = load([f"experiment={file}", "ways=10"])
    (found,) = loaded.experiments
    assert (loaded.out, loaded.running.data_root) == ("runs/wide", "/data")
    assert (found.name, found.data.source, found.data.test_ways) == ("wide", "omniglot", [10, 50])
    assert (found.training.steps, found.network.jitter) == (2000, 0.25)  # the file beats the recipe
    assert found.learners[0].spec.options["sharpness"] == 0.01
    assert load([f"experiment={file}", "budget=smoke"]).experiments[0].training.steps == 4

    (child := tmp_path / "child.yml").write_text(
        "defaults: [wide, override /budget: paper, override /search: grid]\nsearch: {points: 2}"
    )
    loaded = load([f"experiment={child}"])
    assert (loaded.budget, (search := loaded.experiments[0].search).method, search.points) == (
        "paper",
        "grid",
        2,
    )
    assert loaded.experiments[0].data.test_ways == [20, 50]


@pytest.mark.parametrize("name", ["omniglot", "rainbow_mnist", "regression_short", "fine_grained"])
def test_a_copy_of_a_built_in_experiment_is_that_experiment(name, tmp_path):
    file = tmp_path / f"{name}.yaml"
    file.write_text((MANUAL.parents[1] / "configs/experiment" / file.name).read_text())
    ours, theirs = (load([f"experiment={each}"]).experiments[0] for each in (name, file))
    for part in ("name", "data", "network", "training", "search", "learners"):
        assert getattr(ours, part) == getattr(theirs, part)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("defaults: [omniglot]\ntraining: {stpes: 3}", "Did you mean training.steps?"),
        ("defaults: [omniglot]\nwhen: {budget=paper: {sedes: 1}}", "Did you mean seeds?"),
        ("defaults: [omniglot]\nwhen: {bugdet=paper: {seeds: 1}}", "Did you mean budget?"),
        ("defaults: [omniglot]\nlearner: {hml: {alpha: -1}}", "must be 0 or more"),
        ("defaults: [omniglto]", "Could not load 'experiment/omniglto'"),
        ("defaults: omniglot", "must be a list"),
        ("defaults: [demo]", "has to extend one experiment"),
        ("experiment: omniglot", "write `defaults: [omniglot]`"),
        ("seeds: 2", "has to extend one experiment"),
    ],
)
def test_mistakes_in_an_experiment_file_are_named(text, says, tmp_path):
    (file := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(Refusal, match=re.escape(says)):
        load([f"experiment={file}"])


def test_a_value_can_refer_to_another_and_a_path_stays_as_typed():
    loaded = load(["experiment=omniglot", "learner.maml.alpha=${learner.finetune.alpha}"])
    assert loaded.experiments[0].learners[1].spec.options["alpha"] == 0.01
    assert load(["experiment=omniglot", "backbone=${x}"]).experiments[0].data.backbone == "${x}"


def test_a_users_own_option_may_be_zero_and_a_parents_defaults_are_inherited(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\n"
        "from metatrail.algorithms.core import Rate\n"
        "from metatrail.algorithms.episodic.maml import MAML\n"
        "@dataclass(frozen=True)\n"
        "class Mine(MAML):\n"
        "    weight_decay: Rate = 0.01\n"
    )
    loaded = load(["experiment=omniglot", f"learners=[{file}]", "learner.mine.weight_decay=0"])
    options = loaded.experiments[0].learners[0].spec.options
    assert (options["weight_decay"], options["alpha"]) == (0, 0.03)

import shlex
import subprocess

import pytest

from metatrail.orchestrator.config import loading
from metatrail.orchestrator.config.layers import choices
from metatrail.orchestrator.config.learners import defaults
from metatrail.orchestrator.config.overrides import without_credentials
from metatrail.orchestrator.errors import Refusal


def learners(*arguments):
    experiments = loading.load(arguments).experiments
    return {each.spec.name: each for experiment in experiments for each in experiment.learners}


@pytest.mark.parametrize("name", choices("experiment"))
def test_every_experiment_composes_at_every_budget(name):
    lengths = []
    for budget in ("smoke", "quick", "paper"):
        training = loading.load([f"experiment={name}", f"budget={budget}"]).experiments[0].training
        lengths.append(getattr(training, "steps", None) or training.finetune_steps)
    assert lengths[0] < lengths[1] < lengths[2]


def test_the_documented_defaults():
    loaded = loading.load(["experiment=papers"])
    assert [each.name for each in loaded.experiments] == ["rainbow_mnist", "omniglot"]
    assert {(each.search.trials, each.seeds) for each in loaded.experiments} == {(8, 3)}
    assert (loaded.budget, str(loaded.out)) == ("quick", "runs/papers")
    assert loading.load([]).name == "demo"
    found = learners("experiment=papers")
    assert sorted(found["osml"].space) == ["beta1", "beta2", "beta3", "beta4", "beta5"]
    assert list(found["hml"].space) == ["alpha", "beta", "gamma"]


@pytest.mark.parametrize("name", choices("learner"))
def test_tuned_defaults_lie_inside_their_search_space(name):
    experiment = "rainbow_mnist" if defaults(name)["kind"] == "online" else "omniglot"
    learner = learners(f"experiment={experiment}", f"learners=[{name}]")[name]
    for rate, bounds in learner.space.items():
        assert bounds.low <= learner.spec.options[rate] <= bounds.high


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("sedes=3", "Did you mean seeds?"),
        ("+stesp=4", "Unknown key stesp"),
        ("search.trails=4", "Did you mean search.trials?"),
        ("beta1=0.1", "learner.osml.beta1"),
        ("learner.osml.bta1=0.1", "Did you mean learner.osml.beta1?"),
        ("learner.dpm.beta3=0.1", "dpm is not among the learners"),
        ("experiment=omniglto", "Did you mean omniglot?"),
        ("experiment=OMNIGLOT", "Did you mean omniglot?"),
        ("budget=fast", "Choose from: paper, quick, smoke"),
        ("learners=[osml,ftlm]", "Did you mean ftml?"),
        ("learners=[]", "names no learner"),
        ("experiment=omniglot learners=[osml]", "osml is for online experiments"),
        ("experiment=regression learners=[protonet]", "regression has no classes"),
        ("experiment=omniglot samples=60", "samples does not apply"),
        ("recipe=new", "Choose from: modern, plain"),
        ("network.views=10", "less than or equal to 9"),
        ("seeds=abc", "seeds should be a valid integer, not 'abc'"),
        ("seeds=0", "seeds should be greater than or equal to 1"),
        ("seeds=1,2", "several values"),
        ("seeds", "Expected KEY=VALUE"),
        ("seeds=", "has no value"),
        ("search.trials=1000000", "less than or equal to 10000"),
        ("gpus_per_trial=-1", "gpus_per_trial should be"),
        ("learner.osml.beta1=fast", "learner.osml.beta1 must be a number"),
        ("learner.osml.beta1=-1", "must be 0 or more"),
        ("learner.osml.beta1=nan", "must be a number"),
        ("learner.osml.beta1=inf", "must be 0 or more"),
        ("learner.osml.meta_batch=0", "must be 1 or more"),
        ("learners=[osml_plus] learner.all.sharing=2", "must be from 0 to 1"),
        ("learner.osml.space.novel.values=[old]", "one of random, copy"),
        ("seeds=${nothing}", "Cannot fill in seeds"),
        ("learner.osml.meta_steps=1.5", "must be a whole number"),
        ("learner.osml.space.beta1.low=5", "0 < low < high"),
        ("learner.osml.space.margin.low=1", "needs either low and high"),
        ("learner.osml.space.beta1.values=[a]", "must be a number"),
        ("learners=[missing.py]", "Cannot load missing.py"),
        ("config=missing.yaml", "Cannot read the config file"),
    ],
)
def test_refusals_name_the_cause(arguments, says):
    with pytest.raises(Refusal) as refusal:
        loading.load(arguments.split())
    assert says in str(refusal.value)


def test_a_config_file_is_checked_like_the_command_line_and_yields_to_it(tmp_path):
    file = tmp_path / "my settings.yaml"
    text = "\ufeffexperiment: omniglot\r\nseeds: 5\r\nlearner:\r\n  hml: {alpha: 1e-2}\r\n"
    file.write_text(text, "utf-8")
    assert learners(f"config={file}")["hml"].spec.options["alpha"] == 0.01
    assert loading.load(["seeds=2", f"config={file}"]).experiments[0].seeds == 2
    file.write_text("search: {trails: 3}")
    with pytest.raises(Refusal, match=r"search\.trials"):
        loading.load([f"config={file}"])
    file.write_text("")
    with pytest.raises(Refusal, match="must hold keys"):
        loading.load([f"config={file}"])


@pytest.mark.parametrize("path", ["/d/é/α", "1e3", "two words", "${oc.env:HOME}", "a=b,c[0]"])  # noqa: RUF001
def test_paths_stay_as_typed(path):
    assert loading.load([f"out={path}"]).running.out == path


def test_a_rate_that_the_user_sets_is_no_longer_searched():
    found = learners("learner.all.beta5=0.02", "learner.hml.test_steps=3")
    for name in ("osml", "ftml", "nt", "ft"):
        assert found[name].spec.options["beta5"] == 0.02
        assert "beta5" not in found[name].space
    assert all("test_steps" not in entry for entry in found["hml"].spec.test_grid)


def test_spaces_can_be_moved_listed_added_and_dropped():
    changes = "beta1.high=0.5 beta2.values=[1,2] margin.values=[0,0.1] beta3=null"
    space = learners(*(f"learner.osml.space.{each}" for each in changes.split()))["osml"].space
    assert (space["beta1"].low, space["beta1"].high) == (1e-4, 0.5)
    assert (space["beta2"].values, space["beta2"].low) == ([1.0, 2.0], None)
    assert space["margin"].values == [0.0, 0.1]
    assert "beta3" not in space


def test_a_variant_inherits_its_parent_but_stays_the_variant():
    found = learners(
        "experiment=omniglot",
        "learners=[maml,fomaml]",
        "learner.maml.alpha=0.123",
        "learner.all.second_order=true",
    )
    assert found["fomaml"].spec.options == found["maml"].spec.options | {"second_order": False}


def test_a_large_form_brings_the_learner_that_sizes_it():
    assert list(learners("learners=[nt_large]")) == ["osml", "nt_large"]


def test_documented_overrides_survive_an_unquoted_shell(tmp_path):
    typed = ["learners=[osml,nt]", "learner.osml.space.beta1.values=[0.1,0.2]", "search.trials=2"]
    echoed = subprocess.check_output(["bash", "-c", f"echo {' '.join(typed)}"], cwd=tmp_path)
    assert shlex.split(echoed.decode()) == typed
    assert learners(*typed)["osml"].space["beta1"].values == [0.1, 0.2]


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("https://me:se@cr/et@host:5/x?token=t", "https://host:5/x"),
        ("postgresql://me:pw@host/db", "postgresql://host/db"),
        ("sqlite:////home/a@b/mlflow.db", "sqlite:////home/a@b/mlflow.db"),
    ],
)
def test_credentials_are_never_kept(address, shown):
    assert without_credentials(address) == shown
    assert loading.load([f"tracking_uri={address}"]).overrides == [f"tracking_uri={shown}"]


def test_few_samples_take_their_own_defaults_and_the_users_settings_still_win():
    def meta_steps(*overrides):
        (found,) = loading.load(
            ["experiment=rainbow_mnist", "learners=[ftml]", *overrides]
        ).experiments
        return found.learners[0].spec.options["meta_steps"]

    assert meta_steps("samples=60") == meta_steps("samples=120") < meta_steps("samples=121")
    assert meta_steps("samples=121") == meta_steps()
    assert meta_steps("samples=60", "learner.ftml.meta_steps=3") == 3


def test_a_plus_learner_brings_the_modern_recipe_to_the_whole_sweep_and_no_other():
    def ftml(*overrides):
        (found,) = loading.load(["experiment=rainbow_mnist", *overrides]).experiments
        return found.network, found.training, found.learners[0].spec

    plain, modern = ftml("learners=[ftml]"), ftml("learners=[ftml]", "recipe=modern")
    assert (plain[0].jitter, plain[0].optimiser, modern[0].optimiser) == (0, "adam", "muon")
    assert ftml("learners=[ftml,osml_plus]") == modern
    assert ftml("learners=[ftml,osml_plus]", "recipe=plain") == plain
    assert ftml("learners=[ftml,osml_plus]", "backbone=any")[0].jitter == 0


@pytest.mark.parametrize(
    ("experiment", "learner", "option", "value"),
    [
        ("omniglot", "hml_plus", "against", "images"),
        ("rainbow_mnist", "osml_plus", "most_blocks", 3),
    ],
)
def test_the_plain_recipe_leaves_a_plus_learner_its_method(experiment, learner, option, value):
    overrides = [f"experiment={experiment}", f"learners=[{learner}]", "recipe=plain"]
    assert loading.load(overrides).experiments[0].learners[0].spec.options[option] == value


@pytest.mark.parametrize("experiment", ["folder_stream", "folder_few_shot", "rainbow_mnist"])
def test_images_whose_mirror_may_be_another_class_are_not_mirrored(experiment):
    (found,) = loading.load([f"experiment={experiment}", "recipe=modern"]).experiments
    assert found.network.jitter and not found.network.mirror

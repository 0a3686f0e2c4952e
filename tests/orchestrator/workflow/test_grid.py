"""`-m`: a grid is one sweep, whose cells give what they would give apart."""

import csv
import shlex

import pytest
from stored_sweep import stored_sweep
from without_ray import REGRESSION, run_here

from metatrail.orchestrator import api
from metatrail.orchestrator.config.loading import load
from metatrail.orchestrator.errors import Refusal

SMALL = [*REGRESSION, "search.trials=2", "seeds=2", "training.variant_episodes=0"]


def rows_of(out):
    with (out / "summary.csv").open() as file:
        return list(csv.DictReader(file))


def cells(*arguments):
    return [each.name for each in load(["-m", *arguments]).experiments]


def test_an_interrupted_grid_resumes_to_the_results_of_its_cells_run_apart(tmp_path, monkeypatch):
    grid = ["-m", *SMALL, "shots=5,10", "network.width=8,16", f"out={tmp_path}/grid"]
    with pytest.raises(KeyboardInterrupt):
        run_here(monkeypatch, *grid, stop_after=30)
    run_here(monkeypatch, *grid)
    apart = []
    for cell in [f"shots={s} network.width={w}" for s in (5, 10) for w in (8, 16)]:
        run_here(monkeypatch, *SMALL, *cell.split(), f"out={tmp_path}/one")
        apart += [row | {"grid": cell} for row in rows_of(tmp_path / "one")]
    assert rows_of(tmp_path / "grid") == apart
    assert len({row["mean"] for row in apart if row["metric"] == "mse"}) >= 4
    assert list(api.results(tmp_path / "grid").columns) == list(apart[0])
    assert "grid" not in api.results(tmp_path / "one").columns
    model = api.load(tmp_path / "grid/models/maml-shots_10-network.width_16")
    assert (model.card.spec.data.spec.shots, model.card.spec.network.width) == (10, 16)


def test_only_new_values_run_and_a_trial_that_cells_share_runs_once(tmp_path, monkeypatch):
    given = ["-m", *SMALL, "learners=[maml,finetune]", "search.trials=1", f"out={tmp_path}"]
    first = run_here(monkeypatch, *given, "learner.maml.inner_steps=1,2")
    assert len(first) == len(set(first)) == 6  # two seeds of each maml, and of the one finetune
    later = run_here(monkeypatch, *given, "learner.maml.inner_steps=1,2,3")
    assert len(later) == 2 and not (tmp_path / "earlier").exists()
    assert len(list(tmp_path.glob("models/*"))) == 6


def test_an_axis_multiplies_only_the_experiments_that_have_its_key():
    assert cells("experiment=demo", "shots=5,10") == [
        "rainbow_digits",
        "regression_short shots=5",
        "regression_short shots=10",
    ]
    assert cells("experiment=omniglot,cub", "seeds=2") == ["omniglot", "cub"]
    assert len(cells("experiment=omniglot", "data.test_ways=[5],[5,20]", "ways=range(2,5)")) == 6


@pytest.mark.parametrize(
    "mistake",
    ["shots=1,5", "network.width=[32,64]", "budget=[smoke,quick]", "learner.maml.alpha=[0.1,0.2]"],
)
def test_the_advice_for_several_values_gives_a_grid(mistake):
    with pytest.raises(Refusal) as refusal:
        load(["experiment=omniglot", mistake])
    advised = shlex.split(str(refusal.value).rpartition(" -m")[2].removesuffix(".")) or [mistake]
    assert len(cells("experiment=omniglot", *advised)) == 2


@pytest.mark.parametrize(
    ("axis", "says"),
    [
        ("workers=1,2", "cannot be an axis"),
        ("network.width=range(1,1000000)", "at most 500 cells"),
        ("learners=[maml],[hml]", "one list"),
        ("data.test_ways=5,20", "is a list"),
        ("network.width=8,wide", "network.width should"),
    ],
)
def test_what_cannot_be_an_axis_is_refused(axis, says):
    with pytest.raises(Refusal, match=says):
        cells("experiment=omniglot", axis)


def test_a_learner_of_two_experiments_has_a_model_for_each(tmp_path):
    sweep = stored_sweep(tmp_path, {"stream": ["nt", "frozen"], "shots": ["frozen"]}, 0).sweep()
    assert list(sweep.models) == ["nt", "frozen-stream", "frozen-shots"]

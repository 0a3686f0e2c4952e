"""Many commands on one OUT: it shows one sweep, and loses nothing of the others or the user's."""

import csv
import json
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType
from sample_data import encoded, noise, write, write_classes
from without_ray import run_here

from metatrail.orchestrator import api
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking import tracker
from metatrail.orchestrator.tracking.database import sqlite_uri
from metatrail.orchestrator.tracking.ui import bring_in_step

QUICK = ["experiment=folder_stream", "budget=smoke", "search.trials=1", "data.size=16"]


class Lab:
    def __init__(self, folder, monkeypatch):
        self.folder, self.out, self.monkeypatch = folder, folder / "out", monkeypatch
        for data in ("cats", "dogs"):
            write_classes(folder / data, {f"{data}{n}": 5 for n in range(4)})

    def run(self, data, learners, *more, stop_after=None):
        places = [f"images={self.folder / data}", f"out={self.out}", "checkpoint_seconds=0"]
        settings = [*QUICK, *places, "data.ways=2", f"learners=[{learners}]", *more]
        with suppress(KeyboardInterrupt):
            return run_here(self.monkeypatch, *settings, stop_after=stop_after)

    @property
    def client(self):
        return MlflowClient(sqlite_uri(self.out / "mlflow.db"))

    def runs(self, view=ViewType.ACTIVE_ONLY):
        experiment = json.loads((self.out / "tracking.json").read_text())["experiment_id"]
        return self.client.search_runs([experiment], run_view_type=view)

    def files(self, pattern="*"):
        return {p: p.read_bytes() for p in self.out.rglob(pattern) if p.is_file()}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    tracker.configure_mlflow()
    monkeypatch.setattr(tracker, "PAUSE_SECONDS", 0.05)
    return Lab(tmp_path, monkeypatch)


def rows(summary):
    return {tuple(row) for row in csv.reader(summary.decode().splitlines()[1:])}


def assert_shows_one_sweep(lab, users_models=(), users_runs=()):
    store = Store(lab.out)
    sweep = store.sweep()
    (experiment,) = sweep.experiments
    finals = {study.learner: study.finals for study in sweep.studies}
    shown = rows((lab.out / "summary.csv").read_bytes())
    assert {row[2] for row in shown} == set(api.results(lab.out)["learner"]) <= set(finals)
    for folder in set(lab.out.glob("models/*")) - set(users_models):
        card = api.load(folder).card
        assert (card.trial, card.data) == (finals[folder.name][0], experiment.data)
    if (lab.out / "report.html").exists():
        assert f"images={lab.folder / experiment.data}" in (lab.out / "report.html").read_text()
    for run in (run for run in lab.runs() if run.info.run_id not in users_runs):
        if "trial_id" in run.data.tags:
            assert run.data.tags["trial_id"] in sweep.trial_ids
        else:
            assert run.data.params["learner"] in finals
            assert run.data.tags["trained_on"] == experiment.data


def test_other_images_set_the_old_results_aside_and_say_so_first(lab, capsys):
    lab.run("cats", "nt,ft")
    summary, first = (lab.out / "summary.csv").read_bytes(), {r.info.run_id for r in lab.runs()}
    capsys.readouterr()
    lab.run("dogs", "nt")
    (archive,) = lab.out.glob("earlier/*")
    said = capsys.readouterr().out
    assert said.index(f"(nt, ft on cats). They are set aside in {archive}") < said.index("overall")
    assert_shows_one_sweep(lab)
    assert [path.name for path in lab.out.glob("models/*")] == ["nt"]
    assert (archive / "summary.csv").read_bytes() == summary
    assert set(api.results(archive)["learner"]) == {"nt", "ft"}
    assert api.load(archive / "models/ft").card.data == "cats"

    assert lab.run("cats", "nt,ft") == []
    assert (lab.out / "summary.csv").read_bytes() == summary
    assert {run.info.run_id for run in lab.runs()} == first
    lab.run("dogs", "nt")
    assert len(list(lab.out.glob("earlier/*"))) == 2


def test_an_interrupt_before_the_first_trial_changes_nothing(lab):
    lab.run("cats", "nt")
    before = lab.files()
    lab.run("dogs", "nt", stop_after=0)
    assert lab.files() == before


def test_trials_that_are_redone_leave_their_results_behind(lab):
    (trial_id,) = lab.run("cats", "nt")
    store, summary = Store(lab.out), (lab.out / "summary.csv").read_bytes()
    store.save_trial(store.trial(trial_id).model_copy(update={"code": "older"}))
    before = lab.files()
    lab.run("cats", "nt", "on_code_change=redo", stop_after=0)
    assert lab.files() == before
    lab.run("cats", "nt", "on_code_change=redo", stop_after=1)
    assert_shows_one_sweep(lab)
    assert list(lab.files("earlier/*/summary.csv").values()) == [summary]
    assert len(list(lab.out.glob("earlier/*/models/nt"))) == 1


def test_a_taught_model_is_neither_lost_nor_taken_for_the_trials(lab):
    lab.run("cats", "ftml")
    own, artifact = lab.files("models/ftml/*"), lab.files("artifacts/*/*/model/*")
    task = {name: list(lab.folder.glob(f"dogs/{name}/*")) for name in ("dogs0", "dogs1")}
    taught = api.load(lab.out / "models/ftml").learn(task)
    taught.save(lab.out / "models/zebra")
    taught.save(lab.out / "models/ftml")
    write(lab.out / "tables/private.csv", "mine")
    bring_in_step(Store(lab.out), None)
    assert lab.files("artifacts/*/*/model/*") == artifact != {}
    lab.run("cats", "ftml")
    assert lab.files("models/ftml/*") == own
    assert lab.files("artifacts/*/*/model/*") == artifact
    assert list(lab.files("private.csv")) == [lab.out / "tables/private.csv"]
    for folder in (lab.out / "models/zebra", *lab.out.glob("earlier/models/ftml-*")):
        assert len(api.load(folder).learn(task).tasks) == 4


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_commands_loses_and_mixes_nothing(lab, seed):
    draw = random.Random(seed)
    results, written, users_models, edits, deleted = set(), set(), set(), {}, set()
    lab.run("cats", "nt,ft")
    for step in range(12):
        results |= rows((lab.out / "summary.csv").read_bytes())
        action = draw.choice(["run", "run", "run", "file", "edit", "delete", "ui"])
        if action == "run":
            settings = draw.choice(["cats", "dogs"]), draw.choice(["nt", "ft", "nt,ft"])
            more = draw.choice(["seeds=1", "seeds=2", "network.width=4"])
            lab.run(*settings, more, stop_after=draw.choice([None, None, 0, 1, 3]))
        elif action == "file":
            path = lab.out / draw.choice(["models/nt", "models/mine", "tables"]) / f"{step}.txt"
            if path.parent.name == "nt" and not path.parent.exists():
                path = path.with_name("model.safetensors")
            written.add(write(path, f"the user's, from step {step}").read_bytes())
            users_models.add(path.parent)
        elif action == "ui":
            bring_in_step(Store(lab.out), None)
        elif runs := lab.runs():
            run_id = draw.choice(
                sorted(runs, key=lambda run: run.data.tags["metatrail.key"])
            ).info.run_id
            if action == "delete":
                lab.client.delete_run(run_id)
                deleted.add(run_id)
            else:
                name = draw.choice(["mlflow.runName", "notes", "winner.mine"])
                lab.client.set_tag(run_id, name, edits.setdefault((run_id, name), f"edit {step}"))

        assert_shows_one_sweep(lab, users_models)
        assert results <= set().union(*map(rows, lab.files("summary.csv").values()))
        assert written <= set(lab.files().values())
        found = {run.info.run_id: run for run in lab.runs(ViewType.ALL)}
        assert {found[run_id].info.lifecycle_stage for run_id in deleted} <= {"deleted"}
        assert {(i, name): found[i].data.tags[name] for i, name in edits} == edits
        names = [
            (r.data.tags["metatrail.key"], r.data.tags["metatrail.created"]) for r in found.values()
        ]
        assert len(names) == len(set(names))


def test_the_current_folder_can_be_the_images_again_and_again(lab, monkeypatch):
    monkeypatch.chdir(lab.folder / "cats")
    settings = [*QUICK, "images=.", "learners=[nt]", "cache=cache"]
    assert run_here(monkeypatch, *settings)
    api.load("runs/folder_stream/models/nt").save("saved/nt")
    write(Path("runs/logs/first.txt"), "kept by the user")
    assert run_here(monkeypatch, *settings) == []
    for out in (".", "cats0"):
        with pytest.raises(Refusal, match="is a part of images="):
            run_here(monkeypatch, *settings, f"out={out}")


def test_noise_saved_in_near_copies_scores_at_chance(tmp_path, monkeypatch):
    root = write_classes(
        tmp_path / "noise", dict.fromkeys("abcde", 30), lambda n: noise(n, (32, 32))
    )
    for path in list(root.rglob("*.png")):
        image = noise(f"{path.parent.name}/{path.stem}", (32, 32))
        for quality in (85, 95):
            write(path.with_suffix(f".{quality}.jpg"), encoded(image, "JPEG", quality=quality))
    settings = ["experiment=folder_stream", f"images={root}", "learners=[nt]", "search.trials=1"]
    settings += ["seeds=1", f"out={tmp_path / 'out'}"]

    def accuracy(*more):
        run_here(monkeypatch, *settings, *more)
        return api.results(tmp_path / "out")["mean"][0]

    assert accuracy() < 42  # chance is 20, and 3 standard deviations on 30 images are 22
    assert accuracy("data.near_copies=keep") > 70


def test_a_copy_of_a_sweep_gets_its_own_experiment_and_a_moved_one_does_not(lab):
    def sweep_id(folder):
        bring_in_step(Store(folder), None)
        return json.loads(Path(folder, "tracking.json").read_text())["sweep_id"]

    lab.run("cats", "nt")
    first = sweep_id(lab.out)
    assert sweep_id(shutil.copytree(lab.out, lab.folder / "copy")) != first
    assert sweep_id(lab.out.rename(lab.folder / "moved")) == first


def test_older_code_in_another_sweeps_trials_is_no_concern(lab):
    (trial_id,) = lab.run("cats", "nt")
    store = Store(lab.out)
    store.save_trial(store.trial(trial_id).model_copy(update={"code": "older"}))
    for choice in ("stop", "redo"):
        lab.run("dogs", "nt", f"on_code_change={choice}")
    assert lab.run("cats", "nt", "on_code_change=keep") == []


def test_other_settings_get_a_learners_run_of_their_own_and_more_seeds_do_not(lab):
    def learner_run():
        (found,) = (run.info.run_id for run in lab.runs() if "trial_id" not in run.data.tags)
        return found

    lab.run("cats", "nt")
    first = learner_run()
    lab.run("cats", "nt", "seeds=2", f"tracking_uri=sqlite:///{lab.out}/mlflow.db")
    assert learner_run() == first
    assert len(lab.client.search_experiments()) == 2  # with MLflow's own default
    lab.client.delete_run(first)
    lab.run("cats", "nt", "network.width=4")
    assert learner_run() != first

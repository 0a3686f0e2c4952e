import errno
import json
import os
import subprocess
import sys

import pytest
import torch
from toy_problems import drive, toy_plan

from metatrail.datasets.source_hash import own_source, source_hash
from metatrail.orchestrator.errors import Refusal, SweepError
from metatrail.orchestrator.preflight import checks
from metatrail.orchestrator.storage import code_hash
from metatrail.orchestrator.storage.checkpoint import pack, unpack
from metatrail.orchestrator.storage.store import Store


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_state_comes_back_whole_and_in_order():
    shared = torch.arange(6.0).view(2, 3)
    state = {"z": [shared, shared.T, {}], "a": {"n": 3, "x": 0.1, "none": None}, "z/0": shared + 1}
    back = unpack(pack(state), "cpu")
    assert list(back) == list(state)
    assert back.pop("a") == state.pop("a")
    torch.testing.assert_close(back, state)


def test_a_state_that_would_come_back_changed_is_refused():
    with pytest.raises(TypeError, match="state/pair is a tuple"):
        pack({"pair": (1, 2)})


def test_a_second_driver_is_refused(tmp_path):
    with Store(tmp_path).locked():
        assert Store(tmp_path).is_locked()
        with pytest.raises(Refusal, match="Another metatrail"), Store(tmp_path).locked():
            pass
    assert not Store(tmp_path).is_locked()


def test_a_newer_format_is_refused_untouched(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 99, "unheard": "of"}))
    before = contents(tmp_path)
    with pytest.raises(Refusal, match="format 99"):
        checks.check_folder(Store(tmp_path))
    assert contents(tmp_path) == before


def test_a_users_own_files_are_not_written_over(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(Refusal, match=r"summary\.csv would be written over"):
        checks.check_folder(Store(tmp_path))


@pytest.mark.parametrize("writes_that_fit", [0, 1])
def test_a_full_disk_leaves_the_last_checkpoint_loadable(tmp_path, monkeypatch, writes_that_fit):
    settings = ("search.trials=1", "seeds=1", "checkpoint_seconds=0")
    plan, data = toy_plan(tmp_path, ["ft"], *settings)
    (trial_id,) = drive(plan, data, stop_after=2)
    plan, _ = toy_plan(tmp_path, ["ft"], *settings)
    room = iter(range(1 + writes_that_fit))  # the first write marks the trial as running

    def fsync(file):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(SweepError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        drive(plan, data)
    store = Store(tmp_path)
    assert (
        json.loads(unpack(store.checkpoint(store.trial(trial_id)), "cpu")["progress"])["step"] == 2
    )
    assert not list(tmp_path.rglob("*.partial"))


def test_the_code_hash_follows_all_that_a_trial_imports():
    def hash_with(module, edit):
        def source_of(name):
            found = own_source(name)
            return (edit(found[0]), found[1]) if name == f"metatrail.{module}" else found

        return source_hash([code_hash.WORKER, learner], source_of)

    def real_change(text):
        return text + "\nLIMIT = 1"

    learner = "metatrail.algorithms.episodic.proto_maml"
    program = f"import sys, {code_hash.WORKER}, {learner}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = {name.removeprefix("metatrail.") for name in loaded if name.startswith("metatrail.")}
    assert {
        "datasets.sampling.pools",
        "orchestrator.storage.schema",
        "datasets.sharding.batches",
        "datasets.sharding.transforms",
    } <= ours
    original = hash_with("", str)
    for module in ours:
        assert hash_with(module, real_change) != original, module
    reworded = hash_with(
        "datasets.sampling.pools", lambda text: f'"""Reworded."""\n{text}\n# A remark.'
    )
    assert reworded == original
    for module in ("algorithms.episodic.hml", "orchestrator.execution.progress"):
        assert hash_with(module, real_change) == original


def test_the_code_hash_follows_a_users_own_modules(tmp_path, monkeypatch):
    (tmp_path / "lab_tools").mkdir()
    (tmp_path / "lab_tools/__init__.py").write_text("from . import rates")
    (tmp_path / "lab_tools/rates.py").write_text("RATE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    before = code_hash.trial_code("mine.py:Mine", "import lab_tools, torch, json")
    (tmp_path / "lab_tools/rates.py").write_text("RATE = 2")
    assert code_hash.trial_code("mine.py:Mine", "import lab_tools, torch, json") != before

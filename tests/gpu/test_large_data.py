"""Data that is too large to copy stays on the host, and gives the results of a copy."""

import numpy as np
import pytest
from strict_card import strict_card
from toy_problems import FEW_SHOT, ONLINE, last_update, outcome, toy_data, toy_spec

from metatrail.datasets.sampling import pools
from metatrail.datasets.types import Data, ImageClass
from metatrail.orchestrator.trial.loop import run_trial
from metatrail.orchestrator.trial.messages import Job

CLASSES, EACH, SIDE = 860, 500, 84
NINE_GB = 9e9


def nine_gigabytes(kind):
    """Every row is one and the same image, so the host needs no such memory either."""
    image = np.zeros((SIDE, SIDE, 3), np.uint8)
    inputs = np.broadcast_to(image, (CLASSES * EACH, *image.shape))
    rows = [range(n * EACH, (n + 1) * EACH) for n in range(CLASSES)]
    if kind == "online":
        classes = [ImageClass(str(n), x[:300], x[300:400], x[400:]) for n, x in enumerate(rows)]
    else:
        parts = ["train"] * 60 + ["validation"] * 400 + ["test"] * 400
        classes = [ImageClass(str(n), **{part: rows[n]}) for n, part in enumerate(parts)]
    assert inputs.nbytes > NINE_GB
    return Data(inputs, classes)


def short_spec(name, data):
    online = ["data.tasks=2", "training.finetune_steps=2", "training.reviews=1"]
    few_shot = ["data.test_ways=[3]", "training.steps=2"]
    return toy_spec(name, *(online if name in ONLINE else few_shot), data=data, phase="final")


def peak_on_the_card(name):
    data = nine_gigabytes("online" if name in ONLINE else "few_shot")
    with strict_card() as card:
        *_, last = run_trial(Job(short_spec(name, data)), data, "meta")
    assert last.progress.outcome == "done"
    return card.peak


@pytest.mark.parametrize("name", [*ONLINE, *FEW_SHOT])
def test_a_trial_on_nine_gigabytes_keeps_them_off_the_card(name):
    assert peak_on_the_card(name) < NINE_GB / 10


def test_the_stand_in_would_see_a_copy(monkeypatch):
    monkeypatch.setattr(pools, "MOST_ON_CARD", 2 * NINE_GB)
    assert peak_on_the_card("protonet") > NINE_GB


@pytest.mark.parametrize("name", ["maml", "finetune", "hml_plus", "ftml", "osml", "osml_plus"])
def test_gathering_on_the_host_changes_no_result(name, monkeypatch):
    kind = "online" if name in ONLINE else "few_shot"
    spec = short_spec(name, toy_data(kind))
    copied = last_update(spec, toy_data(kind)).progress
    monkeypatch.setattr(pools, "MOST_ON_CPU", 0)
    gathered = last_update(spec, toy_data(kind)).progress
    assert copied.results and outcome(gathered) == outcome(copied)

"""The GPU's path without a GPU: every learner on a card that has shapes and no values."""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from strict_card import CardFault, strict_card
from toy_problems import FEW_SHOT, ONLINE, toy_data, toy_spec

from metatrail.algorithms.core import Batch, Key
from metatrail.algorithms.gradients import descend, trainable
from metatrail.algorithms.networks import Network
from metatrail.datasets.catalog import Survey
from metatrail.datasets.sampling import pools
from metatrail.datasets.types import ImageClass
from metatrail.orchestrator.config import loading
from metatrail.orchestrator.preflight import gpu_share
from metatrail.orchestrator.trial.loop import run_trial
from metatrail.orchestrator.trial.messages import Job
from metatrail.orchestrator.trial.stand_in_card import StandInCard

ROOT = Path(__file__).parents[2]
MODULE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-network.md").read_text(), re.DOTALL)[
    0
]
BODIES = {
    "conv": {},
    "resnet12": {"body": "resnet12", "jitter": 0.1, "colour": 0.2, "views": 2, "optimiser": "muon"},
    "module": {
        "body": "body.py",
        "source": MODULE,
        "blocks": [],
        "running_statistics": True,
        "members": 2,
    },
    "adapter": {},
}
pytestmark = pytest.mark.filterwarnings("error:A step runs slowly")


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("name", [*ONLINE, *FEW_SHOT])
def test_every_learner_keeps_to_the_card_on_every_body(name, body, monkeypatch):
    data = toy_data("online" if name in ONLINE else "few_shot")
    if body == "adapter":
        data = replace(data, inputs=data.inputs[:, 0, :, 0].astype(np.float32))
        monkeypatch.setattr(pools, "MOST_ON_CARD", 0)
    online = ["data.tasks=2", "training.finetune_steps=2", "training.reviews=1"]
    short = online if name in ONLINE else ["data.test_ways=[3]", "training.steps=3"]
    spec = toy_spec(name, *short, data=data, phase="final" if body == "conv" else "search")
    spec = spec.model_copy(update={"network": spec.network.model_copy(update=BODIES[body])})
    with strict_card() as card:
        *_, last = run_trial(Job(spec), data, "meta")
    assert last.progress.outcome == "done" and card.peak > 0
    assert card.captures or name == "frozen"


@dataclass(frozen=True)
class Faulty:
    network: Network

    def mixes(self, weights, batch):
        return self.network.loss(weights, batch) + torch.ones(1)

    def reads_back(self, weights, batch):
        losses = self.network.loss(weights, batch)
        return losses * losses.tolist()[0]


@pytest.mark.parametrize(("fault", "says"), [("mixes", "mixes"), ("reads_back", "reads back")])
def test_the_stand_in_finds_faults(fault, says):
    network, key = Network((4,), depth=1, device="meta"), Key((0,))
    with strict_card(), pytest.raises(CardFault, match=says):
        state = trainable(network.new_body(key) | network.new_head(key, 2))
        batch = Batch(network.zeros(1, 3, 4), network.zeros(1, 3, 2))
        for _ in range(2):
            descend(getattr(Faulty(network), fault), state, 0.1, batch)


def test_the_stand_in_counts_the_bytes_that_are_alive():
    with StandInCard() as card:
        first = torch.empty(1000, device="meta")
        for _ in range(3):
            second = (first * 2).exp()[:10]
        assert (card.live, card.peak) == (8000, 16000)
        del second
        assert card.live == 4000


def survey_of(experiment):
    """With the shapes of the real data, and classes enough for any episode."""
    spec, side = experiment.data, experiment.data.size or 84
    shapes = {"omniglot": (28, 28, 1), "rainbow_mnist": (28, 28, 3), "cifar_fs": (32, 32, 3)}
    shape, each = shapes.get(spec.source), range(600)
    if experiment.kind == "online":
        ways = 10 if spec.source == "rainbow_mnist" else 5
        rows = [ImageClass(str(n), each[:64], each[64:80], each[80:100]) for n in range(2 * ways)]
        filled = {"ways": ways, "tasks": 2}
    else:
        rows = [ImageClass(str(n), each, each, each) for n in range(64)]
        ways, queries = spec.ways or 5, spec.queries or (1 if spec.source == "omniglot" else 15)
        filled = {"ways": ways, "queries": queries, "test_shots": spec.test_shots or [spec.shots]}
        filled["test_ways"] = spec.test_ways or [5, 10]
    spec = spec.model_copy(update=filled)
    return Survey(spec, experiment.kind, "", shape or (side, side, 3), ways, 64, rows=rows)


def documented_commands():
    rows = re.findall(
        r"^\| `(experiment=.*?)` \| ([\d.]+) \|", (ROOT / "docs/gpu.md").read_text(), re.M
    )
    assert len(rows) >= 5
    return rows


@pytest.mark.parametrize(("command", "share"), documented_commands())
def test_documented_commands_fit_their_share_of_the_clusters_card(command, share):
    config = loading.load(shlex.split(command))
    surveys = {each.name: survey_of(each) for each in config.experiments}
    needed = max(gpu_share.needed_bytes(config, surveys))
    assert needed <= float(share) * gpu_share.CLUSTER_CARD_GIB * 2**30
    assert gpu_share.share_for(needed, gpu_share.CLUSTER_CARD_GIB) == float(share)

"""Each learner's class on each body, for a few steps. This needs no config files."""

import inspect
import pkgutil
from dataclasses import fields, is_dataclass, replace
from importlib import import_module
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import torch
from torch import nn

from metatrail.algorithms import episodic, online
from metatrail.algorithms.augmentation import Augmentation
from metatrail.algorithms.core import Batch, Episodes, Key, Task, seeded
from metatrail.algorithms.networks import Network
from metatrail.algorithms.online.setup import Setup

KEY, WAYS, SHAPE = Key(("gpu",)), 3, (12, 12, 3)
VALUES = {bool: True, int: 2, float: 0.01}
SPECIAL = {"contrast": 5.0, "temperature": 1.0, "buffer": 4, "warm_up": 1, "focus": 1.0}


def module(channels, size, dropout=0.0):
    first = nn.Conv2d(channels, 6, 5, 1, 2, bias=False), nn.BatchNorm2d(6), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), nn.AvgPool2d(2)
    return nn.Sequential(
        nn.Sequential(*first, nn.GELU()), nn.Sequential(*second, nn.Tanh(), nn.Dropout(dropout))
    )


def with_dropout(channels, size):
    return module(channels, size, 0.3)


MODERN = {
    "augment": Augmentation(0.1, True, 2, 0.2),
    "members": 2,
    "optimiser": "muon",
    "running_statistics": True,
}
BODIES = {
    "conv": {"input_shape": SHAPE},
    "resnet12": {"input_shape": SHAPE, "body": "resnet12", "unpooled": 1, **MODERN},
    "module": {"input_shape": SHAPE, "body": module},
    "adapter": {"input_shape": (16,)},
}


def learners():
    """The classes by name, and the modules that lack a library."""
    found, lacking = {}, []
    for package in (episodic, online):
        for each in pkgutil.iter_modules(package.__path__):
            try:
                source = import_module(f"{package.__name__}.{each.name}")
            except ModuleNotFoundError as error:
                lacking.append(f"{each.name} needs {error.name}")
                continue
            for kind in filter(inspect.isclass, vars(source).values()):
                is_learner = is_dataclass(kind) and hasattr(kind, "learn")
                if is_learner and kind.__module__ == source.__name__:
                    found[each.name] = kind
    return found, lacking


def small(kind, network):
    """With the first of each choice, short loops and small rates."""
    setup = Setup(network, WAYS, False, 6, 3, 6)
    given = SPECIAL | {"network": network, "setup": setup, "outputs": WAYS, "classes": 2 * WAYS}
    hints = get_type_hints(kind)

    def value(name):
        if name in given:
            return given[name]
        hint = hints[name]
        return get_args(hint)[0] if get_origin(hint) is Literal else VALUES[hint]

    return kind(**{field.name: value(field.name) for field in fields(kind)})


def batch(network, key, each):
    inputs = key.generator().random((2, WAYS * each, *network.input_shape))
    targets = torch.eye(WAYS, device=network.device).repeat_interleave(each, 0)
    return Batch(network.tensor(inputs), targets.repeat(2, 1, 1))


def logits(kind, network):
    """Of some test inputs, after three steps or tasks."""
    learner = small(kind, network)
    pool = network.tensor(KEY.generator().random((54, *network.input_shape)))
    tasks = [Task(pool, np.arange(18) + 18 * n, np.arange(18) % WAYS, WAYS) for n in range(3)]
    classes = torch.arange(2 * WAYS, device=network.device).view(2, WAYS)
    with seeded(KEY):
        state = learner.init(KEY)
    for step in range(3):
        key = KEY / step
        drawn = Episodes(batch(network, key / 0, 2), batch(network, key / 1, 2), classes)
        lesson = tasks[: step + 1] if hasattr(learner, "setup") else drawn
        with seeded(key):
            state, _ = learner.learn(state, lesson, key)
    with seeded(KEY):
        if hasattr(learner, "setup"):
            return learner.adapt(state, tasks[-1], KEY)(pool[None, :6])
        if hasattr(learner, "test_scale"):
            learner = replace(learner, test_scale=1.0)
        return learner.adapt(state, drawn.support, KEY)(drawn.query.inputs)


def network_for(body, device, **changes):
    return Network(width=6, depth=2, device=device, **BODIES[body] | changes)

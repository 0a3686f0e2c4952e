"""From a trial's spec to its learner object."""

import hashlib
import pkgutil
import sys
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

from metatrail.algorithms.augmentation import Augmentation
from metatrail.algorithms.bodies.module import Builder
from metatrail.algorithms.core import Weights
from metatrail.algorithms.networks import Network
from metatrail.algorithms.online.setup import Setup
from metatrail.orchestrator.storage.migrations import current_options
from metatrail.orchestrator.storage.schema import NetworkSpec, OnlineTraining, TrialSpec

PROVIDED = ("network", "outputs", "classes", "setup")
"""Fields that the experiment fills in, for a learner that declares them."""


def learner_class(target: str, source: str | None = None) -> Any:
    """The class named `module.Class`, or `file.py:Class` given that file's `source`."""
    if source is None:
        return pkgutil.resolve_name(target)
    file, _, name = target.rpartition(":")
    return getattr(run_source(source, file), name)


def run_source(source: str, file: str) -> ModuleType:
    name = f"metatrail_learner_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def body_of(network: NetworkSpec) -> str | Builder:
    if not network.is_users_own:
        return network.body
    build: Builder | None = getattr(run_source(network.source, network.body), "build", None)
    if build is None:
        raise ValueError("it defines no build(channels, size).")
    return build


def build_network(spec: TrialSpec, device: str, pretrained: Weights | None = None) -> Network:
    return Network(
        input_shape=tuple(spec.data.input_shape),
        width=spec.network.width,
        depth=spec.network.depth,
        regression=spec.data.regression,
        smoothing=spec.network.smoothing,
        transductive=spec.network.transductive,
        blocks=tuple(spec.network.blocks),
        device=device,
        pretrained=pretrained,
        unpooled=spec.network.unpooled,
        augment=Augmentation(
            spec.network.jitter, spec.network.mirror, spec.network.views, spec.network.colour
        ),
        optimiser=spec.network.optimiser,
        running_statistics=spec.network.running_statistics,
        body=body_of(spec.network),
        members=spec.network.members,
    )


def build_learner(spec: TrialSpec, network: Network, source: str | None = None) -> Any:
    provided = {"network": network, "outputs": spec.data.outputs, "classes": spec.data.classes}
    if isinstance(spec.training, OnlineTraining):
        provided["setup"] = Setup(
            network,
            spec.data.outputs,
            spec.data.shared_labels,
            spec.training.batch_size,
            spec.training.finetune_steps,
            spec.training.finetune_batch_size,
        )
    build: Any = learner_class(spec.learner.target, source)
    wanted = {field.name for field in fields(build)} if is_dataclass(build) else set()
    given = {name: value for name, value in provided.items() if name in wanted}
    return build(**given, **current_options(spec.learner.options, wanted))

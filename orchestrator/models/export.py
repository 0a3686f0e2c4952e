"""A learner's chosen model: its first final run, picked before any test score is known."""

from dataclasses import replace

import numpy as np
import torch

from metatrail.algorithms.core import Key, Weights, to_inputs
from metatrail.algorithms.episodic.ensemble import all_bodies
from metatrail.algorithms.online.setup import SAMPLE_SIZE
from metatrail.datasets.catalog import Data, Survey
from metatrail.datasets.sampling.streams import stream
from metatrail.orchestrator.errors import SweepError
from metatrail.orchestrator.models.model import Model, frozen_weights
from metatrail.orchestrator.search.plan import StudyPlan
from metatrail.orchestrator.search.trial_queue import QueuedTrial
from metatrail.orchestrator.storage.migrations import current_state
from metatrail.orchestrator.storage.model_folder import REPLAY
from metatrail.orchestrator.storage.schema import ModelCard
from metatrail.orchestrator.trial.loop import pretrained_body, restore


def exported(plan: StudyPlan, entry: QueuedTrial, survey: Survey, data: Data) -> Model:
    store, spec = plan.queue.store, entry.spec
    stage = store.checkpoint(plan.stage.trial) if plan.stage and plan.stage.trial else None
    if entry.trial is None or (checkpoint := store.checkpoint(entry.trial)) is None:
        raise SweepError(f"The checkpoint of trial {spec.id} is damaged. Run the command again.")
    tasks = []
    if spec.kind == "online":
        tasks = [each.train for each in stream(data, spec.data.spec, spec.seed, "test", "cpu")]
    card = ModelCard(
        trial=spec.id,
        created_ms=entry.trial.created_ms,
        spec=spec,
        preprocessing=survey.preprocessing,
        notes=survey.notes,
        data=survey.origin,
        replays=plan.learner.replays,
        labels=sorted({each.name for each in data.classes}) if data.shared_labels else [],
        frozen=frozen_weights(spec),
        adaptations={
            r.setting: r.chosen for r in entry.progress.results if not r.variant and r.chosen
        },
    )
    state = current_state(restore(checkpoint, "cpu")[0], spec.learner)
    body = pretrained_body(stage, "cpu")
    model = Model(card, state, tasks, body, entry.source, store.folder / REPLAY).packed()
    if model.has_fixed_body and "statistics" not in state:
        return replace(model, statistics=statistics_of(model, data))
    return model


def statistics_of(model: Model, data: Data) -> Weights:
    """Batch norm's, on a sample of the training classes."""
    rows = [row for each in data.classes for row in each.train]
    sample = np.sort(Key(("statistics",)).generator().permutation(rows)[:SAMPLE_SIZE])
    images = to_inputs(torch.from_numpy(data.inputs[sample]))
    return model.network.statistics(all_bodies(model.state), images)

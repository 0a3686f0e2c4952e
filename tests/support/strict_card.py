"""The stand-in card, with what a real one refuses: mixed devices, and read-backs in a capture."""

from contextlib import contextmanager
from unittest import mock

from metatrail.algorithms import gradients
from metatrail.algorithms.engine.replay.recorded_steps import Replayer
from metatrail.algorithms.engine.replay.recorders import READS_BACK, CudaRecorder
from metatrail.orchestrator.trial.stand_in_card import StandInCard, aten, tensors_in

COPIES = {aten._to_copy.default, aten.copy_.default}


class CardFault(Exception):
    """Not a RuntimeError, so that no step falls back on its plain path."""


class StrictCard(StandInCard, CudaRecorder):
    capturing, captures = False, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = tensors_in([args, list((kwargs or {}).values())])
        on_card, on_host = [x for x in given if x.is_meta], [x for x in given if x.is_cpu]
        takes_host_indices = op is aten.index.Tensor and args[0].is_meta
        if on_card and any(x.dim() for x in on_host) and not (op in COPIES or takes_host_indices):
            raise CardFault(f"{op} mixes devices")
        if self.capturing and on_card:
            leaves = op is aten._to_copy.default and str(kwargs.get("device")) == "cpu"
            if leaves or READS_BACK.intersection(op.tags):
                raise CardFault(f"{op} reads back inside a recorded step")
        if self.capturing and on_host and (on_card or op in COPIES):
            raise CardFault(f"{op} takes a host tensor, which a recording would freeze")
        return super().__torch_dispatch__(op, types, args, kwargs)

    def capture(self, call):
        self.captures += 1
        with mock.patch.object(self, "capturing", True):
            return (lambda: None), call()


@contextmanager
def strict_card():
    card = StrictCard()
    replayer = Replayer(gradients.counted_step, card, patience=1)
    with mock.patch.dict(gradients.REPLAYERS, meta=replayer), card:
        yield card

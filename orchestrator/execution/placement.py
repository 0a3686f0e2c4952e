"""Where trials run: on this machine or a cluster, on CPUs or shares of GPUs, how many at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from metatrail.orchestrator.config.schema import Running
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.execution import cluster, local

SHARE_OF_A_GPU = 0.25  # small steps leave a card idle, so four trials share one
MOST_LENT = 8  # threads; a step's kernels are too small for more


@dataclass(frozen=True)
class Machines:
    share: float  # of a GPU, for each trial
    workers: int | None  # None: as many as the cluster has or will start; 0: the driver alone
    embedded: bool
    cpus: int = 1  # that each trial holds
    cores: int = 0  # to share out among the running trials, where the user has not set `cpus`

    def threads(self, running: int) -> int:
        return 1 if self.share else max(self.cpus, min(self.cores // running, MOST_LENT))

    @property
    def description(self) -> str:
        where = f"on this machine, {self.workers} at a time" if self.embedded else "on the cluster"
        where = "in this process, one at a time" if self.workers == 0 else where
        cpus = "one CPU" if self.cpus == 1 else f"{self.cpus} CPUs"
        each = f"{self.share:g} of a GPU" if self.share else f"{cpus} and no GPU"
        return f"Trials run {where}, each with {each}."

    @property
    def needs(self) -> str:
        if self.share:
            return f"{self.share:g} of a GPU"
        return "a free CPU" if self.cpus == 1 else f"{self.cpus} free CPUs"

    def at_most(self, workers: int | None) -> "Machines":
        limits = (each for each in (self.workers, workers) if each is not None)
        return replace(self, workers=min(limits, default=None))


@contextmanager
def machines(running: Running) -> Iterator[Machines]:
    """Ray is up inside, unless `workers=0`."""
    each = running.cpus_per_trial or 1
    if running.workers == 0:
        gpus, _ = local_gpu_share(running.gpus_per_trial)
        yield Machines(min(gpus, 1), 0, True, each)
        return
    if cluster.is_wanted():
        with cluster.join():
            share = running.gpus_per_trial
            if share is None:
                share = SHARE_OF_A_GPU if running.gpu_gib or cluster.has_gpus() else 0.0
            yield Machines(share, running.workers, embedded=False, cpus=each)
        return
    gpus, share = local_gpu_share(running.gpus_per_trial)
    with local.connect(gpus=gpus):
        import ray

        cpus = int(ray.cluster_resources()["CPU"])
        if each > cpus:
            raise Refusal(f"cpus_per_trial={each}, but this machine has {cpus}. Lower it.")
        cores = min(cpus, running.workers or cpus)
        workers = min(cpus // each, cores, gpus * int(1 / share) if share else cpus)
        yield Machines(share, workers, True, each, 0 if running.cpus_per_trial else cores)


def local_gpu_share(wanted: float | None) -> tuple[int, float]:
    """This machine's GPUs, and each trial's share of one."""
    import torch

    gpus = torch.cuda.device_count() if wanted != 0 else 0
    if wanted and not gpus:
        build = "" if torch.backends.cuda.is_built() else " (this PyTorch is a CPU build)"
        raise Refusal(
            f"gpus_per_trial={wanted:g}, but PyTorch finds no GPU here{build}.\n"
            "Leave the key out to use the CPU, or submit to a cluster that has one."
        )
    return gpus, wanted or (SHARE_OF_A_GPU if gpus else 0.0)

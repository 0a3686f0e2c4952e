"""Decodes what the cache lacks, on the sweep's machines, and shows how far it has come."""

import time
from functools import partial

from rich.console import Console
from rich.live import Live
from rich.text import Text

from metatrail.datasets.catalog import Survey
from metatrail.datasets.sharding.batches import Decoder, in_this_process
from metatrail.orchestrator.config.schema import Config, Running
from metatrail.orchestrator.errors import Refusal, SweepError
from metatrail.orchestrator.execution import cluster
from metatrail.orchestrator.execution.placement import Machines
from metatrail.orchestrator.execution.progress import (
    LINE_SECONDS,
    PATIENCE_SECONDS,
    REDRAW_SECONDS,
    duration,
)

GPU_SHARE = 0.25  # a card computes features faster than one core decodes images


def shard(survey: Survey, config: Config, machines: Machines, console: Console) -> None:
    shards, running = survey.shards, config.running
    if shards is None or not (missing := len(shards.missing(config.cache))):
        return
    on_gpus = bool(machines.share and survey.spec.backbone)
    rest = len(shards.jobs) - missing
    cached = f"; {rest:,} more are in the cache" if rest else ""
    where = " on GPUs" if on_gpus else ""
    news = f"Decoding {missing:,} images of {survey.origin}{where}{cached}."
    console.print(Text(news), soft_wrap=True)
    with Live(console=console, auto_refresh=False, transient=True) as live:
        watch = Watch(live, running, "GPU" if on_gpus else "CPU")
        if running.workers == 0:
            decoder: Decoder = partial(in_this_process, device="cuda" if on_gpus else "cpu")
        else:
            from metatrail.datasets.sharding.pipeline import Workers, decoded

            count = min(running.workers or 10**6, most_workers(machines, on_gpus))
            labels = cluster.labels_for(machines.share)  # of the nodes that the trials will use
            workers = Workers(count, GPU_SHARE if on_gpus else 0.0, machines.embedded, labels)
            decoder = partial(decoded, workers=workers, tick=watch.check_workers)
        shards.fill(config.cache, decoder, watch.advance)


def most_workers(machines: Machines, on_gpus: bool) -> int:
    import ray

    now = ray.cluster_resources()
    if machines.embedded:
        return int(min(now["CPU"], now["GPU"] / GPU_SHARE) if on_gpus else now["CPU"])
    return cluster.MOST_PENDING


class Watch:
    """The progress line, and the deadlines."""

    def __init__(self, live: Live, running: Running, resource: str) -> None:
        self.live, self.running, self.resource = live, running, resource
        self.heard_at = self.shown_at = self.looked_at = self.had_workers_at = time.monotonic()
        self.first: tuple[float, int] | None = None  # when the first shard came, and its rows

    def advance(self, done: int, total: int) -> None:
        self.heard_at = now = time.monotonic()
        since, before = self.first = self.first or (now, done)
        if done > before:
            left = (now - since) * (total - done) / (done - before)
            self.show(f"Decoded {100 * done // total}%; about {duration(left)} left")

    def check_workers(self) -> None:
        import ray

        if (now := time.monotonic()) - self.looked_at < 1:
            return
        self.looked_at, running = now, self.running
        if ray.cluster_resources().get(self.resource):
            self.had_workers_at = now
            if now - self.heard_at > running.stall_seconds:
                raise SweepError(
                    f"No image was decoded for {running.stall_seconds:g} s (stall_seconds).\n"
                    "`ray status` shows what holds the machines. Run the command again to go on."
                )
            return
        self.heard_at, waited = now, now - self.had_workers_at
        if waited > running.wait_seconds:
            raise Refusal(cluster.no_worker_came(f"a {self.resource}", running.wait_seconds))
        if waited > PATIENCE_SECONDS:
            left = duration(running.wait_seconds - waited)
            self.show(f"Waiting for a worker; giving up in {left} (wait_seconds)")

    def show(self, line: str) -> None:
        console = self.live.console
        pause = REDRAW_SECONDS if console.is_terminal else LINE_SECONDS
        if time.monotonic() - self.shown_at >= pause:
            self.shown_at = time.monotonic()
            if console.is_terminal:
                self.live.update(line, refresh=True)
            else:
                console.print(line)

"""Images through a chain of graphs. Each core decodes and runs an image of its own."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import batched
from typing import Any, NamedTuple, Self

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from metatrail.datasets.files import images
from metatrail.datasets.files.similarity import thumbnail
from metatrail.datasets.sharding import backbone
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Picture

Array = NDArray[Any]
Source = Picture | bytes
"""An image file, or its content."""

GPU, GPU_BATCH = "cuda", 32


@dataclass(frozen=True, eq=False)
class Graph:
    """An ONNX model of one image. It takes the first output of the graph before it."""

    content: bytes = field(repr=False)
    sessions: dict[int, Any] = field(default_factory=dict, repr=False)

    def session(self, threads: int) -> Any:
        if threads not in self.sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 3
            options.add_session_config_entry("session.force_spinning_stop", "1")
            self.sessions[threads] = onnxruntime.InferenceSession(self.content, options)
        return self.sessions[threads]


class Encoded(NamedTuple):
    outputs: list[Array]  # of the last graph
    thumbnail: bytes


@dataclass(frozen=True)
class Encoder:
    preprocessing: dict[str, Any]
    graphs: dict[str, Graph]  # in order, any of `backbone`, `network` and `head`

    def followed_by(self, name: str, graph: Graph) -> Self:
        return replace(self, graphs=self.graphs | {name: graph})

    def warm_up(self) -> None:
        """Load what a lone image needs."""
        self.sessions(cores())

    def unload(self) -> None:
        for graph in self.graphs.values():
            graph.sessions.clear()

    def sessions(self, threads: int) -> list[Any]:
        names = (name for name in self.graphs if name != "backbone" or not self.on_gpu)
        return [self.graphs[name].session(threads) for name in names]

    def each(self, sources: Sequence[Source]) -> Iterator[Encoded | Exception]:
        """In order. An unreadable image gives its error."""
        # A lone image, as in a server's request, gets all the cores.
        workers, threads = (1, cores()) if len(sources) == 1 else (cores(), 1)
        sessions = self.sessions(threads)

        def run(found: Encoded | Exception) -> Encoded | Exception:
            if isinstance(found, Exception):
                return found
            outputs = found.outputs
            for session in sessions:
                outputs = session.run(None, {"inputs": outputs[0]})
            return found._replace(outputs=outputs)

        with ThreadPoolExecutor(workers) as pool:
            if self.on_gpu:
                decoded = pool.map(self.decode, sources, buffersize=2 * GPU_BATCH)
                for batch in batched(decoded, GPU_BATCH, strict=False):
                    yield from map(run, self.through_gpu(batch))
            else:
                yield from pool.map(lambda x: run(self.decode(x)), sources, buffersize=4 * workers)

    def all(self, pictures: Sequence[Picture], verb: str) -> Iterator[tuple[Picture, Encoded]]:
        """With a bar of progress on a terminal. Unreadable files are refused after the others."""
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        console, problems = Console(stderr=True), []
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        hidden = not console.is_terminal
        with Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=hidden
        ) as bar:
            encoded = bar.track(self.each(pictures), len(pictures), description=verb)
            for picture, found in zip(pictures, encoded, strict=True):
                if isinstance(found, Exception):
                    problems.append(f"{picture} ({found})")
                else:
                    yield picture, found
        if problems:
            raise images.unreadable(problems)

    def decode(self, source: Source) -> Encoded | Exception:
        side, levels = images.smallest_side(self.preprocessing), self.preprocessing.get("levels")
        try:
            if isinstance(source, Picture):
                image = images.read_image(source, side, levels)
            else:
                image = images.decoded(source, side, levels)
        except Exception as error:  # decoders raise errors of every type on damaged files
            return error.with_traceback(None)
        fit = backbone.fit if "backbone" in self.graphs else images.fit
        return Encoded([images.to_array(fit(image, self.preprocessing))[None]], thumbnail(image))

    @cached_property
    def on_gpu(self) -> bool:
        """A GPU runs the backbone in PyTorch, from the original weights."""
        if not ("backbone" in self.graphs and find_spec("torch") and has_gpu()):
            return False
        try:
            self.features_on_gpu(np.zeros((1, *self.preprocessing["backbone"]["crop"], 3), "u1"))
        except DataError as error:
            logging.getLogger(__name__).warning(f"The GPU is not used. {error}")
            return False
        return True

    def through_gpu(self, batch: Sequence[Encoded | Exception]) -> list[Encoded | Exception]:
        pixels = [each.outputs[0] for each in batch if isinstance(each, Encoded)]
        rows = iter(self.features_on_gpu(np.concatenate(pixels)) if pixels else ())
        return [
            x._replace(outputs=[next(rows)[None]]) if isinstance(x, Encoded) else x for x in batch
        ]

    def features_on_gpu(self, pixels: Array) -> Array:
        from metatrail.orchestrator.models.fitted.token_merging import with_merged_tokens

        return backbone.features(pixels, self.preprocessing, GPU, with_merged_tokens)


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def cores() -> int:
    """Those that PyTorch would use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(asked), 1) if asked.isdecimal() else os.process_cpu_count() or 1

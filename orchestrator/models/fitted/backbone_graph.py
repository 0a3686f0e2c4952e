"""A pretrained backbone as an ONNX graph, made once and kept in the cache."""

import gc
from pathlib import Path
from typing import Any

from metatrail.datasets.cache import locked, replacing
from metatrail.datasets.files.archives import short_hash
from metatrail.datasets.sharding import backbone
from metatrail.datasets.source_hash import source_hash
from metatrail.orchestrator.models.fitted.encoder import Graph

IN_EIGHT_BITS = ("siglip", "siglip_vision_model", "dinov2")  # the loss is measured on no other


def backbone_graph(model: dict[str, Any], cache: Path) -> Graph:
    """`model` is as `backbone.describe` gives it."""
    recipe = sorted((key, x) for key, x in model.items() if key not in ("name", "revision"))
    path = cache / "backbones" / f"{short_hash(str([recipe, source_hash([__name__])]))}.onnx"
    with locked(path):
        if not path.is_file():
            with replacing(path) as draft:
                draft.write_bytes(converted(model))
            gc.collect()  # a graph is full of cycles, and holds a copy of the weights
    return Graph(path.read_bytes())


def converted(model: dict[str, Any]) -> bytes:
    import torch

    from metatrail.orchestrator.models.fitted import tracing
    from metatrail.orchestrator.models.fitted.token_merging import with_merged_tokens

    embed = backbone.embedder(model, edit=with_merged_tokens)
    graph = tracing.trace(embed, torch.zeros(1, *model["crop"], 3, dtype=torch.uint8))
    if backbone.family(model) in IN_EIGHT_BITS:
        graph = tracing.in_eight_bits(graph)
    backbone.unload()
    return tracing.serialised(graph)

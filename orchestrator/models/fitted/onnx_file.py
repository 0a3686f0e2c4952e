"""A whole classifier as one ONNX file, from a photo of any size to its label."""

import json
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import compose, helper, numpy_helper
from PIL.Image import Resampling
from torch import Tensor

from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models.fitted import tracing
from metatrail.orchestrator.models.fitted.encoder import Encoder
from metatrail.orchestrator.storage.store import write_together

PRODUCER = "metatrail"
LUMA = (0.299, 0.587, 0.114)
# Pillow's filters, of the distance in pixels. ONNX's own Resize lacks some, and would move labels.
FILTERS: dict[int, Callable[[Tensor], Tensor]] = {
    Resampling.BILINEAR: lambda x: (1 - x).clamp(min=0),
    Resampling.BICUBIC: lambda x: torch.where(
        x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)
    ),
    Resampling.LANCZOS: lambda x: (x + 1e-9).sinc() * (x / 3 + 1e-9).sinc() * (x < 3),
}


def write_onnx(encoder: Encoder, labels: list[str], path: Path) -> None:
    if path.exists() and not is_ours(path):
        raise Refusal(
            f"{path} is not a Metatrail export, and would be written over. Choose another."
        )
    example = torch.zeros(30, 40, 3, dtype=torch.uint8)
    framing = tracing.trace(framer(encoder.preprocessing), example, free_axes=(0, 1))
    framing.graph.inputs[0].name = "image"
    framing.graph.inputs[0].shape = ir.Shape(["height", "width", 3])
    contents = [tracing.serialised(framing), *(each.content for each in encoder.graphs.values())]
    model = reduce(chained, map(onnx.load_from_string, contents))
    add_label(model.graph, labels)
    model.producer_name, model.graph.name, model.doc_string = PRODUCER, "classifier", ""
    helper.set_model_props(model, {"labels": json.dumps(labels)})
    write_together({path: model.SerializeToString()})


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return PRODUCER.encode() in file.read(32)


def chained(first: onnx.ModelProto, second: onnx.ModelProto) -> onnx.ModelProto:
    """Of all names, the first's input and the second's outputs stay."""
    first = compose.add_prefix(first, "before/", rename_inputs=False, inplace=True)
    return compose.merge_models(first, second, [(first.graph.output[0].name, "inputs")])


def add_label(graph: onnx.GraphProto, labels: list[str]) -> None:
    texts = [label.encode(errors="replace") for label in labels]
    graph.initializer.append(numpy_helper.from_array(np.array(texts, object), "labels"))
    graph.node.append(helper.make_node("ArgMax", ["probabilities"], ["top"], axis=1, keepdims=0))
    graph.node.append(helper.make_node("Gather", ["labels", "top"], ["label"]))
    graph.output.insert(0, helper.make_tensor_value_info("label", onnx.TensorProto.STRING, [1]))


def framer(preprocessing: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    """`images.fit` or `backbone.fit`, from `[height, width, 3]` to a batch of one."""
    model = preprocessing.get("backbone")
    square = [preprocessing.get("size", 0)] * 2
    resize, crop = (model["resize"], model["crop"]) if model else (square, square)
    resample = model["resample"] if model else Resampling.LANCZOS
    if resample not in FILTERS:
        raise Refusal(
            f"This backbone resizes by {Resampling(resample).name}, which is not exported."
        )

    def frame(image: Tensor) -> Tensor:
        planes = image.permute(2, 0, 1).float()
        places = [torch.arange(side) + 0.5 for side in image.shape[:2]]
        sides = torch.stack([each[-1] + 0.5 for each in places])
        whole = torch.tensor(resize, dtype=torch.float32)
        if len(resize) == 1:  # the shorter side
            whole = (whole * sides / sides.min()).floor()
        for axis in (1, 0):  # in Pillow's order, which rounds in between
            weights = resampling(places[axis], sides[axis], whole[axis], crop[axis], resample)
            planes = (planes @ weights.mT).round().clamp(0, 255).mT
        pixels = planes.permute(1, 2, 0)
        if preprocessing.get("grey"):
            pixels = (pixels * torch.tensor(LUMA)).sum(2, keepdim=True).round()
        return (255 - pixels if preprocessing.get("invert") else pixels).to(torch.uint8)[None]

    return frame


def resampling(places: Tensor, side: Tensor, whole: Tensor, kept: int, resample: int) -> Tensor:
    """`[kept, side]`: one axis resized to `whole` pixels, of which the middle is kept."""
    start = ((whole - kept) / 2).floor().clamp(min=0)
    step = whole.clamp(max=kept) / kept * side / whole
    centres = start * side / whole + (torch.arange(kept) + 0.5) * step
    weights = FILTERS[resample]((places - centres[:, None]).abs() / step.clamp(min=1))
    return weights / weights.sum(1, keepdim=True)

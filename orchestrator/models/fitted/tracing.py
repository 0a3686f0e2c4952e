"""From PyTorch code to an ONNX graph for one image, which then runs without that code."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, RemoveUnusedNodesPass
from onnxscript import rewriter
from torch import Tensor

from metatrail.orchestrator.errors import Refusal

OPSET = 20
MOST_BYTES = 2 * 10**9  # protobuf can write no more
SMALLEST_MATRIX = 2**16  # weights; a smaller product gains nothing from integers


class Traced(torch.nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> Any:
        return self.function(inputs)


def trace(
    function: Callable[[Tensor], Any],
    example: Tensor,
    outputs: Sequence[str] = ("outputs",),
    free_axes: Sequence[int] = (),
) -> ir.Model:
    """A graph from `inputs`, shaped as the example but for any free axes."""
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        function(example)  # fills any caches, which must not get the tracer's stand-in tensors
        try:
            program = torch.onnx.export(
                Traced(function).eval(),
                (example,),
                input_names=["inputs"],
                output_names=outputs,
                dynamic_shapes=[dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC)],
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise Refusal(
                f"PyTorch cannot turn this network into an ONNX graph: {cause}\n"
                "Choose another, or use its model with: metatrail predict MODEL --support IMAGES"
            ) from error
    assert program is not None
    return program.model


def serialised(model: ir.Model) -> bytes:
    weights = (each.const_value for each in model.graph.initializers.values())
    if sum(each.nbytes for each in weights if each is not None) > MOST_BYTES:
        raise Refusal("This network is over ONNX's limit of 2 GB. Choose a smaller one.")
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return bytes(ir.to_proto(model).SerializeToString())


def in_eight_bits(model: ir.Model) -> ir.Model:
    """A copy that multiplies by its large matrices in integers, which a CPU does twice as fast."""
    rule = rewriter.RewriteRule(lambda op, x, weight: op.MatMul(x, weight), _product, _is_large)
    model = rewriter.rewrite(model.clone(), [rule])
    # Queries, keys and values have one input, which is then rounded once.
    return RemoveUnusedNodesPass()(CommonSubexpressionEliminationPass()(model).model).model


def _is_large(context: object, weight: ir.Value, **_: ir.Value) -> bool:
    if (matrix := weight.const_value) is None or len(matrix.shape) != 2:
        return False
    return matrix.size >= SMALLEST_MATRIX and matrix.shape.numpy()[0] % 2 == 0


def _product(op: Any, x: ir.Value, weight: ir.Value) -> Any:
    assert weight.const_value is not None
    matrix = weight.const_value.numpy()
    # AVX2 adds each two neighbouring products in 16 bits, so their weights must add up to a byte.
    largest = np.maximum(abs(matrix).max(0), abs(matrix[::2] + matrix[1::2]).max(0))
    steps = largest.clip(1e-12) / 127
    rounded = np.ascontiguousarray((matrix / steps).round(), np.int8)
    # Each token has its own scale: a few are a hundred times larger than the rest.
    sizes = op.ReduceMax(op.Abs(x), op.Constant(value_ints=[-1]))
    sizes = op.Add(sizes, op.Constant(value_float=1e-12))
    levels, step, zero = op.DynamicQuantizeLinear(op.Div(x, sizes), _outputs=3)
    sums = op.MatMulInteger(levels, op.initializer(ir.tensor(rounded), f"{weight.name}.int8"), zero)
    scale = op.Mul(step, op.initializer(ir.tensor(steps), f"{weight.name}.steps"))
    return op.Mul(op.Mul(op.Cast(sums, to=ir.DataType.FLOAT), scale), sizes)

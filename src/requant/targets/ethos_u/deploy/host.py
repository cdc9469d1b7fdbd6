"""A host part, read back from its ONNX file as operations that a firmware can run.

The ONNX front end would give a float graph. Here the file's own integers and their order of rounding must stay.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx

from requant.manifest import GraphFile
from requant.numerics.encoding import Array
from requant.targets.ethos_u.deploy.steps import ELEMENTWISE, FLOAT, INT32, NoKernelError, Steps, Tensor

_REDUCTIONS = {"ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}
_SIZED = "Reshape", "Slice", "Expand", "Pad", "TopK", *_REDUCTIONS
_ENCODED = "QuantizeLinear", "DequantizeLinear"


def read_host(steps: Steps, graph: GraphFile, files: Mapping[str, bytes], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Add the part's operations to `steps`, and give its outputs."""
    body = onnx.load_from_string(files[graph.file]).graph
    values = {str(port.name): x.codes for port, x in zip(graph.inputs, inputs, strict=True)}
    constants = {tensor.name: _array(tensor, files) for tensor in body.initializer}
    for node in body.node:
        kind, names = node.op_type, list(node.input)
        taken = 1 if kind in (*_SIZED, *_ENCODED) else len(names)  # The others are no tensors of the firmware.
        if not constants.keys() >= set(names[taken:]):
            raise NoKernelError(f"a {kind} with computed sizes")
        operands = [steps.constant(constants[x]) if x in constants else values.get(x) for x in names[:taken]]
        fixed = [constants[x].tolist() if kind in _SIZED else constants[x] for x in names[taken:]]
        attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        results = _convert(steps, kind, [*operands, *fixed], attributes)
        values |= zip(node.output, results if isinstance(results, tuple) else [results], strict=True)
    wanted = map(steps.tensor, graph.outputs)
    return [steps.dequantize(values[x.name]).view(scale=x.scale, zero_point=x.zero_point) for x in wanted]


def _array(tensor: onnx.TensorProto, files: Mapping[str, bytes]) -> Array:
    if not (place := {entry.key: entry.value for entry in tensor.external_data}):
        return onnx.numpy_helper.to_array(tensor)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.ndarray(tuple(tensor.dims), dtype, files[place["location"]], int(place.get("offset", 0)))


def _convert(
    steps: Steps, kind: str, operands: list[Any], attributes: Mapping[str, Any]
) -> Tensor | tuple[Tensor, ...]:
    """A float of the file stays codes with a scale, until something computes with it."""
    x: Tensor = operands[0]
    axis = attributes.get("axis", 0) % max(len(x.shape), 1)
    match kind, operands[1:]:
        case "Identity" | "Sum", []:
            return x
        case "Reshape", [shape]:
            return x.view(shape=np.broadcast_to(0, x.count).reshape(shape).shape)
        case "Transpose", []:
            return steps.transpose(x, attributes["perm"])
        case "Slice", [[start], [stop], [along], [step]]:
            return steps.gather(x, steps.constant(range(x.shape[along])[start:stop:step], INT32), along)
        case "Expand", [shape]:
            wanted = np.broadcast_shapes(x.shape, tuple(shape))
            x = x.view(shape=(1,) * (len(wanted) - len(x.shape)) + x.shape)
            for along, size in enumerate(wanted):
                x = x if x.shape[along] == size else steps.gather(x, steps.constant([0] * size, INT32), along)
            return x
        case "Pad", [amounts, value]:
            return _pad(steps, steps.dequantize(x), np.reshape(amounts, (2, -1)).T, value)
        case "Concat", _:
            alike = len({(y.dtype, y.scale, y.zero_point) for y in operands}) == 1
            return steps.concat(operands if alike else [steps.dequantize(y) for y in operands], axis)
        case "Gather", [indices]:
            return steps.gather(x, indices, axis)
        case "GatherElements", [indices]:
            return steps.gather_elements(x, indices, axis)
        case "TopK", [[count]]:
            indices = steps.top_indices(x, count, axis, bool(attributes["largest"]))
            return steps.gather_elements(x, indices, axis), indices
        case "ArgMax" | "ArgMin", []:
            index = steps.top_indices(x, 1, axis, kind == "ArgMax")
            return index if attributes.get("keepdims", 1) else index.view(shape=x.shape[:axis] + x.shape[axis + 1 :])
        case _, [axes] if kind in _REDUCTIONS and (kind != "ReduceSum" or (x.scale is None and x.dtype != FLOAT)):
            return reduce(lambda y, along: steps.reduce(_REDUCTIONS[kind], y, along), axes, steps.dequantize(x))
        case "Cast", []:
            return steps.cast(steps.dequantize(x), onnx.helper.tensor_dtype_to_np_dtype(attributes["to"]))
        case "DequantizeLinear", [scale, zero_point] if scale.size == 1:
            return x.view(scale=scale.item(), zero_point=zero_point.item())
        case "DequantizeLinear", [scales, zero_points] if x.data is not None and "block_size" not in attributes:
            along = (-1,) + (1,) * (len(x.shape) - 1 - axis)
            return steps.constant((x.data.astype(FLOAT) - zero_points.reshape(along)) * scales.reshape(along), FLOAT)
        case "QuantizeLinear", [scale, zero_point] if scale.size == 1:
            return steps.requantize(x, zero_point.dtype, scale.item(), zero_point.item()).codes
        case "Relu", []:
            return steps.elementwise("Max", steps.dequantize(x), steps.constant(0, FLOAT))
        case "Clip", bounds:
            ends = ((name, end) for name, end in zip(("Max", "Min"), bounds, strict=False) if end is not None)
            return reduce(lambda y, end: steps.elementwise(end[0], y, end[1]), ends, steps.dequantize(x))
        case _ if kind in (*ELEMENTWISE, "Sum"):
            return steps.elementwise("Add" if kind == "Sum" else kind, *map(steps.dequantize, operands))
    raise NoKernelError(kind)


def _pad(steps: Steps, x: Tensor, amounts: Array, value: float) -> Tensor:
    for axis, sizes in enumerate(amounts):
        before, after = (
            steps.constant(np.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), value), x.dtype) for n in sizes
        )
        x = steps.concat([piece for piece in (before, x, after) if piece.count], axis)
    return x

"""Integers that a runtime would take without a word: an index outside its table, or more than the HTP's 32 bits.

A file lists the values in doubt, with their bounds, in its metadata. Before each call, the part of the graph that
computes them runs alone. That is seldom more than a reshape of the ids.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as onnx
from onnx import load_from_string
from onnx_ir.passes.common import RemoveUnusedNodesPass

from requant import ops
from requant.errors import DataError
from requant.ir import Convert, DType, Graph, Input, Node, Role
from requant.numerics.encoding import Array
from requant.targets.base import Engine
from requant.targets.onnx.runtime import SessionEngine, open_session
from requant.targets.onnx.writer import Writer

_KEY = "requant.integer_checks"
_INT32_LOW, _INT32_HIGH = DType.INT32.bounds

_Interval = tuple[float, float]


@dataclass(frozen=True)
class _Check:
    node: Node
    low: float
    high: float
    subject: str
    advice: str


def metadata(w: Writer) -> dict[str, str]:
    """For a graph that is written, and whose values have their final names."""
    intervals = _intervals(w.graph)
    listed = [
        [w[check.node].value.name, check.low, check.high, check.subject, check.advice]
        for check in _checks(w.graph, narrow=w.integer_bits < 64)
        if not check.node.is_constant
        and not check.low <= intervals[check.node][0] <= intervals[check.node][1] <= check.high
    ]
    return {_KEY: json.dumps(listed)} if listed else {}


def checked(engine: Engine, file: str, files: Mapping[str, bytes]) -> Engine:
    """`engine`, behind the checks that the file lists."""
    if _KEY.encode() not in files[file]:
        return engine
    model = onnx.serde.deserialize_model(load_from_string(files[file]))
    checks = json.loads(model.metadata_props[_KEY])
    values = onnx.convenience.create_value_mapping(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in dict.fromkeys(name for name, *_ in checks))
    RemoveUnusedNodesPass()(model)
    for value in [value for value in model.graph.inputs if not (value.uses() or value.is_graph_output())]:
        model.graph.inputs.remove(value)
    part = {**files, file: onnx.to_proto(model).SerializeToString()}
    compute = SessionEngine(open_session(file, part, "ORT_DISABLE_ALL", {}))

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        computed = compute(inputs)
        for name, low, high, subject, advice in checks:
            if (outside := computed[name][(computed[name] < low) | (computed[name] > high)]).size:
                raise DataError(f"{subject} is {outside[0]}, which is out of range. {advice}")
        return engine(inputs)

    return run


def _checks(graph: Graph, narrow: bool) -> Iterator[_Check]:
    """In the order in which the values are computed, so that the first to fail is the cause."""
    for node in graph.nodes:
        op, place = node.op, f"{node.op.kind} in {node.source}"
        if isinstance(op, ops.Gather | ops.GatherElements | ops.Scatter):
            table, indices, *_ = node.inputs
            size = table.shape[op.axis]
            # onnxruntime itself refuses an index past a free axis.
            high, last = (size - 1, size - 1) if isinstance(size, int) else (DType.INT64.bounds[1], "the last row")
            yield _Check(indices, 0, high, f"An index of {place}", f"Ids and indices must lie between 0 and {last}.")
        grows = isinstance(op, Input | ops.Add | ops.Sub | ops.Mul | ops.Sum | ops.CumSum)
        if narrow and grows and node.dtype is DType.INT64 and graph.uses(node):
            subject = f"A value of the input {op.name}" if isinstance(op, Input) else f"A result of {place}"
            advice = "The HTP holds integers in 32 bits. Keep the numbers smaller, or compute them outside the model."
            yield _Check(node, _INT32_LOW, _INT32_HIGH, subject, advice)


def _intervals(graph: Graph) -> dict[Node, _Interval]:
    """Bounds that hold for any input. They avoid a check that would compute an argmax's whole network twice."""
    found: dict[Node, _Interval] = {}
    for node in graph.nodes:
        if node.is_real:
            low, high = node.encoding.range if node.type.encoding and not node.is_constant else (-math.inf, math.inf)
            if isinstance(node.op, ops.Clamp):
                low, high = max(low, node.op.low), min(high, node.op.high)
            elif isinstance(node.op, Convert | ops.Reshape | ops.Permute | ops.Slice) and not node.type.encoding:
                low, high = found[node.inputs[0]]
            found[node] = low, high
        else:
            low, high = _integer_interval(node, [found[operand] for operand in node.inputs])
            fits = node.dtype.bounds[0] <= low <= high <= node.dtype.bounds[1]
            found[node] = (low, high) if fits else node.dtype.bounds
    return found


def _integer_interval(node: Node, operands: list[_Interval]) -> _Interval:
    if node.is_constant:
        return int(node.data.min()), int(node.data.max())
    if node.dtype is DType.BOOL:
        return 0, 1
    match node.op, operands:
        case ops.Argmax(axis) | ops.TopK(axis, indices=True), _ if node.inputs[0].type.static:
            return 0, node.inputs[0].shape[axis] - 1
        case ops.Add(), [(a, b), (c, d)]:
            return a + c, b + d
        case ops.Sub(), [(a, b), (c, d)]:
            return a - d, b - c
        case ops.Mul(), [(a, b), (c, d)]:
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        case ops.FloorDiv(), [(a, b), (c, d)] if c > 0:
            return min(a // c, a // d), max(b // c, b // d)
        case ops.Maximum(), [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case ops.Minimum(), [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case ops.Pad(value=value), [(a, b)]:
            return min(a, value), max(b, value)
        case (ops.Gather() | ops.GatherElements(), [(a, b), _]) | (ops.Cast(), [(a, b)]) if math.isfinite(b - a):
            return math.trunc(a), math.trunc(b)
        case op, _ if op.role is Role.SELECTS:
            return min(low for low, _ in operands), max(high for _, high in operands)
    return node.dtype.bounds

"""If, Loop and Scan. A condition that shapes decide is folded, and loops are unrolled."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import onnx_ir as ir

from requant.frontends.file_refusal import Cause
from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.refusal import RefusedError
from requant.frontends.onnx.tensors import integer
from requant.frontends.value import DataDependentError, NoCounterpartError, Value, stack
from requant.ir import DType
from requant.ir.limits import check_tensors


def _chosen(condition: Value, if_true: Sequence[Any], if_false: Sequence[Any]) -> list[Value]:
    pairs = list(zip(if_true, if_false, strict=True))
    if not all(isinstance(a, Value) and isinstance(b, Value) and a.shape == b.shape for a, b in pairs):
        raise DataDependentError
    return [a if a.node is b.node else condition.reshape().where(a, b) for a, b in pairs]


@converts("If")
def branch(call: Call, condition: Value, *, then_branch: ir.Graph, else_branch: ir.Graph) -> list[Any]:
    if condition.is_constant:
        return call.subgraph(then_branch if integer(condition) else else_branch, [])
    results, causes = [], list[Cause]()
    for graph in then_branch, else_branch:
        try:
            results.append(call.subgraph(graph, []))
        except RefusedError as error:
            causes += error.causes
    if causes:
        raise RefusedError(causes)
    return _chosen(condition, *results)


def _keeps_going(body: ir.Graph) -> bool:
    """Whether the body only hands its condition on, as in a `for` loop."""
    condition: ir.Value | None = body.outputs[0]
    while condition is not None and (node := condition.producer()) is not None and node.op_type == "Identity":
        condition = node.inputs[0]
    return condition is body.inputs[1]


@converts("Loop")
def loop(call: Call, most: Value | None = None, going: Value | None = None, *initial: Any, body: ir.Graph) -> list[Any]:
    """A loop that its data ends runs all its `most` turns, and keeps its values from the turn on which it ended."""
    carried, rows = list(initial), []
    heeded, going = going is not None, going or call.constant(True)
    turns = None if most is None else integer(most)
    if turns is not None and (not heeded or _keeps_going(body)):
        check_tensors(turns)
    for turn in count() if turns is None else range(turns):
        if going.is_constant and not integer(going):
            break
        goes_on, *results = call.subgraph(body, [call.constant(turn, DType.INT64), going, *carried])
        new, row = results[: len(carried)], results[len(carried) :]
        if going.is_constant:
            carried, going = new, goes_on if heeded else going
        elif row or turns is None or turns >= 2**31 - 1:
            raise NoCounterpartError("its number of turns depends on a tensor's data")
        else:
            carried, going = _chosen(going, new, carried), going & goes_on
        rows.append(row)
    if not rows and len(body.outputs) > len(carried) + 1:
        raise NoCounterpartError("it makes no turn, and so gives a tensor without elements")
    return [*carried, *(stack(column, 0) for column in zip(*rows, strict=True))]


@converts("Scan")
def scan(
    call: Call,
    *operands: Any,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Any]:
    def run(operands: Sequence[Value]) -> list[Value]:
        carried, scanned = list(operands[:-num_scan_inputs]), operands[-num_scan_inputs:]
        axes, backwards = _each(scan_input_axes, scanned), _each(scan_input_directions or directions, scanned)
        turns, rows = scanned[0].fixed(axes[0]), []
        check_tensors(turns)
        for turn in range(turns):
            places = (turns - 1 - turn if flag else turn for flag in backwards)
            results = call.subgraph(body, [*carried, *map(Value.select, scanned, axes, places)])
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        columns = list(zip(*rows, strict=True))
        settings = zip(columns, _each(scan_output_axes, columns), _each(scan_output_directions, columns), strict=True)
        return [*carried, *(stack(column[::-1] if flag else column, axis) for column, axis, flag in settings)]

    if call.opset > 8:
        return run(operands)
    lengths, *batches = operands  # Opset 8 has a batch axis.
    if lengths is not None:
        raise NoCounterpartError("its sequences have lengths of their own")
    samples = (run([x.select(0, index) for x in batches]) for index in range(batches[0].fixed(0)))
    return [stack(column, 0) for column in zip(*samples, strict=True)]


def _each(settings: Sequence[int], values: Sequence[object]) -> Sequence[int]:
    return settings or [0] * len(values)

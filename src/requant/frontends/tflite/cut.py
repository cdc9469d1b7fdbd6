"""The part of a model that gives some of its tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from difflib import get_close_matches

from requant.errors import Error
from requant.frontends.tflite.reader import Operator, Subgraph, Tensor
from requant.frontends.tflite.variables import resource_key


def cut(graph: Subgraph, names: Sequence[str]) -> Subgraph:
    """With the tensors `names` as its outputs, and only the operators that they need."""
    written = [*graph.inputs, *(tensor for operator in graph.operators for tensor in operator.outputs)]
    outputs = []
    for name in names:
        found = [tensor for tensor in written if tensor.name == name]
        if not found:
            nearest = ", ".join(map(repr, get_close_matches(name, [tensor.name for tensor in written], 5, 0.0)))
            raise Error(f"cut_at names {name!r}, which the file does not compute. The nearest names are {nearest}.")
        if len(found) > 1:
            raise Error(f"cut_at names {name!r}, and {len(found)} tensors have that name. Cut at their neighbours.")
        outputs += found
    return replace(graph, outputs=tuple(outputs), operators=_needed(graph, outputs))


def _needed(graph: Subgraph, outputs: Sequence[Tensor]) -> tuple[Operator, ...]:
    """Whatever writes a variable that is needed is needed too, for the next call."""
    keys = {tensor: resource_key(x) for x in graph.operators if x.name == "VAR_HANDLE" for tensor in x.outputs}
    needed: set[Hashable] = set(outputs)
    kept: set[Operator] = set()
    while True:
        count = len(kept)
        for operator in reversed(graph.operators):
            variables = [keys[tensor] for tensor in operator.inputs if tensor and tensor in keys]
            writes = (*operator.outputs, *(variables if operator.name != "READ_VARIABLE" else ()))
            if operator.name == "CALL_ONCE" or not needed.isdisjoint(writes):
                kept.add(operator)
                needed.update(operator.inputs, variables)
        if len(kept) == count:
            return tuple(operator for operator in graph.operators if operator in kept)

"""What the chip lacks, on the host: which operators go there, and the ONNX files that the `cpu` target makes of them.

A saved folder runs no code, so the host takes only what ONNX can express.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from requant import ops
from requant.codegen.boundary import build_in_order
from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.options import Options
from requant.precision import DYNAMIC, FLOAT, Precision
from requant.targets.base import Built, Target
from requant.targets.registry import host_target

_PLACES_SHOWN = 3


def falls_back(target: Target, options: Options) -> bool:
    return options.fallback == "host" and not target.is_host


def why_not_on_host(node: Node) -> str | None:
    """Why the host cannot run an operation in float, if it cannot."""
    steps = node.op.body.operations if isinstance(node.op, ops.Table) else (node,)
    return next(filter(None, (host_target().why_unsupported(step, DYNAMIC) for step in steps)), None)


def host_precisions(graph: Graph, lacking: Iterable[Node]) -> dict[Node, Precision]:
    """The host works in float, and what it returns stays float. A table of embeddings keeps its small integers."""
    floats = {node for node in lacking if not (isinstance(node.op, ops.Gather) and node.inputs[0].is_constant)}
    closing: set[Node] = set()  # Only selections lie between these and the outputs.
    for node in reversed(graph.operations):
        if (node.op.role is Role.SELECTS or isinstance(node.op, ops.Join)) and closing.issuperset(graph.readers[node]):
            closing.add(node)
    for node in graph.operations:
        if node in closing and any(x.is_real and x in floats for x in node.inputs):
            floats.add(node)
    return dict.fromkeys(floats, FLOAT)


def build_on_host(parts: Sequence[Part], target: Target, options: Options, trace: Trace) -> list[Built]:
    """Their tensors have the order of axes, and are integers, wherever the target's own would."""
    host, legal = host_target(), []
    for part in parts:
        encoded = frozenset(name for name, x in {**part.graph.inputs, **part.graph.outputs}.items() if x.type.encoding)
        graph = trace.run(host.legalize, trace("inline_tables", rewrite(part.graph, _inline_table)))
        legal.append(replace(part, graph=graph, integers=part.integers if target.float_boundary else encoded))
    return [
        replace(built, tools={"host": {name: value for name, value in built.tools.items() if name != "kernels"}})
        for built in build_in_order(legal, host, options, trace)
    ]


def host_notes(parts: Iterable[Part], causes: Mapping[str, str]) -> Iterator[str]:
    """`causes` says, by node name, why an operation is not on the chip."""
    hosted = [part for part in parts if part.device == "host"]
    for part in hosted:
        places: dict[str, dict[str, None]] = {}
        for node in part.graph.operations:
            if node.name in causes:
                places.setdefault(causes[node.name], {})[f"{node.op.kind} in {node.source}"] = None
        reasons = [
            ", ".join(list(found)[:_PLACES_SHOWN])
            + f" and {len(found) - _PLACES_SHOWN} more" * (len(found) > _PLACES_SHOWN)
            + f" ({cause})"
            for cause, found in places.items()
        ]
        yield f"{part.name}.onnx runs on the host: {'; '.join(reasons) or 'it converts to or from float'}."
    if hosted:
        yield "The chip's figures leave out the host's time and working memory."


def _inline_table(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, ops.Table):
        return None
    made = dict.fromkeys(node.op.body.inputs.values(), node.inputs[0])
    for step in node.op.body.nodes:
        if step.is_constant:
            made[step] = builder.constant(step.values.reshape((1,) * node.rank), dtype=step.dtype)
        elif step not in made:
            made[step] = builder.copy(step, [made[operand] for operand in step.inputs])
    (result,) = node.op.body.outputs.values()
    return made[result]

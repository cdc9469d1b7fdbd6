"""Refusals that come before the long work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice

from torch import Tensor

from requant.codegen.boundary import check_taps
from requant.codegen.host import falls_back, why_not_on_host
from requant.errors import DataError, Error, UnsupportedError
from requant.ir import Graph, Node, Role
from requant.ops import Add, CumSum, Edge, Join, Mul, Opaque, Pin, Sensor, Sub, Sum
from requant.options import TARGET_SPECIFIC, Options
from requant.precision import FLOAT, Precision
from requant.quantize.precisions import assign_precisions, check_overrides
from requant.quantize.sensors import sensor_precisions
from requant.targets.base import Target

_PLACES_SHOWN = 10
_WIDE_TABLE = Precision(16, 16)  # Any target takes it as the override of an embedding.


def check_options(target: Target, options: Options) -> None:
    for name in TARGET_SPECIFIC:
        if name not in target.own_options and getattr(options, name) != Options.model_fields[name].default:
            raise Error(f"The target {target.name} has no use for {name}. Leave it out, or choose another target.")
    overrides = (name for name in options.overrides.values() if Precision.parse(name) not in (FLOAT, _WIDE_TABLE))
    for name in ([] if options.precision == "auto" else [options.precision]) + list(overrides):
        if not target.takes(Precision.parse(name)):
            raise Error(f"The target {target.name} has no precision {name!r}. It has {', '.join(target.precisions)}.")
    target.check(options)


def check_model(graph: Graph, options: Options) -> None:
    """Give this the captured graph: later, a module may have been folded into its neighbour."""
    if options.min_sqnr is not None and not any(node.is_real for node in graph.outputs.values()):
        raise Error("min_sqnr needs an output of real numbers, and this model has none. Use metric and max_drop.")
    _check_names(graph, options)
    for name, node in graph.outputs.items():
        if 0 in node.shape:
            raise Error(f"The output {name} has the shape {list(node.shape)}, with no elements. Do not return it.")
    check_overrides(graph, options.overrides)
    check_taps(graph, options.tap)


def _check_names(graph: Graph, options: Options) -> None:
    inputs = graph.untag(graph.inputs)
    tensors = inputs | graph.untag(graph.outputs)
    fed_back = {state.input for state in graph.state}
    if state := [name for name in options.inputs if name in fed_back]:
        raise Error(f"inputs names {state[0]!r}, which is state: the program itself writes it. Leave it out.")
    for node in graph.operations:
        if isinstance(node.op, Sensor) and (name := graph.untagged(node.inputs[0].name)) in options.inputs:
            raise Error(f"inputs names {name!r}, whose integers have a scale in the file. Leave it out.")
    fitting = {
        "channels_last": ("rank-4 input or output", [name for name, node in tensors.items() if node.rank == 4]),
        "quantized_io": ("float input or output", [name for name, node in tensors.items() if node.is_real]),
        "inputs": ("float input", [name for name, x in inputs.items() if x.is_real and name not in fed_back]),
    }
    for option, (kind, known) in fitting.items():
        names = getattr(options, option)
        for name in () if isinstance(names, bool) else names:
            if name not in known:
                choices = f"Those are {', '.join(known)}." if known else "The model has none."
                raise Error(f"{option} names {name!r}, which is not a {kind}. {choices}")


def asked_precisions(graph: Graph, options: Options) -> dict[Node, Precision]:
    """The starting precisions before anything moves to the host."""
    default = Precision.parse("a8w8" if options.precision == "auto" else options.precision)
    precisions = assign_precisions(graph, default, options.overrides)
    return precisions | sensor_precisions(graph, default, options.overrides)


def unsupported(graph: Graph, precisions: Mapping[Node, Precision], target: Target) -> dict[Node, str]:
    found = {}
    for node in graph.operations:
        if isinstance(node.op, Opaque):
            found[node] = node.op.reason or "requant has no integer form of it"
        elif not isinstance(node.op, Pin | Edge | Join) and (reason := target.why_unsupported(node, precisions[node])):
            found[node] = reason
        elif node.op.role is Role.WEIGHTED and precisions[node] == _WIDE_TABLE and not target.takes(_WIDE_TABLE):
            found[node] = f"on {target.name}, {_WIDE_TABLE} is only for tables that are looked up"
    return found


def check_supported(graph: Graph, target: Target, options: Options) -> None:
    """Refuse, all at once, the operators of a legalized graph that have nowhere to run."""
    lacking = unsupported(graph, asked_precisions(graph, options), target)
    if falls_back(target, options):
        lacking = {
            node: why if also == why else f"{why}; on the host, {also}"
            for node, why in lacking.items()
            if (also := why_not_on_host(node))
        }
    refuse(lacking, target)


def refuse(unsupported: Mapping[Node, str], target: Target) -> None:
    places: dict[tuple[str, str], dict[str, None]] = {}
    for node, reason in unsupported.items():
        places.setdefault((node.op.kind, reason), {})[str(node.source)] = None
    lines = []
    for (kind, reason), sources in places.items():
        lines += [f"  {kind}: {reason}", *(f"    in {source}" for source in list(sources)[:_PLACES_SHOWN])]
        lines += [f"    and in {len(sources) - _PLACES_SHOWN} more places"] * (len(sources) > _PLACES_SHOWN)
    if lines:
        hosted = 0 if target.is_host else sum(not why_not_on_host(node) for node in unsupported)
        way_out = f'fallback="host" runs {"them" if hosted == len(unsupported) else "some of them"} on the host. '
        raise UnsupportedError(
            "\n".join([f"The target {target.name} cannot run these operators:", *lines])
            + f"\n{way_out if hosted else ''}"
            "Move them out of the model, write them with other operators, or choose another target or precision."
            " A function of one tensor can be added with requant.register_pointwise."
        )


def refuse_overflow(target: Target, node: Node, value: Tensor) -> None:
    """An NPU works on int64 tensors in 32 bits."""
    if target.integer_bits >= 64 or not isinstance(node.op, Add | Sub | Mul | Sum | CumSum):
        return
    if (lost := value != value.int()).any():
        raise UnsupportedError(
            f"{node.op.kind} in {node.source} reaches {int(value[lost][0]):,} on the calibration data, and "
            f"{target.name} holds integers in 32 bits. Keep the numbers smaller, such as with an earlier remainder, "
            "or compute them outside the model."
        )


def refuse_uncalibrated(nodes: Sequence[Node]) -> None:
    if nodes:
        places = (f"{node.op.kind} in {node.source}" if node.inputs else f"input {node.name}" for node in nodes)
        raise DataError(
            f"{len(nodes)} tensors have no encoding yet, such as {'; '.join(islice(places, 3))}. Pass calibration data."
        )

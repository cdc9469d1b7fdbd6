"""Outputs whose encoding the user pins.

Each becomes Pin -> Edge, as a quantized file's does. The last layer then writes those codes itself, and rounds once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from requant import ops
from requant.data.dataset import Dataset
from requant.data.samples import Model
from requant.errors import DataError, Error
from requant.ir import Builder, Graph, Node
from requant.numerics.encoding import Encoding
from requant.quantize.executors import BySample
from requant.quantize.sensors import given_encoding, misfit_notes
from requant.quantize.statistics import Statistics, calibrate
from requant.sensor import Output


def named_outputs(model: Model, outputs: Mapping[int, Output]) -> dict[str, Output]:
    """By the graph's names. An index counts as in `state`, and applies to each entry that has real numbers there."""
    graph, named = model.graph, dict[str, Output]()
    results = {entry: feeder.signature.outputs for entry, feeder in model.feeders.items()}
    real = [
        (index, index - len(leaves), name)
        for entry, leaves in results.items()
        for index, leaf in enumerate(leaves)
        for name in (graph.tag({leaf.name: leaf}, entry) if leaf.name else ())
        if graph.outputs[name].is_real
    ]
    for index, given in outputs.items():
        if not (names := [name for *indices, name in real if index in indices]):
            choices = ", ".join(dict.fromkeys(f"{at} ({graph.untagged(name)})" for at, _, name in real))
            way_out = f"Choose from: {choices}." if real else "The model has none."
            raise Error(f"outputs names {index}, which is not the index of a float output. {way_out}")
        for name in names:
            if any(state.output == name for state in graph.state):
                raise Error(f"outputs names {index}, which is state: it has its input's encoding. Leave it out.")
            if isinstance(graph.outputs[name].op, ops.Edge):
                raise Error(f"outputs names {index}, whose integers have a scale in the file. Leave it out.")
            if named.setdefault(name, given) != given:
                raise Error(f"outputs pins {graph.untagged(name)} twice, once as {index}. Give it one Output.")
    return named


def pin_outputs(graph: Graph, outputs: Mapping[str, Output], samples: Dataset | None, device: torch.device) -> Graph:
    """The samples give the range of an output that has only a dtype."""
    if fixed := [name for name in outputs if graph.outputs[name].is_constant]:
        raise Error(f"outputs pins {fixed[0]}, which is a constant: no layer writes it. Leave it out.")
    seen: Mapping[str, Statistics] = {}
    if unscaled := [name for name, given in outputs.items() if given.scale is None]:
        if samples is None:
            raise DataError(f"outputs gives {unscaled[0]} no scale. Give it one, or pass calibration data.")
        seen = calibrate(BySample(graph, samples, device), description="Finding the outputs' ranges")

    def encoding(name: str) -> Encoding:
        own = seen.get(graph.outputs[name].name)
        return given_encoding(outputs[name], None if own is None else (own.low, own.high))

    builder = Builder(graph.stage)
    made = builder.replay(graph, builder.copy)
    results = {name: made[node] for name, node in graph.outputs.items()}
    for name in outputs:
        builder.at(name, results[name].source)
        results[name] = builder.add(ops.Edge(encoding(name)), builder.add(ops.Pin(encoding(name)), results[name]))
    return builder.finish(results, graph.state)


def output_notes(graph: Graph, statistics: Mapping[Node, Statistics]) -> Iterator[str]:
    """Where the model's values do not suit the integers that they leave as."""
    for name, node in graph.outputs.items():
        pin = node.inputs[0] if isinstance(node.op, ops.Edge) else node
        if isinstance(pin.op, ops.Pin) and (seen := statistics.get(pin.inputs[0])):
            yield from misfit_notes(name, pin.op.encoding, seen, "Check its scale in outputs.")

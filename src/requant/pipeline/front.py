"""From a captured graph to a calibrated float graph that the target takes. No precision is final yet."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from requant.codegen.checks import (
    asked_precisions,
    check_names,
    check_outputs,
    finite,
    refuse,
    refuse_overflow,
    unsupported,
)
from requant.codegen.host import falls_back, host_precisions, why_not_on_host
from requant.codegen.taps import check_taps
from requant.errors import DataError
from requant.ir import Graph, Node
from requant.ir.evaluate import Feed
from requant.ir.trace import Trace
from requant.options import Options
from requant.precision import Precision
from requant.quantize.executors import BySample
from requant.quantize.precisions import check_overrides
from requant.quantize.sensors import attach_sensors, fold_into_padded
from requant.quantize.statistics import Statistics, calibrate, mask_ranges
from requant.recover.equalize import channel_axes, equalize
from requant.recover.parts import sliced_axes, split_gains, split_outputs, split_uneven
from requant.reset import Reset
from requant.simplify import bound_mask_inputs, mask_input_candidates, prune_channels, simplify
from requant.targets.base import Target

# It must bear being iterated more than once. None will do where every encoding is pinned.
Samples = Iterable[Feed | Reset] | None


@dataclass(frozen=True)
class Calibrated:
    graph: Graph
    statistics: Mapping[str, Statistics]


def front(graph: Graph, samples: Samples, target: Target, options: Options, trace: Trace) -> Calibrated:
    check_names(graph, options)
    check_outputs(graph)
    check_overrides(graph, options.overrides)
    check_taps(graph, options.tap)
    graph = split_gains(graph)
    if options.inputs:
        graph = attach_sensors(graph, options.inputs, _open_ranges(samples, options))
        graph = trace("sensors", fold_into_padded(simplify(graph)))
    graph = trace("prune", prune_channels(trace("simplify", simplify(graph)), target.channel_multiple))
    masks = mask_input_candidates(graph)
    if masks and samples is not None:
        graph = trace("masks", bound_mask_inputs(graph, mask_ranges(finite(samples, masks), masks)))
    graph = trace("prepare", target.legalize(graph))
    lacking = unsupported(graph, asked_precisions(graph, options), target)
    if falls_back(target, options):
        lacking = {
            node: why if also == why else f"{why}; on the host, {also}"
            for node, why in lacking.items()
            if (also := why_not_on_host(node))
        }
    refuse(lacking, target)
    if samples is None:
        return Calibrated(graph, {})

    axes = channel_axes(graph) | sliced_axes(graph)
    deque(finite(samples, masks), maxlen=0)
    statistics = calibrate(BySample(graph, samples), axes, partial(refuse_overflow, target))
    balanced = equalize(split_uneven(split_outputs(graph, statistics), statistics), statistics)
    if balanced is not graph:
        graph = trace("balance", balanced)
        statistics = calibrate(BySample(graph, samples), channel_axes(graph), description="Calibrating again")
    return Calibrated(graph, statistics)


def starting_precisions(graph: Graph, target: Target, options: Options) -> dict[Node, Precision]:
    """What the options ask for, with "auto" as a8w8. A search changes no node that is FLOAT here, or overridden."""
    asked = asked_precisions(graph, options)
    return asked | host_precisions(graph, unsupported(graph, asked, target)) if falls_back(target, options) else asked


def _open_ranges(samples: Samples, options: Options) -> dict[str, tuple[float, float]]:
    """The range of each input that is given a dtype and nothing else."""
    names = [name for name, given in options.inputs.items() if given.scale is None and given.mean is None]
    if not names:
        return {}
    if samples is None:
        raise DataError(f"inputs gives {names[0]} no scale. Give it one, or pass calibration data.")
    return {name: (lowest, highest) for name, (lowest, _, highest) in mask_ranges(finite(samples), names).items()}

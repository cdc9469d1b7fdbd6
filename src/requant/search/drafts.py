"""Quick figures for a cut graph: its cost at the precisions that the options give, and its accuracy in float."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from requant.codegen.build import build
from requant.codegen.checks import check_supported
from requant.data.dataset import Dataset
from requant.errors import TooLargeError
from requant.ir import Graph
from requant.ir.evaluate import Interpreter
from requant.ir.trace import Trace
from requant.prune.costs import Draft
from requant.quantize.executors import BySample
from requant.quantize.plan import Calibrated, Plan
from requant.quantize.statistics import calibrate
from requant.quantize.widths import FLOAT_BITS, follows
from requant.recover.scores import probabilities
from requant.recover.tally import OutputAccuracy, Tallies
from requant.search.cost_model import CostModel, Profile
from requant.search.layers import Layers
from requant.search.result import Result


def draft_of(graph: Graph, layers: Layers, calibration: Dataset, device: torch.device) -> Draft:
    target, options = layers.target, layers.options.model_copy(update={"effort": "fast"})
    check_supported(graph := target.legalize(graph), target, options)
    statistics = calibrate(BySample(graph, calibration.head(2), device))  # Ranges do not change the cost.
    plan = Calibrated(graph, statistics).plan(layers, target.scheme)
    if not target.estimates_cycles:
        costs = dict(_estimated(plan))
        return Draft(costs, sum(costs.values()))
    try:
        profile = Profile.of(build(plan, target, options, Trace(), None, draft=True))
    except TooLargeError:
        return Draft({}, overflows=True)
    return Draft(profile.cycles, profile.figures.cycles or 0, profile.flash)


def accuracy_in_float(graph: Graph, uncut: Graph, samples: Dataset, device: torch.device) -> tuple[OutputAccuracy, ...]:
    tallies = Tallies({state.output for state in graph.state}, probabilities(graph))
    for expected, actual in zip(*(Interpreter(x, device).stream(samples) for x in (uncut, graph)), strict=True):
        for name in expected:
            tallies.add(name, [(expected[name].cpu().numpy(), actual[name].cpu().numpy())], [])
    return tallies.results()


def cost_of(result: Result) -> float:
    return result.figures.cycles or round(sum(cost for _, cost in _estimated(result.plan)))


def _estimated(plan: Plan) -> Iterator[tuple[str, float]]:
    """By the cost model, for a target that gives no cycles."""
    model = CostModel(plan.scheme)
    for node in (node for node in plan.graph.operations if not follows(node)):
        precision = plan.precisions[node]
        yield node.name, model.layer(node, precision) + model.tensor(node, precision.activations or FLOAT_BITS)

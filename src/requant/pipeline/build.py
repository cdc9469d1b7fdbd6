"""One compile: calibrate, decide, build."""

from __future__ import annotations

from requant.ir import Graph
from requant.ir.trace import Trace
from requant.options import Options
from requant.pipeline.back import Outcome, back
from requant.pipeline.front import Samples, front, starting_precisions
from requant.quantize.plan import make_plan
from requant.quantize.ranges import RangePolicy
from requant.targets.base import Target


def build(graph: Graph, samples: Samples, target: Target, options: Options, trace: Trace) -> Outcome:
    calibrated = front(graph, samples, target, options, trace)
    precisions = starting_precisions(calibrated.graph, target, options)
    plan = make_plan(calibrated.graph, precisions, calibrated.statistics, target.scheme, RangePolicy())
    return back(plan, target, options, trace)

"""Notice calibration data that cannot set ranges. A score on such data looks fine, and says nothing."""

from __future__ import annotations

import torch

from requant.data.dataset import Dataset
from requant.ir.evaluate import Feed
from requant.quantize.plan import Plan, make_plan
from requant.quantize.ranges import RangePolicy
from requant.simplify import mask_input_candidates

_WAY_OUT = "Ranges from it will clip real inputs. Calibrate on a few dozen samples like those that the model will see."


def calibration_warnings(samples: Dataset | None, plan: Plan) -> list[str]:
    graph = plan.graph
    carried = {state.input for state in graph.state}
    read = [name for name, node in graph.inputs.items() if name not in carried and graph.uses(node)]
    # Zeros are a mask's usual value.
    zeros = {name for name in read if graph.inputs[name].is_real} - set(mask_input_candidates(graph))
    first: Feed = {}
    count, repeated = 0, bool(read)
    for feed in samples.feeds() if samples else ():
        first, count = first or feed, count + 1
        zeros = {name for name in zeros if not feed[name].any()}
        repeated = repeated and all(torch.equal(feed[name], first[name]) for name in read)
        if not (zeros or repeated):
            return []
    if not count or not make_plan(graph, plan.precisions, {}, plan.scheme, RangePolicy()).uncalibrated:
        return []  # No range comes from the data.
    if count == 1:  # One batch may hold the copies.
        count = min((len(first[name]) if first[name].ndim > 1 else 1 for name in read), default=1)
        repeated = count > 1 and all((first[name] == first[name][:1]).all() for name in read)
    if zeros:
        return [f"The calibration data is all zeros in {', '.join(sorted(zeros))}. {_WAY_OUT}"]
    return [f"The calibration data is one sample, repeated {count:,} times. {_WAY_OUT}"] * repeated

"""Compile a small module, and look at its graphs."""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

import requant
from requant.frontends.torch import capture
from requant.ir.trace import Trace
from requant.options import Options
from requant.pipeline.tune import Data, Tuner
from requant.search.budget import Budget, Figures
from requant.targets.registry import find_target
from tests.support.small_models import sqnr


def build(graph, feeds, options):
    """What `requant.compile` builds, with no measurement of it."""
    tuner = Tuner(find_target(options.target), options, Trace(), lambda outcome: (None, Figures()))
    return tuner.tune(graph, Data(feeds, feeds, "calibration", graph), Budget(), None).outcome


def outcome_of(model, draw, target="tosa", precision="a8w8", **options):
    samples = [draw() for _ in range(16)]
    graph = capture(model.eval(), samples[0], {}).graph
    feeds = [dict(zip(graph.inputs, sample, strict=False)) for sample in samples]
    return build(graph, feeds, Options(target=target, precision=precision, effort="fast", **options))


def kinds(graph):
    return Counter(node.op.kind for node in graph.operations)


def assert_close_when_compiled(model, draw, least, target="tosa", precision="a8w8", calibration=64, **options):
    """Every real output is `least` dB or better on new samples, and every other output is exact."""
    samples = [draw() for _ in range(calibration)]
    compiled = requant.compile(model.eval(), samples, target=target, precision=precision, effort="fast", **options)
    samples = [draw() for _ in range(16)]
    with torch.no_grad():
        results = [[[x.clone() for x in tree_leaves(run(*s))] for s in samples] for run in (model, compiled)]
    for index in range(len(results[0][0])):
        exact, found = (torch.stack([leaves[index] for leaves in result]) for result in results)
        assert exact.dtype == found.dtype
        assert sqnr(exact, found) >= least if exact.is_floating_point() else torch.equal(exact, found), index
    return compiled

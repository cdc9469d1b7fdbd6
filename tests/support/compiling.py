"""Compile a small module, and look at its graphs."""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

import requant
from requant import pipeline
from requant.codegen.build import build
from requant.codegen.checks import check_model, check_supported
from requant.data.dataset import Dataset
from requant.frontends.torch import capture
from requant.ir.trace import Trace
from requant.options import Options
from requant.search.layers import Layers
from requant.targets.registry import find_target
from tests.support.small_models import sqnr


def calibrated(graph, feeds, options):
    target, samples, trace = find_target(options.target), Dataset(lambda: iter(feeds)), Trace()
    graph, masks, _ = pipeline.simplified(graph, samples, target, options, trace)
    graph = trace.run(target.legalize, graph)
    check_supported(graph, target, options)
    return pipeline.calibrated(graph, samples, masks, target, torch.device("cpu"), trace)


def plan_of(graph, feeds, options):
    """What `requant.compile` plans at effort="fast"."""
    check_model(graph, options)
    target = find_target(options.target)
    return calibrated(graph, feeds, options).plan(Layers(target, options), target.scheme)


def artifact_of(plan, options):
    return build(plan, find_target(options.target), options, Trace(), None)


def outcome_of(model, draw, target="tosa", precision="a8w8", **options):
    samples = [draw() for _ in range(16)]
    graph = capture(model.eval(), samples[0], {}).graph
    feeds = [dict(zip(graph.inputs, sample, strict=False)) for sample in samples]
    options = Options(target=target, precision=precision, effort="fast", **options)
    return artifact_of(plan_of(graph, feeds, options), options)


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

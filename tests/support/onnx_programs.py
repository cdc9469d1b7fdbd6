"""Compile small models for the ONNX targets, and look inside their files."""

import json
import tempfile
import warnings
from pathlib import Path

import onnx
import pytest
import torch
from onnx import numpy_helper
from torch.utils._pytree import tree_leaves

import requant
from requant.targets.htp import qnn
from tests.support.small_models import normal, seeded, sqnr

HTP = "htp-sm8650"
needs_qnn = pytest.mark.skipif(not qnn.installed(), reason="needs the qualcomm extra")


def samples(make, count=16):
    return seeded(lambda: [make() for _ in range(count)], 1)


def normal_samples(*shapes, count=16):
    return samples(normal(*shapes), count)


class Program:
    """A compiled model with its saved files."""

    def __init__(self, model, data, target, precision, **options):
        self.model, self.data = model, data
        with warnings.catch_warnings(), tempfile.TemporaryDirectory() as scratch:
            warnings.simplefilter("ignore", requant.AccuracyWarning)
            options = {"effort": "fast", "evaluation": data and data[:1], **options}
            self.compiled = requant.compile(model, data, target, precision=precision, **options)
            self.compiled.save(Path(scratch, "out"))
            self.files = {path.name: path.read_bytes() for path in Path(scratch, "out").iterdir()}
        self.manifest = json.loads(self.files["manifest.json"])
        self.report = " ".join(str(self.compiled.report).split())
        self.graph = onnx.load_from_string(self.files["model.onnx"]).graph

    def nodes(self, kind):
        return [node for node in self.graph.node if node.op_type == kind]

    def producer(self, name):
        return next((node for node in self.graph.node if name in node.output), None)

    def constant(self, name):
        return next(numpy_helper.to_array(tensor) for tensor in self.graph.initializer if tensor.name == name)

    def dequantized(self, name):
        """The codes (if they are constant), scales and zero points behind a float value."""
        stored = {tensor.name for tensor in self.graph.initializer}
        node = self.producer(name)
        if node.op_type == "If":  # The other branch holds the same weights as unsigned codes.
            (node,) = onnx.helper.get_node_attr_value(node, "then_branch").node
        return [self.constant(x) if x in stored else None for x in node.input]

    def scores(self, engine=None, against=None, data=None):
        """Each output's SQNR against the float model. An integer output that is exact scores infinity."""
        data = data or self.data[:4]
        with torch.no_grad():
            expected = [tree_leaves((against or self.model)(*sample)) for sample in data]
        actual = [tree_leaves(self.compiled.run(*sample, engine=engine)) for sample in data]
        pairs = zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True)
        return [_score(torch.stack(a), torch.stack(b)) for a, b in pairs]


def _score(expected, actual):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if torch.equal(expected, actual):
        return float("inf")
    return sqnr(expected, actual) if expected.is_floating_point() else -float("inf")

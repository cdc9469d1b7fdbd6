"""Comparing a captured graph with the PyTorch model that it came from."""

import torch
from torch.utils import _pytree as pytree

from requant import ops
from requant.frontends.torch import capture
from requant.ir.evaluate import Interpreter
from requant.ir.verify import verify


def operators(graph, kind=object):
    return [node for node in graph.operations if isinstance(node.op, kind)]


def feed(captured, args, kwargs=None):
    leaves = zip(captured.signature.inputs, pytree.tree_leaves((args, kwargs or {})), strict=True)
    return {leaf.name: value for leaf, value in leaves if leaf.name}


def assert_matches(captured, expected, args, kwargs=None, tolerance=2e-5):
    verify(captured.graph)
    assert [(node.op.name, node.op.reason) for node in operators(captured.graph, ops.Opaque)] == []
    assert max(node.rank for node in captured.graph.nodes) <= 6
    (outputs,) = Interpreter(captured.graph).stream([feed(captured, args, kwargs)])
    for leaf, value in zip(captured.signature.outputs, pytree.tree_leaves(expected), strict=True):
        if leaf.name:
            wanted = value.detach().float() if value.is_floating_point() else value
            label = lambda message, name=leaf.name: f"{name}: {message}"  # noqa: E731
            torch.testing.assert_close(outputs[leaf.name], wanted, rtol=tolerance, atol=tolerance, msg=label)


def check(model, *args, tolerance=2e-5, **kwargs):
    """Capture `model`, and require the graph to compute what it does."""
    captured = capture(model, args, kwargs)
    copies = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    assert_matches(captured, model(*copies[0], **copies[1]), args, kwargs, tolerance)
    return captured

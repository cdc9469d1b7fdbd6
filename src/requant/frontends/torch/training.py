"""Switching a traced graph from training to inference, where no module is left to call `eval` on."""

from __future__ import annotations

import copy

import torch
from torch import fx
from torch._ops import OpOverload

from requant.frontends.torch.call import bound_arguments

_INFERENCE = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}


def trains(module: fx.GraphModule, *, norms: bool = True) -> bool:
    graphs = (child.graph for child in module.modules() if isinstance(child, fx.GraphModule))
    return any(_switches(node, norms) for graph in graphs for node in graph.nodes)


def for_inference(module: fx.GraphModule, *, norms: bool) -> fx.GraphModule:
    """A copy of the graph in which dropout is off and `norms` use their running statistics. Tensors are shared."""
    graph = copy.deepcopy(module.graph)
    for new, old in zip(graph.nodes, module.graph.nodes, strict=True):
        new.name = old.name  # The program's signature refers to it, and copying renames `input`.
    result = fx.GraphModule(module, graph)
    result.meta.update(module.meta)
    for name, child in result.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(result, name, for_inference(child, norms=norms))
    for node in list(result.graph.nodes):
        if switches := _switches(node, norms):
            for index, name in enumerate(bound_arguments(node)):
                if name in switches and index < len(node.args):
                    node.update_arg(index, _INFERENCE[name])
                elif name in switches:
                    node.update_kwarg(name, _INFERENCE[name])
        elif _counts_batches(node) and node.target is torch.ops.aten.add.Tensor:
            node.update_arg(1, 0)  # It stays, because the program's signature names it.
        elif _counts_batches(node):
            node.replace_all_uses_with(node.args[0])
            result.graph.erase_node(node)
    result.recompile()
    return result


def _switches(node: fx.Node, norms: bool) -> list[str]:
    """The arguments that make it behave as in training."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return []
    if not any(argument.name in _INFERENCE for argument in node.target._schema.arguments):
        return []
    arguments = bound_arguments(node)
    if "norm" in str(node.target) and (not norms or arguments.get("running_mean") is None):
        return []  # Without running statistics it uses the batch's own in both modes.
    return [name for name in _INFERENCE if arguments.get(name)]


def _counts_batches(node: fx.Node) -> bool:
    return str(node.target).startswith("aten.add") and "num_batches_tracked" in str(node.args[0])

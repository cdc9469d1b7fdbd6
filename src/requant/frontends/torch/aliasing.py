"""Whether a traced graph's in-place operators can be read as pure ones.

Tracing makes later readers of a tensor read the operator that wrote it. That is the whole effect of a write,
unless a view made earlier is read later, or the tensor outlives the call. Only then is a second trace needed.
"""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator, OpOverload


def has_visible_writes(module: fx.GraphModule, disposable: Collection[str] = ()) -> bool:
    """`disposable` names the placeholders whose contents nobody reads after the call."""
    nodes = list(module.graph.nodes)
    if any(has_visible_writes(child) for child in module.children() if isinstance(child, fx.GraphModule)):
        return True
    if not any(map(_writes, nodes)):
        return False
    position = {node: index for index, node in enumerate(nodes)}
    roots: dict[fx.Node, set[fx.Node]] = {}
    needed_until: dict[fx.Node, int] = {}
    for index, node in enumerate(nodes):
        roots[node] = {root for operand in _aliased(node) for root in roots[operand]} or {node}
        if written := _writes(node):
            if written != [0] or not isinstance(node.args[0], fx.Node) or node.meta.get("val") is None:
                return True
            if any(needed_until[root] > index for root in roots[node.args[0]]):
                return True
        lasts = node.op in ("placeholder", "get_attr") and node.name not in disposable
        last_read = len(nodes) if lasts else max((position[user] for user in node.users), default=index)
        for root in roots[node]:
            needed_until[root] = max(needed_until.get(root, 0), last_read)
    return False


def stored_into(module: fx.GraphModule, arguments: Collection[str]) -> list[str]:
    """The `arguments` into which something computed from another one is written, as into a cache."""
    roots: dict[fx.Node, set[str]] = {}
    sources: dict[fx.Node, set[str]] = {}
    stored = set()
    for node in module.graph.nodes:
        own = {node.name} if node.op == "placeholder" and node.name in arguments else set()
        roots[node] = own.union(*(roots[operand] for operand in _aliased(node)))
        sources[node] = own.union(*(sources[operand] for operand in node.all_input_nodes))
        if _writes(node) == [0] and sources[node] - roots[node]:
            stored |= roots[node]
    return sorted(stored)


def _writes(node: fx.Node) -> list[int]:
    """The positions of the arguments that it writes."""
    if not isinstance(node.target, OpOverload) or not node.target._schema.is_mutable:
        return []
    arguments = node.target._schema.arguments
    return [index for index, argument in enumerate(arguments) if argument.alias_info and argument.alias_info.is_write]


def _aliased(node: fx.Node) -> list[fx.Node]:
    """The operands whose memory the result may share."""
    if node.target is operator.getitem or isinstance(node.target, HigherOrderOperator):
        return [operand for operand in node.all_input_nodes if operand.op != "get_attr"]
    if not isinstance(node.target, OpOverload):
        return []
    if node.target._opname == "to" and node.meta["val"].dtype != node.all_input_nodes[0].meta["val"].dtype:
        return []
    if any(result.alias_info for result in node.target._schema.returns) or "dropout" in str(node.target):
        return node.all_input_nodes[:1]
    # Some composite operators, such as einsum, return a view without saying so.
    results = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return [operand for operand in node.all_input_nodes if any(_share(operand.meta.get("val"), r) for r in results)]


def _share(first: object, second: object) -> bool:
    return (
        isinstance(first, Tensor) and isinstance(second, Tensor) and first.untyped_storage() is second.untyped_storage()
    )

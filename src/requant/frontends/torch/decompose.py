"""What PyTorch knows about one operator: its other names, whether it is random, and its decomposition."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx

from requant.frontends.torch.aliasing import has_visible_writes
from requant.frontends.torch.call import bound_arguments

_VIEW_COPY = re.compile(
    r"(alias|as_strided|detach|diagonal|expand|narrow|permute|select|slice|split\w*|squeeze|t|transpose|unbind|unfold"
    r"|unsqueeze|view\w*)_copy"
)


@cache
def operator_names(operator: OpOverload) -> tuple[str, str]:
    """Its keys in the table of converters: with its overload, and without."""
    name = operator._opname
    if name.startswith("__"):
        name = name.strip("_").removeprefix("i" if operator._schema.is_mutable else "")
    name = name.removesuffix("_")
    if _VIEW_COPY.fullmatch(name):
        name = name.removesuffix("_copy")
    if operator.namespace != "aten":
        name = f"{operator.namespace}::{name}"
    return f"{name}.{operator._overloadname}", name


def is_random(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    arguments = bound_arguments(node)
    return all(arguments.get(switch, True) for switch in ("train", "training", "dropout_p"))


def decomposition(node: fx.Node) -> fx.GraphModule | None:
    """A graph without visible writes that computes `node` from its input nodes."""
    operator: Any = node.target
    if not isinstance(operator, OpOverload) or is_random(node):
        return None
    if operator._schema.is_mutable:
        pure = getattr(getattr(torch.ops, operator.namespace), operator._opname.removesuffix("_"), None)
        if not hasattr(pure, operator._overloadname) or operator._opname.startswith("__"):
            return None
        operator = getattr(pure, operator._overloadname)
    decompose = operator.decompose if operator._can_decompose() else decomposition_table.get(operator)
    if decompose is None:
        return None
    operands = node.all_input_nodes

    def call(*examples: Any) -> Any:
        given = dict(zip(operands, examples, strict=True)).__getitem__
        result = decompose(*fx.node.map_arg(node.args, given), **fx.node.map_arg(node.kwargs, given))
        return tuple(result) if isinstance(result, tuple) else result  # A named tuple's class would be traced too.

    # Detached, so that two operands are never one object to the tracer.
    examples = [x.detach() if isinstance(x, Tensor) else x for x in (operand.meta["val"] for operand in operands)]
    try:
        parts: fx.GraphModule = make_fx(call, tracing_mode="fake")(*examples)
        if has_visible_writes(parts):
            parts = make_fx(torch.func.functionalize(parts), tracing_mode="fake")(*examples)
    except Exception:  # A decomposition may refuse any arguments in any way; the operator is then reported by name.
        return None
    return parts

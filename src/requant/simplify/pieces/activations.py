"""Recognize activation functions that arrive in pieces, so that their insides are never calibrated.

The pieces are elementwise operators on one tensor. They are recognized by their values, and so in every arrangement.
"""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from requant import ops
from requant.ir import Builder, Node, Rule
from requant.simplify.support.edit import scalar

_WHOLE = (
    ops.Pointwise("gelu", ("none",)),
    ops.Pointwise("gelu", ("tanh",)),
    ops.Pointwise("silu"),
    ops.Pointwise("hardswish"),
    ops.Pointwise("mish"),
    ops.Pointwise("sigmoid"),
)
_BINARY = ops.Add | ops.Sub | ops.Mul | ops.Div
_LONGEST = 10  # tanh's GELU, with its cube as two products, is this deep.
# Enough for constants that were stored as float16. The two GELUs differ by 4.7e-4, and the nearer is taken.
_TOLERANCE = 3e-4


def whole_activation(builder: Builder, node: Node) -> Node | None:
    """The result may be any multiple of the function: the factor that is missing usually follows."""
    if not (isinstance(node.op, _BINARY) or node.op == ops.Pointwise("reciprocal")) or not node.is_real:
        return None
    for x in _sole_sources(node, _LONGEST, {}):
        if x.shape == node.shape and (found := _nearest(_values(node, {x: _probes()}))) is not None:
            return builder.add(ops.Scale(found[1]), builder.add(found[0], x))
    return None


def unit_gain(builder: Builder, node: Node) -> Node | None:
    """What float32 leaves of a product such as 6 * (1 / 6)."""
    if isinstance(node.op, ops.Scale) and not node.op.offset and math.isclose(node.op.gain, 1, rel_tol=2e-7):
        return node.inputs[0]
    return None


def _is_piece(node: Node) -> bool:
    return node.is_real and isinstance(
        node.op, _BINARY | ops.Scale | ops.Clamp | ops.Pointwise | ops.Maximum | ops.Minimum
    )


def _sole_sources(node: Node, reach: int, known: dict[Node, list[Node]]) -> list[Node]:
    """The tensors that `node` is an elementwise function of, each alone, nearest first."""
    if not reach or not _is_piece(node):
        return []
    if node not in known:
        chains = [[x, *_sole_sources(x, reach - 1, known)] for x in node.inputs if scalar(x) is None]
        known[node] = [x for x in chains[0] if all(x in chain for chain in chains[1:])]
    return known[node]


def _values(node: Node, known: dict[Node, Tensor]) -> Tensor:
    if node.is_constant:
        return torch.tensor(scalar(node), dtype=torch.float64)
    if node not in known:
        known[node] = node.op.evaluate(*(_values(x, known) for x in node.inputs))
    return known[node]


@cache
def _probes() -> Tensor:
    """Dense where the functions bend, and far enough out to meet any clamp. The last one gives the gain."""
    far = torch.logspace(1, 12, 45, dtype=torch.float64)
    return torch.cat((-far, torch.linspace(-10, 10, 1499, dtype=torch.float64), far))


def _nearest(values: Tensor) -> tuple[ops.Pointwise, float] | None:
    """The function and the gain that give these values."""
    fits = []
    for op in _WHOLE:
        wanted = op.evaluate(_probes())
        gain = float(values[-1] / wanted[-1])
        error = float(((values / gain - wanted).abs() / wanted.abs().clamp(min=1)).max())
        # A sigmoid's tail may be divided by or have its logarithm taken, so it must be right in proportion too.
        if error <= _TOLERANCE and (
            op.function != "sigmoid" or torch.allclose(values / gain, wanted, _TOLERANCE, 1e-30)
        ):
            fits.append((error, op, gain))
    return min(fits, key=lambda fit: fit[0])[1:] if fits else None


RULES: tuple[Rule, ...] = (whole_activation, unit_gain)

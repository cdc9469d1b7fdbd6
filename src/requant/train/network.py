"""Run a float or quantized graph on many samples at once, with gradients that pass straight through its rounding.

A graph has the shapes of one sample. Here every value but the constants has one more axis, of samples, before those.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from requant.ir import Graph, Input, Node, Op, Role
from requant.ir.evaluate import CPU, Feed, bound, free_sizes
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Encoding
from requant.ops import Add, Clamp, Conv, Div, Elementwise, Linear, Pad, Pin, Pointwise, Spatial, Table

# An operand, by its reader's name and its position.
Use = tuple[str, int]


class Network:
    def __init__(self, graph: Graph, device: torch.device = CPU) -> None:
        self.graph, self.device = graph, device
        self._constants: dict[Node, Tensor] = {}
        self._rounding = {node: _rounding(node) for node in graph.nodes if not node.is_constant}
        inner = self._rounding.keys() - graph.results
        self._last_read = {
            node: [x for x in dict.fromkeys(node.inputs) if x in inner and graph.readers[x][-1] is node]
            for node in self._rounding
        }
        self._static = all(node.type.static for node in graph.inputs.values())

    def __call__(
        self, batch: Feed, weights: Mapping[Use, Tensor] | None = None, kept: Container[Node] | None = None
    ) -> dict[Node, Tensor]:
        """The value of every input, operation and output. `weights` stand in for constants.

        With `kept`, only those and the outputs are given. The others' memory is used again, which is much faster.
        """
        values: dict[Node, Tensor] = {}
        for node, last_read in self._last_read.items():
            spent = [x for x in last_read if kept is not None and x not in kept]
            if isinstance(node.op, Clamp) and spent and self._may_overwrite(node):
                values[node] = _clamped_in_place(values[spent[0]], node.op)
            else:
                values[node] = self.compute(node, values, batch, weights)
            for x in spent:
                del values[x]
        fixed = (node for node in self.graph.results if node.is_constant)
        return values | {node: self._constant(node).expand(size_of(batch), *node.shape) for node in fixed}

    def compute(
        self, node: Node, values: Mapping[Node, Tensor], batch: Feed, weights: Mapping[Use, Tensor] | None = None
    ) -> Tensor:
        """One node's value, from those of its operands."""

        def operand(index: int) -> Tensor:
            if not (source := node.inputs[index]).is_constant:
                return values[source]
            return weights[node.name, index] if weights and (node.name, index) in weights else self._constant(source)

        op = node.op
        if not self._static:
            op = bound(op, free_sizes(self.graph, {name: batch[name][0] for name in self.graph.inputs}))
        operands, constant = list(map(operand, range(len(node.inputs)))), [x.is_constant for x in node.inputs]
        if isinstance(op, Input):
            value = batch[op.name].to(self.device, torch.float32 if node.is_real else None)
        elif all(constant):  # It depends on a free axis alone.
            value = op.evaluate(*operands).to(self.device)
            value = value.expand(size_of(batch), *value.shape)
        else:
            value = _evaluate(op, operands, constant)
        return value if (encoding := self._rounding[node]) is None else _rounded(value, encoding)

    def _may_overwrite(self, clamp: Node) -> bool:
        """These operators make a tensor of their own, and their gradient does not read it."""
        (x,) = clamp.inputs
        return isinstance(x.op, Conv | Linear | Add) and self.graph.uses(x) == 1 and self._rounding[clamp] is None

    def _constant(self, node: Node) -> Tensor:
        if node not in self._constants:
            with torch.inference_mode(False):  # A later call may need gradients.
                self._constants[node] = tensor_of(node).to(self.device)
        return self._constants[node]


def size_of(batch: Feed) -> int:
    return max(map(len, batch.values()))


def _rounding(node: Node) -> Encoding | None:
    """None too where the operator only selects among values that are rounded so already."""
    if isinstance(node.op, Pin):
        return node.op.encoding
    selects = node.op.role is Role.SELECTS and not isinstance(node.op, Clamp | Pad)
    same = selects and all(x.type.encoding == node.type.encoding for x in node.inputs if x.is_real)
    return None if same else node.type.encoding


def _rounded(real: Tensor, encoding: Encoding) -> Tensor:
    """The gradient is 1 within the range and 0 beyond it, which is also that of a ReLU that saturation applies."""
    clipped = functional.hardtanh(real, *encoding.range)
    clipped.detach().div_(encoding.scale).round_().mul_(encoding.scale)  # hardtanh's gradient reads only its operand.
    return clipped


def _evaluate(op: Op, operands: Sequence[Tensor], constant: Sequence[bool]) -> Tensor:
    """vmap would do for all. The commonest operators need none, and are faster without."""
    x = operands[0]
    if isinstance(op, Pin):
        return x
    if isinstance(op, Clamp) and op.low < op.high:
        return functional.hardtanh(x, op.low, op.high)
    if isinstance(op, Pointwise | Table | Div):
        return op.evaluate(*map(_with_finite_gradient, operands))
    if isinstance(op, Elementwise):
        return op.evaluate(*operands)
    if isinstance(op, Linear):
        return functional.linear(*operands)
    if isinstance(op, Spatial):
        # A convolution follows its weight's layout, and is twice as fast with channels last.
        weights = (w.to(memory_format=torch.channels_last) if w.ndim == 4 else w for w in operands[1:])
        return torch.unflatten(op.evaluate(x.flatten(0, 1), *weights), 0, x.shape[:2])
    mapped: Tensor = torch.vmap(op.evaluate, tuple(None if fixed else 0 for fixed in constant))(*operands)
    return mapped


def _clamped_in_place(x: Tensor, op: Clamp) -> Tensor:
    """Unseen by autograd, which would copy x. The result shows as well as x where the gradient passes."""
    result = x.data.clamp_(op.low, op.high)
    if x.requires_grad:
        x.register_hook(lambda gradient: torch.ops.aten.hardtanh_backward(gradient, result, op.low, op.high))  # type: ignore[no-untyped-call]
    return x


def _with_finite_gradient(x: Tensor) -> Tensor:
    """Rounding often gives an exact 0, where a root or a quotient has no slope."""
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))  # type: ignore[no-untyped-call]
    return x

"""Run a float graph one block at a time, over all passages. A block runs from one norm to the next.

Only that block's weights and activations are on the device. What crosses between blocks waits in the host's memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from requant.ir import Graph, Node
from requant.ir.graph import tensor_of
from requant.llm import ranks
from requant.llm.layout import LOGITS, Layout
from requant.llm.resize import resized
from requant.llm.texts import Passage
from requant.ops import Normalize

Values = dict[Node, Tensor]

# Sees each operation with its operands and its result.
Observer = Callable[[Node, Sequence[Tensor], Tensor], None]


class Blocks:
    """The graph as it reads a whole passage at once. Its nodes have the prefill graph's names."""

    def __init__(self, graph: Graph, layout: Layout, device: torch.device) -> None:
        self.graph, self.device, self._layout = resized(graph, layout, layout.context), device, layout
        operations = self.graph.operations
        starts = [index for index, node in enumerate(operations) if isinstance(node.op, Normalize)]
        self._blocks = [operations[a:b] for a, b in pairwise([0, *starts, len(operations)]) if a < b]
        self._last_reader = {node: readers[-1] for node, readers in self.graph.readers.items() if readers}

    def __len__(self) -> int:
        return len(self._blocks)

    def forward(self, passages: Sequence[Passage], observe: Observer) -> Iterator[Sequence[Node]]:
        """Gives each block once this rank's passages have all been through it."""
        crossing = [self._inputs(passage) for passage in ranks.share(passages)]
        for block in self._blocks:
            constants = self._constants(block)
            for index, values in enumerate(crossing):
                with torch.no_grad():
                    crossing[index] = _moved(self._run(block, constants, values, observe), "cpu")
            yield block

    def backward(self, passage: Passage, loss: Callable[[Tensor], Tensor], observe: Observer) -> None:
        """Differentiate `loss` of the logits. Each block runs again, last first, and `observe` may hook its results."""
        entering = [self._inputs(passage)]
        with torch.no_grad():
            for block in self._blocks[:-1]:
                entering.append(_moved(self._run(block, self._constants(block), entering[-1], lambda *_: None), "cpu"))
        gradients: Values = {}
        for block in reversed(self._blocks):
            given = {
                node: x.to(self.device).detach().requires_grad_(node.is_real) for node, x in entering.pop().items()
            }
            with torch.enable_grad():
                values = self._run(block, self._constants(block), given, observe)
                terms = [(values[node] * gradient).sum() for node, gradient in gradients.items()]
                total = torch.stack(terms or [loss(values[self.graph.outputs[LOGITS]])]).sum()
            if total.requires_grad:
                torch.autograd.backward(total)
            gradients = {node: x.grad for node, x in given.items() if x.grad is not None}

    def _inputs(self, passage: Passage) -> Values:
        return {self.graph.inputs[name]: torch.from_numpy(x) for name, x in self._layout.first_feed(passage).items()}

    def _constants(self, block: Sequence[Node]) -> Values:
        return _moved({x: tensor_of(x) for node in block for x in node.inputs if x.is_constant}, self.device)

    def _run(self, block: Sequence[Node], constants: Values, given: Values, observe: Observer) -> Values:
        values = _moved(given, self.device)
        for node in block:
            operands = [(constants if x.is_constant else values)[x] for x in node.inputs]
            values[node] = node.op.evaluate(*operands)
            observe(node, operands, values[node])
            for operand in node.inputs:
                if self._last_reader[operand] is node:
                    values.pop(operand, None)
        # Only `backward` wants the logits, which are larger than all else.
        return {node: x for node, x in values.items() if node in self._last_reader or torch.is_grad_enabled()}


def _moved(values: Mapping[Node, Tensor], device: torch.device | str) -> Values:
    return {node: x.to(device) for node, x in values.items()}

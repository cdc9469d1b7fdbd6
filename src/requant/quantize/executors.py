"""Two ways to run a float graph over its samples, for calibration and GPTQ: on any device, and across ranks.

`BySample` keeps every weight on the device, and one sample's activations. `ByBlock` keeps one block's weights there,
and every sample's activations on the host, which suits a large model with few samples.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from requant.data.files.reading import first_line
from requant.errors import Error
from requant.ir import Graph, Node
from requant.ir.evaluate import CPU, Feed, Interpreter, Observer
from requant.ir.graph import tensor_of
from requant.ops import Normalize
from requant.progress import bar
from requant.ranks import Ranks, own_device
from requant.reset import RESET, Reset

Key = TypeVar("Key")
Item = TypeVar("Item")
Samples = Iterable[Feed | Reset]
Values = dict[Node, Tensor]

# Sees each operation with its operands and its result.
_Hook = Callable[[Node, Sequence[Tensor], Tensor], None]


def checked_device(device: str | torch.device) -> torch.device:
    try:
        place = own_device(torch.device(device))
        torch.ones(1, device=place).cpu()
    except Exception as error:  # Each backend fails in its own way.
        raise Error(f'device={str(device)!r} cannot be used: {first_line(error)}. Use device="cpu".') from None
    return place


@dataclass(frozen=True, eq=False)
class Executor(ABC):
    graph: Graph
    samples: Samples  # They must bear being iterated more than once.
    device: torch.device = CPU

    def collect(
        self,
        watched: Mapping[Key, Collection[str]],
        add: Callable[[Key, Node, Tensor, Item | None], Item | None],
        merge: Callable[[Item, Item], Item],
        description: str | None = None,
    ) -> Iterator[tuple[Key, Item]]:
        """A summary for each key, as soon as every sample has passed the nodes that it watches by name.

        `add` takes a node's value into the summary so far, which is None at first. `merge` joins two ranks' summaries.
        """
        watchers = defaultdict(list)
        for key, names in watched.items():
            for name in names:
                watchers[name].append(key)
        found: dict[Key, Item | None] = {}

        def observe(node: Node, value: Tensor) -> None:
            for key in watchers.get(node.name, ()):
                found[key] = add(key, node, value, found.get(key))

        ranks = self.join(list(watched.values()))
        pending = {key: set(names) for key, names in watched.items()}
        for done in self._run(self.share(ranks), watchers, observe, description):
            for key in list(pending):
                pending[key] -= done
                if not pending[key]:
                    del pending[key]
                    if parts := [x for x in ranks.gather(found.pop(key, None)) if x is not None]:
                        yield key, reduce(merge, parts)

    def join(self, work: object) -> Ranks:
        """The ranks that have this graph and these samples, and `work` to do on them."""

        def digest() -> str:
            found = hashlib.sha256(repr((work, self.graph.nodes)).encode())
            for node in self.graph.nodes:
                found.update(node.data.tobytes() if node.is_constant else b"")
            for sample in self.samples:
                for x in [torch.zeros(1)] if sample is RESET else sample.values():
                    found.update(x.double().numpy(force=True).tobytes())
            return found.hexdigest()

        return Ranks.join(digest)

    def share(self, ranks: Ranks) -> Iterator[Feed | Reset]:
        """This rank's samples. With state, a whole sequence goes to one rank."""
        turn = 0
        for sample in self.samples:
            if sample is RESET or turn % ranks.count == ranks.rank:
                yield sample
            turn += (sample is RESET) == bool(self.graph.state)

    @abstractmethod
    def _run(
        self, samples: Samples, watched: Collection[str], observe: Observer, description: str | None
    ) -> Iterator[set[str]]:
        """Show `observe` the values. Gives the names of some nodes each time that all the samples have passed them."""


class BySample(Executor):
    def _run(
        self, samples: Samples, watched: Collection[str], observe: Observer, description: str | None
    ) -> Iterator[set[str]]:
        graph = self.graph
        if not (graph.state or graph.entries):  # What follows the last watched node need not run.
            last = max((index for index, node in enumerate(graph.nodes) if node.name in watched), default=-1)
            graph = replace(graph, nodes=graph.nodes[: last + 1], outputs={})
        with torch.no_grad():
            for _ in Interpreter(graph, self.device).stream(bar(samples, description), observe):
                pass
        yield set(watched)


class ByBlock(Executor):
    """A block runs from one norm to the next. No state is fed back, and the graph's inputs are not observed."""

    @cached_property
    def blocks(self) -> list[Sequence[Node]]:
        operations = self.graph.operations
        starts = [index for index, node in enumerate(operations) if isinstance(node.op, Normalize)]
        return [operations[a:b] for a, b in pairwise([0, *starts, len(operations)]) if a < b]

    def _run(
        self, samples: Samples, watched: Collection[str], observe: Observer, description: str | None
    ) -> Iterator[set[str]]:
        def hook(node: Node, _: Sequence[Tensor], value: Tensor) -> None:
            observe(node, value)

        crossing = [self._inputs(sample) for sample in samples if sample is not RESET]
        for block in bar(self.blocks, description):
            constants = self._constants(block)
            for index, values in enumerate(crossing):
                with torch.no_grad():
                    crossing[index] = _moved(self._run_block(block, constants, values, hook), CPU)
            yield {node.name for node in block}

    def backward(self, sample: Feed, output: str, loss: Callable[[Tensor], Tensor], observe: _Hook) -> None:
        """Differentiate `loss` of an output. Each block runs again, last first, and `observe` may hook its results."""
        entering = [self._inputs(sample)]
        with torch.no_grad():
            for block in self.blocks[:-1]:
                values = self._run_block(block, self._constants(block), entering[-1], lambda *_: None)
                entering.append(_moved(values, CPU))
        gradients: Values = {}
        for block in reversed(self.blocks):
            given = {
                node: x.to(self.device).detach().requires_grad_(node.is_real) for node, x in entering.pop().items()
            }
            with torch.enable_grad():
                values = self._run_block(block, self._constants(block), given, observe)
                terms = [(values[node] * gradient).sum() for node, gradient in gradients.items()]
                total = torch.stack(terms or [loss(values[self.graph.outputs[output]])]).sum()
            if total.requires_grad:
                torch.autograd.backward(total)
            gradients = {node: x.grad for node, x in given.items() if x.grad is not None}

    def _inputs(self, sample: Feed) -> Values:
        return {self.graph.inputs[name]: x for name, x in sample.items()}

    def _constants(self, block: Sequence[Node]) -> Values:
        return _moved({x: tensor_of(x) for node in block for x in node.inputs if x.is_constant}, self.device)

    def _run_block(self, block: Sequence[Node], constants: Values, given: Values, observe: _Hook) -> Values:
        values, readers = _moved(given, self.device), self.graph.readers
        for node in block:
            operands = [(constants if x.is_constant else values)[x] for x in node.inputs]
            values[node] = node.op.evaluate(*operands)
            observe(node, operands, values[node])
            for operand in node.inputs:
                if readers[operand][-1] is node:
                    values.pop(operand, None)
        # Only `backward` wants the outputs, and a decoder's logits are larger than all else.
        return {node: x for node, x in values.items() if readers[node] or torch.is_grad_enabled()}


def _moved(values: Values, device: torch.device) -> Values:
    return {node: x.to(device) for node, x in values.items()}

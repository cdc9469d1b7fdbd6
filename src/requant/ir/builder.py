"""The one way to make a graph, and the walk that makes one graph from another.

The builder shares equal nodes, folds constants and identities, and drops what no output needs.
So no pass leaves anything for a later one to clean up.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from requant.ir.graph import Constant, Convert, Graph, Input, Node, Op, Role, Source, Stage, State, tensor_of
from requant.ir.limits import MOST_ELEMENTS, check_shape
from requant.ir.types import DType, Type
from requant.numerics.encoding import Array, Encoding

# Constants up to this size are shared by content (a 16-bit table is 1,026 bytes); larger ones by address.
_SMALL_BYTES = 4096


class Builder:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.made: dict[Node, Node] = {}  # During `replay`: what has taken the place of each node so far.
        self._nodes: dict[Hashable, Node] = {}
        self._inputs: dict[str, Node] = {}
        self._names: set[str] = set()
        self._suffixes: Counter[str] = Counter()
        self._uses: Counter[Node] = Counter()
        self._stem, self._source = "value", Source()
        self._newest: tuple[Hashable, Node] | None = None
        self._entries: Mapping[str, str] = {}  # Of the graph that was replayed.

    def at(self, name: str, source: Source) -> None:
        """The nodes that follow implement the value `name`, which the user wrote at `source`."""
        self._stem, self._source, self._newest = name, source, None

    def keep_wide(self) -> None:
        """The nodes that follow, up to the next `at`, work at 16 bits or more."""
        self._source = replace(self._source, wide=True)

    def input(self, name: str, type: Type) -> Node:
        node = Node(Input(name), (), type, self._claim(name), Source(), name)
        self._inputs[name] = self._nodes[node.op] = node
        return node

    def constant(self, data: ArrayLike, encoding: Encoding | None = None, dtype: DType | None = None) -> Node:
        """Real numbers, plain integers or booleans; with `encoding`, the codes of real numbers."""
        array = np.asarray(data)
        if encoding is not None:
            array, dtype = array.astype(encoding.codes.dtype, copy=False), DType.FLOAT
        else:
            dtype = dtype or (DType.FLOAT if array.dtype.kind == "f" else DType(array.dtype.name))
            array = array.astype(dtype.numpy, copy=False)
        type = Type(array.shape, dtype, encoding)
        return self._intern((_identity(array), type), Constant(array), (), type)

    def add(self, op: Op, *inputs: Node, encoding: Encoding | None = None) -> Node:
        """Apply `op`. In a quantized graph, one that only selects keeps its operands' encoding."""
        type = op.infer(*(node.type for node in inputs))
        if self.stage is Stage.FLOAT and type.static and type.size > MOST_ELEMENTS:
            operands = sum(node.type.size for node in inputs if node.type.static)  # Weights may be larger.
            check_shape(f"The result of {op.kind} in {self._source}", type.shape, operands)
        if encoding is None and op.role is Role.SELECTS and self.stage is Stage.QUANTIZED:
            encoding = next((node.type.encoding for node in inputs if node.is_real), None)
        type = type.encoded(encoding if type.dtype is DType.FLOAT else None)
        folded = op.fold(self, *inputs)
        if folded is not None and (folded.type == type or folded.is_constant):
            return folded
        if self.stage is not Stage.INTEGER and inputs and type.static and all(node.is_constant for node in inputs):
            result = op.evaluate(*map(tensor_of, inputs)).numpy()
            if type.encoding:
                return self.constant(type.encoding.quantize(result), type.encoding)
            return self.constant(result, dtype=type.dtype)
        return self._intern((op, inputs, type), op, inputs, type)

    def convert(self, node: Node, encoding: Encoding | None) -> Node:
        """`node` under `encoding`, or as a float. A conversion that lost nothing is looked through."""
        while isinstance(node.op, Convert) and node.type.encoding is None:
            node = node.inputs[0]
        if node.type.encoding == encoding:
            return node
        known = len(self._nodes)
        converted = self.add(Convert(), node, encoding=encoding)
        return self.rename(converted, converted.name, node.origin) if len(self._nodes) > known else converted

    def copy(self, node: Node, inputs: Sequence[Node] | None = None) -> Node:
        """A node of another graph of this stage, on operands of this one."""
        match node.op:
            case Input(name):
                return self._inputs.get(name) or self.input(name, node.type)
            case Constant(data):
                return self.constant(data, node.type.encoding, node.dtype)
            case Convert():
                return self.convert((inputs or node.inputs)[0], node.type.encoding)
        return self.add(node.op, *(node.inputs if inputs is None else inputs), encoding=node.type.encoding)

    def inline(self, graph: Graph, *inputs: Node) -> list[Node]:
        """The outputs of `graph` applied to `inputs`."""
        made = dict(zip(graph.inputs.values(), inputs, strict=True))
        for node in graph.nodes:
            if node not in made:
                made[node] = self.copy(node, [made[operand] for operand in node.inputs])
        return [made[node] for node in graph.outputs.values()]

    def rename(self, node: Node, name: str, origin: str) -> Node:
        """Name the node that was just made. An older node is already read by others, and stays as it is."""
        if self._newest is None or self._newest[1] is not node:
            return node
        key = self._newest[0]
        self._names.discard(node.name)
        renamed = self._nodes[key] = replace(node, name=self._claim(name), origin=origin)
        self._newest = key, renamed
        return renamed

    def is_private(self, node: Node) -> bool:
        """During `rewrite`: nothing but the node in hand reads `node`, so absorbing it saves its work."""
        return self._uses[node] <= 1

    def finish(self, outputs: Mapping[str, Node], state: Iterable[State] = ()) -> Graph:
        live = {*outputs.values(), *self._inputs.values()}
        for node in reversed(self._nodes.values()):
            if node in live:
                live.update(node.inputs)
        nodes = tuple(node for node in self._nodes.values() if node in live)
        return Graph(self.stage, nodes, dict(self._inputs), dict(outputs), tuple(state), self._entries)

    def _intern(self, key: Hashable, op: Op, inputs: tuple[Node, ...], type: Type) -> Node:
        if key not in self._nodes:
            self._nodes[key] = Node(op, inputs, type, self._claim(self._stem, inner=True), self._source)
            self._newest = key, self._nodes[key]
        return self._nodes[key]

    def _claim(self, stem: str, inner: bool = False) -> str:
        name = stem
        while inner or name in self._names:
            self._suffixes[stem] += 1
            name, inner = f"{stem}.{self._suffixes[stem]}", False
        self._names.add(name)
        return name

    def replay(self, graph: Graph, visit: Callable[[Node, list[Node]], Node]) -> dict[Node, Node]:
        """Call `visit(old node, its new operands)` in order. What it returns takes the old node's name."""
        self._names.update(node.name for node in graph.nodes)
        self._entries = graph.entries
        made = self.made = {}
        for node in graph.nodes:
            self.at(node.name, node.source)
            if isinstance(node.op, Input):
                self._names.discard(node.name)
            new = visit(node, [made[operand] for operand in node.inputs])
            if self._newest is not None and self._newest[1] is new:
                if not isinstance(node.op, Input):
                    self._names.discard(node.name)
                new = self.rename(new, node.name, new.origin or node.origin)
            self._uses[new] += graph.uses(node)
            made[node] = new
        return made

    def transform(self, graph: Graph, visit: Callable[[Node, list[Node]], Node]) -> Graph:
        """The graph that `replay` makes, with the outputs and state of `graph`."""
        made = self.replay(graph, visit)
        return self.finish({name: made[node] for name, node in graph.outputs.items()}, graph.state)


def _identity(array: Array) -> Hashable:
    if array.nbytes <= _SMALL_BYTES:
        return array.tobytes()
    return array.__array_interface__["data"][0], array.strides


# A rule sees a node whose operands are already rewritten. It returns an equal node, or None to pass.
Rule = Callable[[Builder, Node], Node | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """One pass, in which the first rule that answers replaces each operation. No rule sees its own result.

    Returns `graph` itself if nothing changed.
    """
    builder = Builder(graph.stage)
    changed = False

    def visit(node: Node, inputs: list[Node]) -> Node:
        nonlocal changed
        if node.inputs:
            current = replace(node, inputs=tuple(inputs))
            for rule in rules:
                if (replacement := rule(builder, current)) is not None:
                    changed = True
                    return replacement
        return builder.copy(node, inputs)

    result = builder.transform(graph, visit)
    return result if changed or len(result.nodes) != len(graph.nodes) else graph


def rewrite_to_fixed_point(graph: Graph, *rules: Rule) -> Graph:
    for sweeps in count():
        previous, graph = graph, rewrite(graph, *rules)
        if graph is previous:
            break
        if sweeps > 100 + len(graph.nodes):
            raise AssertionError("the rewrite rules undo each other")
    return graph

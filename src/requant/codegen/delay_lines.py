"""Take delay lines out of a quantized graph. It then reads only the frames that it needs, and gives only new ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count, pairwise

import numpy as np

from requant import ops
from requant.codegen.boundary import Boundary, Line
from requant.ir import Builder, DType, Graph, Input, Node
from requant.manifest import RING_POSITION_BYTES
from requant.numerics.encoding import Array
from requant.ops.spatial import CHANNELS_LAST
from requant.simplify.delay_lines import DelayLine, find_delay_lines, strides_of
from requant.simplify.support.provenance import ORIGIN, Provenance, followed

Entries = Mapping[str, tuple[Graph, Boundary]]

_MOST_PIECES = 32  # Of one join. Each is a pass on the chip, so more would cost more than the shift.
_UNREAD = -1


class _IrregularError(Exception):
    """These states are read or written in a pattern that a few slices do not give."""

    def __init__(self, states: set[str]) -> None:
        self.states = states


def detach_delay_lines(entries: Entries, float_graph: Graph) -> Entries:
    """What shifts is found in the float graph, where no clamp has yet become part of an encoding."""
    types = {name: node.type for graph, _ in entries.values() for name, node in graph.inputs.items()}
    states = dict.fromkeys(pair.input for pair in float_graph.state if types[pair.input].encoding)
    found = {state: lines for state in states if (lines := find_delay_lines(float_graph, state))}
    while found:
        try:
            uses = {entry: _Uses(graph, entry, found) for entry, (graph, _) in entries.items()}
            orders = {x: [_order(x, line, [*uses.values()]) for line in lines] for x, lines in found.items()}
            return {entry: _Rewriter(uses[entry], orders).run(boundary) for entry, (_, boundary) in entries.items()}
        except _IrregularError as error:
            found = {state: lines for state, lines in found.items() if error.states and state not in error.states}
    return entries


def ring_bytes(entries: Entries) -> int:
    """The memory in which a firmware keeps the delay lines."""
    states = {state: lines for _, boundary in entries.values() for state, lines in boundary.lines.items()}
    return sum(line.nbytes + RING_POSITION_BYTES for lines in states.values() for line in lines)


class _Uses:
    """The elements of the states that one entry needs."""

    def __init__(self, graph: Graph, entry: str, found: Mapping[str, list[DelayLine]]) -> None:
        self.graph, self.entry = graph, entry
        self.lines = {state: lines for state, lines in found.items() if state in graph.inputs}
        self.provenance = Provenance(graph, [graph.inputs[state] for state in self.lines])
        self.outputs = {pair.input: pair.output for pair in graph.state if pair.input in self.lines}
        names = self.provenance.names

        self.windows: dict[Node, tuple[ops.Window, Array]] = {}  # For a reader that skips frames: the rest.
        self.reads: list[Array] = []  # What each reader takes, in the order in which the chip would hold it.
        for node in (node for node in graph.operations if node not in names):
            for index, x in ((index, x) for index, x in enumerate(node.inputs) if x in names):
                read = names[x]
                if index == 0 and (narrowed := _without_gaps(node, read)):
                    self.windows[node], read = narrowed, narrowed[1]
                self.reads.append(read.transpose(CHANNELS_LAST) if isinstance(node.op, ops.Spatial) else read)
        self.reads += [
            names[x] for name, x in graph.outputs.items() if x in names and name not in self.outputs.values()
        ]
        self.reads += [self.new_frames(x, line) for x in self.outputs for line in self.lines[x]]

    def new_frames(self, state: str, line: DelayLine) -> Array:
        after = self.provenance.of(self.graph.outputs[self.outputs[state]])
        return after.take(line.places[len(line.places) - line.writes[self.entry] :])

    def places(self, state: str, names: Array) -> Array:
        """Those of `names` that are elements of `state`, by their indices there."""
        node = self.graph.inputs.get(state)
        numbers = [number for number, origin in enumerate(self.provenance.origins) if origin.source is node]
        return np.asarray(names[np.isin(names // ORIGIN, numbers)] % ORIGIN)


def _without_gaps(node: Node, names: Array) -> tuple[ops.Window, Array] | None:
    """If a dilated window skips rows or columns at all its positions: an equal one, and the operand without those."""
    if not isinstance(node.op, ops.Conv | ops.MaxPool | ops.AvgPool):
        return None
    window, dilation = node.op.window, list(node.op.window.dilation)
    for axis, taps in enumerate(window.kernel):
        span = (node.shape[2 + axis] - 1) * window.stride[axis] + 1  # What one tap passes over.
        if taps > 1 and dilation[axis] > span and not any(window.padding[axis]):
            names = names.take(np.add.outer(np.arange(taps) * dilation[axis], np.arange(span)).ravel(), 2 + axis)
            dilation[axis] = span
    narrowed = replace(window, dilation=(dilation[0], dilation[1]))
    return None if narrowed == window else (narrowed, names)


def _order(state: str, line: DelayLine, entries: list[_Uses]) -> list[int]:
    """The line's axes as its first reader has them, so that the chip transposes nothing."""
    places = line.places.ravel()
    sorter = np.argsort(places)
    for read in (uses.places(state, names) for uses in entries for names in uses.reads):
        if (own := read[np.isin(read, places)]).size:
            return _slowest_first(
                np.unravel_index(sorter[np.searchsorted(places, own, sorter=sorter)], line.places.shape)
            )
    return list(range(line.places.ndim))


def _slowest_first(indices: tuple[Array, ...]) -> list[int]:
    """The axes, by how long their index stays as it starts."""
    return sorted(range(len(indices)), key=lambda axis: -(np.argmax(indices[axis] != indices[axis][0]) or np.inf))


class _Rewriter:
    """A node that holds elements of a state is made only once something that computes asks for it."""

    def __init__(self, uses: _Uses, orders: Mapping[str, list[list[int]]]) -> None:
        self._uses, self._orders, self._provenance = uses, orders, uses.provenance
        self._builder = Builder(uses.graph.stage)
        self._made: dict[Node, Node] = {}
        self._lines: dict[str, tuple[Line, ...]] = {}
        self._inputs: list[Node] = []
        # For each element of a state: which of `_inputs` holds it, and where.
        self._held: dict[Node, tuple[Array, Array]] = {}
        self._taken = {*uses.graph.outputs, *(node.name for node in uses.graph.nodes)}

    def run(self, boundary: Boundary) -> tuple[Graph, Boundary]:
        graph, uses, builder = self._uses.graph, self._uses, self._builder
        self._made |= {old: new for old, new in builder.replay(graph, self._visit).items() if old is not new}
        outputs = {name: self._whole(x) for name, x in graph.outputs.items() if name not in uses.outputs.values()}
        for state, output in uses.outputs.items():
            builder.at(graph.outputs[output].name, graph.outputs[output].source)
            for found, order, line in zip(uses.lines[state], self._orders[state], self._lines[state], strict=True):
                if line.output is not None:
                    outputs[line.output] = self._assemble(uses.new_frames(state, found).transpose(order), state)
        edges = {name for lines in self._lines.values() for x in lines for name in (x.input, x.output) if name}
        rest = [pair for pair in graph.state if pair.input not in uses.lines]
        return builder.finish(outputs, rest), replace(boundary, lines=self._lines, integers=boundary.integers | edges)

    def _visit(self, node: Node, operands: list[Node]) -> Node:
        names = self._provenance.names
        self._made |= {old: new for old, new in zip(node.inputs, operands, strict=True) if old not in names}
        if node in names:
            if isinstance(node.op, Input):
                self._lines[node.op.name] = tuple(self._declare(node.op.name, node))
            return node
        if node in self._uses.windows:
            window, read = self._uses.windows[node]
            self._builder.at(node.inputs[0].name, node.inputs[0].source)
            narrowed = replace(node, op=replace(node.op, window=window))  # type: ignore[call-arg]
            operands[0] = self._assemble(read)
        else:
            narrowed, operands = node, [self._whole(x) for x in node.inputs]
        self._builder.at(node.name, node.source)
        return self._builder.copy(narrowed, operands)

    def _declare(self, state: str, node: Node) -> Iterator[Line]:
        """An input for the frames of each line that are read."""
        uses, needed = self._uses, np.zeros(node.type.size, np.bool_)
        for names in uses.reads:
            needed[uses.places(state, names)] = True
        inputs, indices = self._held[node] = np.full(node.type.size, _UNREAD), np.zeros(node.type.size, np.int64)
        for number, (line, order) in enumerate(zip(uses.lines[state], self._orders[state], strict=True)):
            stem, writes = state + f"_{number}" * (len(uses.lines[state]) > 1), line.writes[uses.entry]
            frames = np.flatnonzero(needed[line.places].reshape(len(line.places), -1).any(1))
            frames = frames[:: -1 if strides_of(line.places)[0] < 0 else 1]  # As they lie in the state.
            read = line.places[frames].transpose(order)
            input = self._free_name(f"{stem}_read") if frames.size else None
            if input is not None:
                inputs[read], indices[read] = len(self._inputs), np.arange(read.size).reshape(read.shape)
                self._inputs.append(self._builder.input(input, node.type.shaped(read.shape)))
            output = self._free_name(f"{stem}_new") if writes else None
            places, nbytes = line.places.transpose(order), node.type.shaped(line.places.shape).bytes
            yield Line(places, order.index(0), input, tuple(frames.tolist()), output, writes, nbytes)
        if (inputs[needed] == _UNREAD).any():
            raise _IrregularError({state})

    def _free_name(self, stem: str) -> str:
        self._taken.add(name := next(x for extra in count() if (x := stem + "_" * extra) not in self._taken))
        return name

    def _whole(self, node: Node) -> Node:
        """The model's own operator, if its operands can be had, so that readers share what they shared."""
        if node not in self._made:
            names, operands = self._provenance.names[node], [x for x in followed(node) if x in self._provenance.names]
            selects = isinstance(node.op, ops.Slice | ops.Gather) and len(self._provenance.origins_of(names)) == 1
            copies = operands and not selects and all(self._is_held(self._provenance.names[x]) for x in operands)
            inputs = [self._whole(x) for x in node.inputs] if copies else []
            self._builder.at(node.name, node.source)
            self._made[node] = self._builder.copy(node, inputs) if copies else self._assemble(names)
        return self._made[node]

    def _is_held(self, names: Array) -> bool:
        return all((inputs[self._uses.places(x.name, names)] != _UNREAD).all() for x, (inputs, _) in self._held.items())

    def _assemble(self, names: Array, state: str | None = None) -> Node:
        """A tensor of the elements `names`, which belong to `state` if it is given."""
        try:
            return self._joined(names)
        except _IrregularError:
            sources = {x.source.name for x in self._provenance.origins_of(names).values() if x.source in self._held}
            raise _IrregularError({state} if state else sources) from None

    def _joined(self, names: Array) -> Node:
        origins = self._provenance.origins_of(names)
        if len(last := {origin.steps[-1:] for origin in origins.values()}) == 1 and (steps := last.pop()):
            return self._builder.copy(steps[0], [self._joined(self._provenance.before_last_step(names))])
        pieces, indices = np.array(names // ORIGIN * ORIGIN), np.array(names % ORIGIN)
        for number, origin in origins.items():
            if held := self._held.get(origin.source):
                own = names // ORIGIN == number
                pieces[own], indices[own] = pieces[own] + held[0][indices[own]], held[1][indices[own]]
        cuts = {axis: at for axis in range(names.ndim) if (at := _changes(pieces, axis))}
        if not cuts:
            ((source, _),) = origins.values()
            whole = self._inputs[pieces.flat[0] % ORIGIN] if source in self._held else self._made.get(source, source)
            return _select(self._builder, whole, indices)
        axis = min(cuts, key=lambda axis: len(cuts[axis]))
        if len(cuts[axis]) >= _MOST_PIECES:
            raise _IrregularError(set())
        spans = pairwise([0, *cuts[axis], names.shape[axis]])
        return self._builder.add(ops.Concat(axis), *(self._joined(names.take(range(*span), axis)) for span in spans))


def _changes(values: Array, axis: int) -> list[int]:
    """The indices along `axis` at which anything differs from the index before."""
    differs = np.moveaxis(np.diff(values, axis=axis) != 0, axis, 0)
    return [1 + int(index) for index in np.flatnonzero(differs.any(tuple(range(1, values.ndim))))]


def _select(builder: Builder, x: Node, wanted: Array) -> Node:
    """The elements of `x` at the flat indices `wanted`: some indices of each axis, in any order of axes."""
    if x.is_constant:
        return builder.constant(x.data.take(wanted), x.type.encoding)
    x = builder.add(ops.Reshape(x.shape or (1,)), x)
    indices = np.unravel_index(wanted.ravel(), x.shape)
    picks, order = (
        [along[np.sort(np.unique(along, return_index=True)[1])] for along in indices],
        _slowest_first(indices),
    )
    if not np.array_equal(np.ravel_multi_index(np.ix_(*picks), x.shape).transpose(order).ravel(), wanted.ravel()):
        raise _IrregularError(set())
    for axis, along in enumerate(picks):
        steps = np.unique(np.diff(along))
        if len(steps) <= 1 and (step := int(steps[0]) if len(steps) else 1) > 0:
            x = builder.add(ops.Slice(axis, int(along[0]), int(along[-1]) + 1, step), x)
        elif np.count_nonzero(np.diff(along) != 1) < _MOST_PIECES:
            x = builder.add(ops.Gather(axis), x, builder.constant(along, dtype=DType.INT64))
        else:
            raise _IrregularError(set())
    return builder.add(ops.Reshape(wanted.shape), builder.add(ops.Permute(tuple(order)), x))

"""Keep out of a TOSA graph the patterns that Vela 5.2 miscompiles. No rewrite changes an integer.

docs/targets/ethos-u.md lists the faults. Each remedy costs cycles only where its pattern occurs.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace
from itertools import groupby

from requant.ir import Graph, Node
from requant.ir.graph import owner
from requant.targets.ethos_u.shared_weights import keep_biases_apart
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import MAX_DILATION, MAX_STRIDE, Chip
from requant.targets.tosa.dialect import I8, I16, I32, I48
from requant.targets.tosa.lower.emitter import Emitter, Rule, rewritten

_RANK = 4
_ELEMENTWISE = tosa.Rescale | tosa.Clamp | tosa.Table | tosa.Unary | tosa.Binary | tosa.Mul
_LONGEST_CHAIN = 4  # Operations.
_TABLES_SHARE_MEMORY = 64  # With no more MACs than this, the accumulators' memory holds the tables too.


def avoid_faults(graph: Graph, chip: Chip) -> Graph:
    """Each remedy sees what the ones before it made."""
    for remedy in _REMEDIES:
        graph = rewritten(graph, chip, remedy)
    return _unshare_widenings(keep_biases_apart(graph), chip)


def isolate(graph: Graph, chip: Chip, names: Container[str]) -> Graph:
    """The safest lowering of the operators `names`: no padding, and a copy wherever Vela could move or fuse."""

    def is_isolated(node: Node) -> bool:
        return owner(node.name, names) in names

    def copied(emit: Emitter, x: Node) -> Node:
        """On both sides of a RESHAPE."""
        return emit.copied(emit.before_reshape(x, emit.copied) if isinstance(x.op, tosa.Reshape) else x)

    def remedy(emit: Emitter, node: Node) -> Node | None:
        if not is_isolated(node):
            return None
        moves = isinstance(node.op, tosa.Movement)
        operands = [x if x.is_constant or (is_isolated(x) and not moves) else copied(emit, x) for x in node.inputs]
        if isinstance(node.op, tosa.Convolution):
            return _padded_first(emit, replace(node, inputs=tuple(operands)), (0, 1))
        result = emit.add(node.op, *operands)
        return emit.copied(result) if (moves or node.name in names) and result.dtype is not I48 else result

    return rewritten(graph, chip, remedy) if names else graph


def _is_slice(x: Node) -> bool:
    """Vela moves a SLICE into its reader, also across a RESHAPE that only adds or drops leading axes of size 1."""
    y = x.inputs[0] if isinstance(x.op, tosa.Reshape) else x
    rank = min(x.rank, y.rank)
    return isinstance(y.op, tosa.Slice) and x.shape[x.rank - rank :] == y.shape[y.rank - rank :]


def _fused_with(x: Node) -> Node:
    """The operator whose output stage gives x."""
    while isinstance(x.op, tosa.Rescale | tosa.Clamp | tosa.Reshape):
        x = x.inputs[0]
    return x


def _with_first(emit: Emitter, node: Node, x: Node) -> Node:
    return emit.add(node.op, x, *node.inputs[1:])


def _padded_first(emit: Emitter, node: Node, axes: tuple[int, ...]) -> Node:
    """The convolution, with its padding along `axes` written out."""
    op, x = node.op, node.inputs[0]
    assert isinstance(op, tosa.Convolution)
    sides = list(op.pad)
    for axis in axes:
        x = emit.pad(x, 1 + axis, sides[2 * axis], sides[2 * axis + 1], op.input_zp)
        sides[2 * axis : 2 * axis + 2] = 0, 0
    return emit.add(replace(op, pad=(sides[0], sides[1], sides[2], sides[3])), x, *node.inputs[1:])


def _dilation_into_padding(emit: Emitter, node: Node) -> Node | None:
    """Vela makes a large dilation one operation for each phase, and a phase may read nothing but padding."""
    op = node.op
    if not isinstance(op, tosa.Convolution) or max(op.dilation) <= MAX_DILATION:
        return None
    x, weight, _ = node.inputs
    kernel = weight.shape[:2] if isinstance(op, tosa.DepthwiseConv2d) else weight.shape[1:3]

    def has_empty_phase(axis: int) -> bool:
        stride, dilation, before = op.stride[axis], op.dilation[axis], op.pad[2 * axis]
        phases, rows = dilation // math.gcd(stride, dilation), range(node.shape[1 + axis])
        taps = range(-before, kernel[axis] * dilation - before, dilation)
        return not all(
            any(0 <= row * stride + tap < x.shape[1 + axis] for row in rows[phase::phases] for tap in taps)
            for phase in rows[:phases]
        )

    return _padded_first(emit, node, axes) if (axes := tuple(filter(has_empty_phase, (0, 1)))) else None


def _split_window_on_a_slice(emit: Emitter, node: Node) -> Node | None:
    """Where Vela splits an operator that reads a SLICE, the padding moves from the top and left to the other sides.

    The phases of a dilation also lose as many rows and columns as lie before the SLICE.
    """
    op, x = node.op, node.inputs[0]
    if not isinstance(op, tosa.Convolution | tosa.Pool) or not _is_slice(x):
        return None
    dilated = isinstance(op, tosa.Convolution) and max(op.dilation) > MAX_DILATION
    split = dilated or max(op.stride) > MAX_STRIDE or x.shape[0] > 1
    cut = x.op if isinstance(x.op, tosa.Slice) else x.inputs[0].op
    assert isinstance(cut, tosa.Slice)
    wrong = (split and (op.pad[0] or op.pad[2])) or (dilated and any(cut.start[-3:-1]))
    return _with_first(emit, node, emit.copied(x)) if wrong else None


def _minimum(emit: Emitter, node: Node) -> Node | None:
    """Vela's own -1 - max(-1 - x) for Ethos-U55 loses a RESHAPE on either side."""
    if not (emit.chip.u55_backend and isinstance(node.op, tosa.Reduce) and node.op.name == "REDUCE_MIN"):
        return None

    def inverted(x: Node) -> Node:
        return emit.rescale(emit.binary("SUB", emit.scalar(-1, x), emit.widen(x)), 1, x.dtype, bound=2**15)

    return inverted(emit.add(tosa.Reduce("REDUCE_MAX", node.op.axis), inverted(node.inputs[0])))


def _extreme_of_one_row(emit: Emitter, node: Node) -> Node | None:
    """Reducing a column that was reshaped to a row, Vela writes the column in bricks into room for the row."""
    op, x = node.op, node.inputs[0]
    if not isinstance(op, tosa.Reduce) or op.name == "REDUCE_SUM" or op.axis != x.rank - 1:
        return None
    if not isinstance(x.op, tosa.Reshape) or x.type.size != x.shape[-1] or x.inputs[0].shape[-1:] == x.shape[-1:]:
        return None
    return emit.reshape(emit.add(replace(op, axis=2), emit.reshape(x, (1, 1, x.type.size, 1))), node.shape)


def _elementwise_past_four_axes(emit: Emitter, node: Node) -> Node | None:
    """Vela drops axes there, but not from a SLICE or a scalar operand. So join those that broadcast alike first."""
    op, operands = node.op, node.inputs[: 1 if isinstance(node.op, tosa.Table) else None]
    by_channel = isinstance(op, tosa.Rescale) and len(op.shifts) > 1
    if node.rank <= _RANK or by_channel or not isinstance(op, _ELEMENTWISE):
        return None
    long = [axis for axis in range(node.rank) if node.shape[axis] > 1]
    alike = groupby(long, lambda axis: (axis in long[-2:] and axis, *(x.shape[axis] > 1 for x in operands)))
    runs = [[axis] for axis in long] if len(long) < _RANK else [list(axes) for _, axes in alike]
    if len(runs) > _RANK:
        return None
    runs = [[]] * (_RANK - len(runs)) + runs
    joined = [emit.reshape(x, [math.prod(x.shape[axis] for axis in run) for run in runs]) for x in operands]
    return emit.reshape(emit.add(op, *joined, *node.inputs[len(operands) :]), node.shape)


def _widening_alone(emit: Emitter, node: Node) -> Node | None:
    """Ethos-U55 widens only the two narrow operands of one operation, or what it sums.

    For any other, Vela adds two passes that lose a SLICE, a CONCAT or a RESHAPE. Adding a narrow zero is one pass.
    """
    narrow = [x.inputs[0].dtype if _widens(x) else I32 for x in node.inputs]
    fused = isinstance(node.op, tosa.Reduce) or (isinstance(node.op, tosa.Binary | tosa.Mul) and narrow[0] is narrow[1])
    if not emit.chip.u55_backend or fused or set(narrow) == {I32}:
        return None

    def widened(x: Node) -> Node:
        assert isinstance(x.op, tosa.Rescale)
        codes = x.inputs[0]
        total = emit.binary("ADD", emit.widen(codes, x.op.input_zp), emit.widen(emit.scalar(0, x, codes.dtype)))
        unit = all(multiplier == 1 << shift for multiplier, shift in zip(x.op.multipliers, x.op.shifts, strict=True))
        return total if unit else emit.add(replace(x.op, input_zp=0), total)

    return emit.add(node.op, *(widened(x) if _widens(x) else x for x in node.inputs))


def _unshare_widenings(graph: Graph, chip: Chip) -> Graph:
    """Vela copies a widening for each of its readers too late to fuse them all, and the rest lose their shapes.

    On Ethos-U85 that only costs cycles, and only where the readers could take narrow codes.
    A builder would share the copies again, so this makes its own nodes, and comes last.
    """
    shared = {node for node in graph.operations if _widens(node) and len(graph.readers[node]) > 1} - graph.results
    if not chip.u55_backend:
        shared = {
            x for x in shared if all(isinstance(reader.op, tosa.Binary | tosa.Mul) for reader in graph.readers[x])
        }
    nodes: list[Node] = []
    made: dict[Node, Node] = {}
    for node in graph.nodes:
        copies = [
            replace(made[x], name=f"{node.name}.in{i}") if x in shared else made[x] for i, x in enumerate(node.inputs)
        ]
        made[node] = replace(node, inputs=tuple(copies)) if copies else node
        nodes += [copy for copy, x in zip(copies, node.inputs, strict=True) if x in shared]
        nodes += [] if node in shared else [made[node]]
    return replace(graph, nodes=tuple(nodes), outputs={name: made[node] for name, node in graph.outputs.items()})


def _widens(x: Node) -> bool:
    return isinstance(x.op, tosa.Rescale) and x.dtype is I32 and x.inputs[0].dtype.bits < 32 and not x.op.input_unsigned


def _sum_of_a_slice(emit: Emitter, node: Node) -> Node | None:
    """REDUCE_SUM reads the whole row that a SLICE cuts."""
    if not (isinstance(node.op, tosa.Reduce) and node.op.name == "REDUCE_SUM"):
        return None
    (terms,) = node.inputs
    x = terms.inputs[0] if _widens(terms) else terms
    if not _is_slice(x):
        return None
    return emit.add(node.op, emit.copied(x) if x is terms else emit.add(terms.op, emit.copied(x)))


def _slices_of_a_rescale(emit: Emitter, node: Node) -> Node | None:
    """Vela repeats a RESCALE that it cannot fuse for each reader, and writes all of it into the room for one SLICE."""
    if not (emit.chip.u55_backend and isinstance(node.op, tosa.Slice)):
        return None
    (whole,) = node.inputs
    x = whole.inputs[0] if isinstance(whole.op, tosa.Reshape) else whole
    if not isinstance(x.op, tosa.Rescale) or not isinstance(x.inputs[0].op, tosa.Binary):
        return None
    # Ethos-U55 scales a sum as it writes it only if both terms are narrow.
    fused = all(_widens(term) for term in x.inputs[0].inputs)
    return None if fused else emit.add(node.op, emit.reshape(emit.copied(x), whole.shape))


def _several_passes_into_concat(emit: Emitter, node: Node) -> Node | None:
    """Ethos-U55's MATMUL writes its result as if it stood alone."""

    def misplaced(x: Node) -> bool:
        return emit.chip.u55_backend and isinstance(_fused_with(x).op, tosa.MatMul)

    if not isinstance(node.op, tosa.Concat | tosa.Pad) or not any(map(misplaced, node.inputs)):
        return None
    return emit.add(node.op, *(emit.copied(x) if misplaced(x) else x for x in node.inputs))


def _two_tables_in_a_chain(emit: Emitter, node: Node) -> Node | None:
    """Ethos-U85 loads a chain's tables before it starts, and a 16-bit one takes all the room. A pool ends a chain."""
    if not isinstance(node.op, tosa.Table) or emit.chip.u55_backend:
        return None
    x = node.inputs[0]

    def clashes(y: Node, room: int) -> bool:
        if isinstance(y.op, tosa.Table):
            return I32 in (y.dtype, node.dtype)
        room -= isinstance(y.op, tosa.Binary | tosa.Mul | tosa.Unary)
        chained = room > 0 and isinstance(y.op, _ELEMENTWISE | tosa.Reshape)
        return chained and any(clashes(z, room) for z in y.inputs if z.type.size == x.type.size and emit.is_private(z))

    if not (emit.is_private(x) and clashes(x, _LONGEST_CHAIN)):
        return None
    image = emit.reshape(x, (1, math.prod(x.shape[:-2]), *(1, 1, *x.shape)[-2:]))
    return _with_first(emit, node, emit.reshape(emit.add(tosa.MaxPool2d((1, 1)), image), x.shape))


def _table_after_transpose(emit: Emitter, node: Node) -> Node | None:
    """On the two smallest chips, the table of a transpose is sent to an address past the end of their memory."""
    if not isinstance(node.op, tosa.Table) or emit.chip.macs > _TABLES_SHARE_MEMORY:
        return None
    transposed = isinstance(_fused_with(node.inputs[0]).op, tosa.Transpose)
    return _with_first(emit, node, emit.copied(node.inputs[0])) if transposed else None


def _extreme_into_16_bits(emit: Emitter, node: Node) -> Node | None:
    """Ethos-U85 fuses both RESCALEs into an int8 MAXIMUM or MINIMUM, and still saturates at 127. An ADD parts them."""
    op, x = node.op, node.inputs[0]
    if emit.chip.u55_backend or not (isinstance(op, tosa.Rescale) and x.dtype is I8 and node.dtype is I16):
        return None
    source = _fused_with(x).op
    if op.input_unsigned or not (isinstance(source, tosa.Binary) and source.name in ("MAXIMUM", "MINIMUM")):
        return None
    total = emit.binary("ADD", emit.widen(x, op.input_zp), emit.widen(emit.scalar(0, x, I8)))
    return emit.add(replace(op, input_zp=0), total)


_REMEDIES: tuple[Rule, ...] = (
    _dilation_into_padding,
    _split_window_on_a_slice,
    _minimum,
    _extreme_of_one_row,
    _sum_of_a_slice,
    _slices_of_a_rescale,
    _several_passes_into_concat,
    _two_tables_in_a_chain,
    _table_after_transpose,
    _extreme_into_16_bits,
    _elementwise_past_four_axes,
    _widening_alone,
)

"""Give constant weights to a layer whose kernel is a constant times run-time vectors, or a mixture of constants.

A vector along the kernel's inputs scales the layer's input, and any other scales its result. The kernel is never made.
A front end writes a convolution with such a kernel as a product with patches, and it becomes a Conv again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Array
from requant.simplify.algebra.factored import Factor, Term, factored
from requant.simplify.support.axes import varying
from requant.simplify.support.channels import is_free_layer

_SQUARE = ops.Pointwise("pow", (2.0,))
_MOST_WEIGHTS_PER_ELEMENT = 4  # Of the kernel. A layer that is made from it may hold many zeros.


@dataclass(frozen=True)
class _Patches:
    """What a window meets in a picture. The window's padding may be negative, and then crops."""

    picture: Node
    window: ops.Window


def constant_kernel(builder: Builder, node: Node) -> Node | None:
    if not (isinstance(node.op, ops.MatMul) and node.is_real and all(x.type.static for x in node.inputs)):
        return None
    left, right = node.inputs
    swap = (*range(node.rank - 2), node.rank - 1, node.rank - 2)
    if terms := _matrices(left):
        if (patches := _patches(right)) and (y := _convolution(builder, node, terms, patches)):
            return y
        rows = _linear(builder, builder.add(ops.Permute(swap), right), terms)
        return rows and builder.add(ops.Expand(node.shape), builder.add(ops.Permute(swap), rows))
    terms = [term.moved(right.shape, lambda array: array.transpose(swap)) for term in _matrices(right)]
    rows = _linear(builder, left, terms) if terms else None
    return rows and builder.add(ops.Expand(node.shape), rows)


def _matrices(kernel: Node) -> list[Term]:
    """Its terms, if each has a whole constant matrix. The product of two layers' results has none."""
    terms = [] if kernel.is_constant else factored(kernel)
    whole = (x.constant.shape[-2:] == kernel.shape[-2:] and len(varying(x.constant)) > 1 for x in terms)
    return terms if all(whole) else []


def _linear(builder: Builder, x: Node, terms: Sequence[Term]) -> Node | None:
    """The terms are [..., outputs, inputs]."""
    factors = [factor.indices for term in terms for factor in term.factors]
    if any(min(array.shape[-2:]) > 1 for array in factors) or any(
        max(t.constant.shape[:-2], default=1) > 1 for t in terms
    ):
        return None

    def layer(x: Node, weight: Array) -> Node:
        weight = weight.reshape(weight.shape[-2:])
        return builder.add(ops.Linear(), x, builder.constant(weight), builder.constant(np.zeros(len(weight))))

    def vector(factor: Factor) -> Node:
        *batch, outputs, inputs = factor.indices.shape
        return factor.build(builder, (*batch, 1, outputs * inputs))

    return _mixed(builder, x, terms, layer, vector)


def _convolution(builder: Builder, node: Node, terms: Sequence[Term], patches: _Patches) -> Node | None:
    """The terms are [1, groups, outputs, inputs * taps]. Groups that share a constant are a batch."""
    x, window, (batch, groups, outputs, _) = patches.picture, patches.window, node.shape
    inputs, shape = x.shape[1] // groups, node.inputs[0].shape
    if shape[:2] != (1, groups):
        return None
    # From here on, a factor is [1, groups, outputs, inputs, taps].
    terms = [term.moved(shape, lambda array: array.reshape(1, groups, outputs, inputs, -1)) for term in terms]
    if any(f.indices.shape[4] > 1 or min(f.indices.shape[2:4]) > 1 for term in terms for f in term.factors):
        return None
    shared = 1 in (batch, groups) and all(term.constant.shape[1] == 1 for term in terms)
    kept = 1 if shared else groups
    terms = [_by_channel(term, groups, inputs, outputs, shared) for term in terms]
    if shared:
        x = builder.add(ops.Reshape((batch * groups, inputs, *x.shape[2:])), x)
    for axis, (before, after) in enumerate(window.padding, 2):
        x = builder.add(ops.Slice(axis, max(-before, 0), x.shape[axis] - max(-after, 0)), x)
    rows, columns = ((max(before, 0), max(after, 0)) for before, after in window.padding)
    op = ops.Conv(replace(window, padding=(rows, columns)), kept)

    def layer(x: Node, weight: Array) -> Node:
        weight = np.broadcast_to(weight, (1, kept, outputs, inputs, window.kernel[0] * window.kernel[1]))
        weight = weight.reshape(kept * outputs, inputs, *window.kernel).copy()
        return builder.add(op, x, builder.constant(weight), builder.constant(np.zeros(len(weight))))

    def vector(factor: Factor) -> Node:
        size = factor.indices.size
        count = factor.indices.shape[1] if shared else 1
        return factor.build(builder, (count, size // count, 1, 1))

    return builder.add(ops.Reshape(node.shape), _mixed(builder, x, terms, layer, vector))


def transposed_convolution(builder: Builder, node: Node) -> Node | None:
    """A front end writes one as a product for each tap's share, and a grouped layer that puts the shares in place."""
    match node:
        case Node(op=ops.Conv(window, groups), inputs=(Node(op=ops.Reshape(), inputs=(shares,)), places, bias)):
            if not (isinstance(shares.op, ops.MatMul) and is_free_layer(node) and node.inputs[0].type.static):
                return None
        case _:
            return None
    (kernel, pixels), (batch, channels, *size) = shares.inputs, node.inputs[0].shape
    inputs, taps, phases = kernel.shape[-1], places.shape[1], node.shape[1] // groups
    if groups == 1 or shares.shape[:-1] != (batch, 1, channels) or kernel.shape[0] > 1:
        return None
    if phases * window.kernel[0] * window.kernel[1] > _MOST_WEIGHTS_PER_ELEMENT * taps:
        return None
    terms = [term.moved(kernel.shape, lambda array: array.reshape(groups, taps, inputs)) for term in _matrices(kernel)]
    shapes = [factor.indices.shape for term in terms for factor in term.factors]
    if not terms or any(shape[1] > 1 or min(shape[0], shape[2]) > 1 for shape in shapes):
        return None

    def layer(x: Node, weight: Array) -> Node:
        spread = places.data.reshape(groups, phases, taps, -1), np.broadcast_to(weight, (groups, taps, inputs))
        weight = np.einsum("gptk,gti->gpik", *spread).reshape(-1, inputs, *window.kernel)
        return builder.add(ops.Conv(window), x, builder.constant(weight), builder.constant(np.zeros(len(weight))))

    def vector(factor: Factor) -> Node:
        indices = factor.indices.repeat(phases if len(factor.indices) > 1 else 1, 0)
        return replace(factor, indices=indices).build(builder, (1, indices.size, 1, 1))

    y = _mixed(builder, builder.add(ops.Reshape((batch, inputs, *size)), pixels), terms, layer, vector)
    return builder.add(ops.Add(), y, builder.constant(bias.data.reshape(1, -1, 1, 1)))


def _by_channel(term: Term, groups: int, inputs: int, outputs: int, shared: bool) -> Term:
    """With factors of [1, groups, outputs, 1] or [1, groups, 1, inputs], spread over all channels if they vary."""
    factors = []
    for factor in term.factors:
        indices = factor.indices[..., 0]
        if not shared and indices.size > 1:
            indices = np.broadcast_to(indices, (1, groups, *((1, inputs) if indices.shape[3] > 1 else (outputs, 1))))
        factors.append(replace(factor, indices=indices))
    return Term(term.constant, tuple(factors))


def _mixed(
    builder: Builder,
    x: Node,
    terms: Sequence[Term],
    layer: Callable[[Node, Array], Node],
    vector: Callable[[Factor], Node],
) -> Node:
    """The sum of one layer for each term. A factor that varies along its last axis scales the input."""
    multiply, results = partial(builder.add, ops.Mul()), []
    for term in terms:
        before = [vector(factor) for factor in term.factors if factor.indices.shape[-1] > 1]
        after = [vector(factor) for factor in term.factors if factor.indices.shape[-1] == 1]
        y = layer(multiply(x, reduce(multiply, before)) if before else x, term.constant)
        results.append(multiply(y, reduce(multiply, after)) if after else y)
    return reduce(partial(builder.add, ops.Add()), results)


def _patches(columns: Node) -> _Patches | None:
    """If `columns` is [batch, groups, inputs * taps, positions], as `frontends.windows.convolve` makes it."""
    if not isinstance(columns.op, ops.Reshape) or columns.rank != 4:
        return None
    (stacked,) = columns.inputs
    taps = [stacked]
    if stacked.op == ops.Concat(2) and all(isinstance(x.op, ops.Reshape) and x.rank == 5 for x in stacked.inputs):
        taps = [x.inputs[0] for x in stacked.inputs]
    shape = taps[0].shape
    if len(shape) != 4 or any(x.shape != shape for x in taps) or shape[1] % columns.shape[1]:
        return None
    if (columns.shape[0], columns.shape[3]) != (shape[0], shape[2] * shape[3]):
        return None
    if len(taps) > 1 and stacked.shape != (*shape[:2], len(taps), *shape[2:]):
        return None
    pictures, starts, strides = zip(*map(_sampled, taps), strict=True)
    lines = [sorted({start[axis] for start in starts}) for axis in (0, 1)]
    gaps = [set(np.diff(line).tolist()) or {1} for line in lines]
    if len({*pictures}) > 1 or len({*strides}) > 1 or list(starts) != list(product(*lines)) or max(map(len, gaps)) > 1:
        return None
    rows, columns_ = (
        (-line[0], line[-1] + (count - 1) * stride + 1 - size)
        for line, count, stride, size in zip(lines, shape[2:], strides[0], pictures[0].shape[2:], strict=True)
    )
    # The last rows that no window reaches need no crop.
    padding = tuple(
        (before, 0 if -stride < after < 0 else after)
        for (before, after), stride in zip((rows, columns_), strides[0], strict=True)
    )
    if any(
        max(-before, 0) + max(-after, 0) >= size
        for (before, after), size in zip(padding, pictures[0].shape[2:], strict=True)
    ):
        return None
    window = ops.Window((len(lines[0]), len(lines[1])), strides[0], (padding[0], padding[1]), (*gaps[0], *gaps[1]))
    return _Patches(pictures[0], window)


def _sampled(tap: Node) -> tuple[Node, tuple[int, int], tuple[int, int]]:
    """The picture that a tap is a padded and strided slice of, its first row and column there, and its strides."""
    starts, strides = [0, 0], [1, 1]
    for axis in (1, 0):
        if isinstance(op := tap.op, ops.Slice) and op.axis == 2 + axis:
            starts[axis], strides[axis], tap = op.start, op.step, tap.inputs[0]
        if (
            isinstance(op := tap.op, ops.Pad)
            and not op.value
            and sum(map(sum, op.amounts)) == sum(op.amounts[2 + axis])
        ):
            starts[axis], tap = starts[axis] - op.amounts[2 + axis][0], tap.inputs[0]
    return tap, (starts[0], starts[1]), (strides[0], strides[1])


def length_of_kernel(builder: Builder, node: Node) -> Node | None:
    """The sums of squares of a constant times a vector are a linear layer on the vector's squares."""
    if not isinstance(node.op, ops.Sum | ops.Mean | ops.L2Norm) or not node.inputs[0].type.static:
        return None
    (x,) = node.inputs
    if not isinstance(node.op, ops.L2Norm):
        if not (x.op == _SQUARE or (isinstance(x.op, ops.Mul) and x.inputs[0] is x.inputs[1])):
            return None
        x = x.inputs[0]
    match factored(x):
        case [Term(constant, (Factor(vector, indices, False),))] if constant.size > vector.type.size:
            outputs, inputs = node.type.size, vector.type.size
        case _:
            return None
    if outputs * inputs > _MOST_WEIGHTS_PER_ELEMENT * x.type.size:
        return None
    rows, columns, squares = np.broadcast_arrays(
        Factor.whole(node).indices, indices, np.broadcast_to(constant**2, x.shape)
    )
    sums = np.bincount((rows * inputs + columns).ravel(), squares.ravel(), outputs * inputs)
    weight = sums.reshape(outputs, inputs) * (outputs / x.type.size if isinstance(node.op, ops.Mean) else 1.0)
    row = builder.add(ops.Reshape((1, inputs)), builder.add(_SQUARE, vector))
    y = builder.add(ops.Linear(), row, builder.constant(weight), builder.constant(np.zeros(outputs)))
    y = builder.add(ops.Reshape(node.shape), y)
    return builder.add(ops.Pointwise("sqrt"), y) if isinstance(node.op, ops.L2Norm) else y


def factor_kernels(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, transposed_convolution), length_of_kernel, constant_kernel)

"""Distances between all pairs of points as a matrix product: |a|² - 2 a·b + |b|².

The terms are large where a distance is small, so the points are centred first and the product works at 16 bits or in
float. Differences stay as they are where the samples' nearest distances are too short even for that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from torch import Tensor

from requant import ops
from requant.data.dataset import Dataset
from requant.ir import Builder, Graph, Node, rewrite
from requant.ir.evaluate import Interpreter
from requant.numerics.encoding import Array, Codes, Encoding
from requant.simplify.algebra.pairs import Pairs, Points, find_pairs
from requant.simplify.support.axes import is_view, unviewed
from requant.simplify.support.edit import remake, remake_chain

_SAMPLES = 8
_ROWS_LOOKED_AT = 256  # Of each sample.
_FEWEST_DIFFERENCES = 1 << 12
# At 16 bits a squared distance is off by about 1e-4 of a centred point's squared length. From this share of that
# length on, the nearest distances keep 30 dB.
_SHORTEST = 2.5e-3
_FINE = 16  # A bank's fine bytes weigh the operand divided by this.
_MOST_SHARES = 16
_ROOT = ops.Pointwise("sqrt")


@dataclass(frozen=True)
class Arithmetic:
    """How a target does wide steps."""

    floats: bool
    tabulates: bool
    stays_wide: Callable[[Node], bool]  # Whether a MatMul can read both operands at 16 bits.


def distances_as_products(graph: Graph, samples: Dataset, arithmetic: Arithmetic) -> Graph:
    floats = arithmetic.floats
    found = [x for x in find_pairs(graph) if not x.subtracts or _differences(x) >= _FEWEST_DIFFERENCES]
    seen = _observe(graph, samples, found) if found else {}
    centres = {}
    for pairs in found:
        left, right = seen[id(pairs.left)], seen[id(pairs.right)]
        if not (left and right):
            continue
        centre = np.mean([x.mean((0, 1)) for x in right], 0)
        if np.isfinite(centre).all() and (floats or not pairs.subtracts or _are_apart(pairs, left, right, centre)):
            centres[pairs.result] = pairs, centre
    if not centres:
        return graph
    builder, wide = Builder(graph.stage), _until_nearest(graph, centres.keys())
    made: dict[Node, Node] = {}

    def centred(points: Points, centre: Array) -> Node:
        if not isinstance(points.source, Node):
            return builder.constant(points.arranged(points.source) - centre)
        x = points.build(builder, made[points.source])
        return builder.add(ops.ChannelAffine(2), x, builder.constant(np.ones_like(centre)), builder.constant(-centre))

    def visit(node: Node, inputs: list[Node]) -> Node:
        made.update(zip(node.inputs, inputs, strict=True))
        if node in wide:
            builder.keep_wide()
        if node not in centres:
            return builder.copy(node, inputs)
        pairs, centre = centres[node]
        left, right = centred(pairs.left, centre), centred(pairs.right, centre)
        squares: Node | None
        if right.is_constant and right.shape[0] == 1 and not floats:
            squares = _by_layer(builder, left, right.data[0].astype(np.float64), pairs.gain, arithmetic)
        elif (squares := _by_product(builder, left, right, pairs.gain, arithmetic)) is None:
            builder.at(node.name, node.source)
            return builder.copy(node, inputs)
        y = builder.add(ops.Clamp(0.0), squares)
        if isinstance(node.op, ops.L2Norm):
            y = builder.add(_ROOT, y)
        return pairs.as_result(builder, y)

    return rewrite(builder.transform(graph, visit), root_after_extreme)


def _until_nearest(graph: Graph, distances: Iterable[Node]) -> set[Node]:
    """The distances, and the model's own steps from them to the nearest. A byte cannot hold both short and long."""
    steps = set(distances)
    for node in graph.operations:
        follows = isinstance(node.op, ops.Clamp | ops.Scale | ops.Amin | ops.Amax) or node.op == _ROOT or is_view(node)
        if follows and node.inputs[0] in steps:
            steps.add(node)
    return steps


def _differences(pairs: Pairs) -> int:
    return int(np.prod(pairs.left.shape)) * pairs.right.shape[1]


def _observe(graph: Graph, samples: Dataset, found: list[Pairs]) -> dict[int, list[Array]]:
    """Each set of points in a few samples, by its `id`."""
    sets = [points for pairs in found for points in (pairs.left, pairs.right)]
    seen = defaultdict(list, {id(x): [x.arranged(x.source)] for x in sets if not isinstance(x.source, Node)})

    def observe(node: Node, value: Tensor) -> None:
        for points in sets:
            if points.source is node and len(seen[id(points)]) < _SAMPLES:
                seen[id(points)].append(points.arranged(value.numpy()))

    run = partial(Interpreter(graph).stream, observe=observe)
    for count, _ in enumerate(chain(run(samples.spread(_SAMPLES)), run(samples)), 1):
        # Of several entries, the first samples may have called only some.
        if count >= _SAMPLES and all(seen[id(points)] for points in sets):
            break
    return seen


def _are_apart(pairs: Pairs, lefts: list[Array], rights: list[Array], centre: Array) -> bool:
    """Whether the nearest distances survive cancellation. A point's distance from itself does not count."""
    sources = {unviewed(x.source) if isinstance(x.source, Node) else None for x in (pairs.left, pairs.right)}
    rank = int(len(sources) == 1)
    nearest, lengths = [], []
    for index, left in enumerate(lefts):
        a, b = left[:, :: -(-left.shape[1] // _ROWS_LOOKED_AT)] - centre, rights[index % len(rights)] - centre
        first, second = np.square(a).sum(2)[:, :, None], np.square(b).sum(2)[:, None]
        nearest.append(np.partition(first + second - 2 * a @ b.swapaxes(1, 2), rank)[..., rank].mean())
        lengths.append(max(first.mean(), second.mean()))
    return bool(np.mean(nearest) >= _SHORTEST * np.mean(lengths))


def _squared_lengths(builder: Builder, x: Node, arithmetic: Arithmetic) -> Node:
    """Squares from a table would cost 6 dB. A norm sums exact ones."""
    if not arithmetic.tabulates:
        return builder.add(ops.Sum((2,)), builder.add(ops.Mul(), x, x))
    lengths = builder.add(ops.L2Norm((2,)), x)
    return builder.add(ops.Mul(), lengths, lengths)


def _by_layer(builder: Builder, x: Node, bank: Array, gain: float, arithmetic: Arithmetic) -> Node:
    """One layer on (x, x / 16, |x|²), so that the large terms meet in its accumulator and are never rounded.

    The bank is a coarse and a fine byte, 12 bits in all, and |b|² is of just those numbers.
    """
    step = float(np.float32(2 * gain * max(np.abs(bank).max(), 1e-12) / 127))
    wanted = -2 * gain * bank / step
    coarse = np.rint(wanted)
    fine = np.rint((wanted - coarse) * _FINE)
    held = (coarse + fine / _FINE) * step / (-2 * gain)
    # The features share an encoding, so |x|² comes in shares that are about as large as x's elements.
    shares = int(np.clip(np.square(wanted / 127).sum(1).max() / 4, 1, _MOST_SHARES))
    codes = np.concatenate([coarse, fine, np.full((len(bank), shares), 127)], 1)
    weight = builder.constant(codes, Encoding.per_axis(Codes.symmetric(8), np.full(len(bank), step, np.float32), 0))
    lengths = builder.add(ops.Scale(gain / (127 * step * shares)), _squared_lengths(builder, x, arithmetic))
    features = builder.add(ops.Concat(2), x, builder.add(ops.Scale(1 / _FINE), x), *[lengths] * shares)
    return builder.add(ops.Linear(), features, weight, builder.constant(gain * np.square(held).sum(1)))


def _by_product(builder: Builder, a: Node, b: Node, gain: float, arithmetic: Arithmetic) -> Node | None:
    swap = partial(builder.add, ops.Permute((0, 2, 1)))
    product = builder.add(ops.MatMul(), a, swap(b))
    if not (arithmetic.floats or arithmetic.stays_wide(product)):
        return None
    first, second = (builder.add(ops.Scale(0.5), _squared_lengths(builder, x, arithmetic)) for x in (a, b))
    halves = builder.add(ops.Add(), builder.add(ops.Sub(), first, product), swap(second))
    return builder.add(ops.Scale(2 * gain), halves)


def root_after_extreme(builder: Builder, node: Node) -> Node | None:
    """Only the distance that is kept needs its root, and the squares are then encoded for that one's range."""
    x = node.inputs[0]
    views: list[Node] = []
    while is_view(x):
        views.insert(0, x)
        x = x.inputs[0]
    if not (isinstance(node.op, ops.Amin | ops.Amax) and x.op == _ROOT and x.source.wide):
        return None
    squares = remake_chain(builder, x.inputs[0], [*views, node])
    return remake(builder, x, squares)

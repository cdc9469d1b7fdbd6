"""Every rewrite keeps the meaning of seeded random graphs, and reaches a fixed point."""

import numpy as np
import pytest

from requant import ops
from requant.ir.types import with_size
from requant.quantize.executors import BySample
from requant.quantize.statistics import calibrate
from requant.recover.equalize import channel_axes, equalize
from requant.recover.parts import split_outputs, split_uneven, watched_axes
from requant.recover.smooth import smooth
from requant.simplify import drop_unread_rows, fuse_tables, prune_channels, simplify
from tests.support.rewrites import Sketch, assert_same, checked, random_feed


def random_step(b, x, values):
    random = b.random
    axis = int(random.choice([1, 1, 1, 2, 3]))
    size = x.shape[axis]
    start = int(random.integers(size))
    stop = int(random.integers(start, size)) + 1
    padding = int(random.integers(2))
    window = ops.Window((1 + 2 * padding,) * 2, padding=((padding, padding),) * 2)

    def pick(options):
        return options[random.integers(len(options))]

    def like(key):
        return pick([y for y in values if key(y.shape) == key(x.shape)])

    def sparse(op, outputs, *rest):
        rows = random.choice([0, 0.05, 1, 1], (outputs,) + (1,) * len(rest))
        weight = random.normal(size=(outputs, *rest)) * rows / np.sqrt(np.prod(rest))
        return b(op, x, b.constant(weight), b.normal(outputs))

    n, c, h, w = x.shape
    steps = [
        lambda: sparse(ops.Conv(window), 4, c, *window.kernel),
        lambda: sparse(ops.Conv(window), 6, c, *window.kernel),
        lambda: sparse(ops.Conv(window, c), c * pick([1, 2]), 1, *window.kernel),
        lambda: sparse(ops.Linear(), 4, w),
        lambda: b.affine(x, axis),
        lambda: b(ops.Scale(pick([-1, 0.1, 2]), pick([0, 0, 0.5])), x),
        lambda: b(pick([ops.Clamp(0), ops.Clamp(0), ops.Clamp(-1, 1), ops.Pointwise("tanh")]), x),
        lambda: b(pick([ops.Add(), ops.Sub(), ops.Mul(), ops.Maximum()]), x, like(tuple)),
        lambda: b(pick([ops.Add(), ops.Sub(), ops.Mul()]), b.normal(*with_size((1,) * 4, axis, size)), x),
        lambda: b(ops.Concat(axis), x, like(lambda shape: with_size(shape, axis, 0))),
        lambda: b(ops.Slice(axis, start, stop, pick([1, 1, 2])), x),
        lambda: b(ops.Permute((0, *map(int, random.permutation(3) + 1))), x),
        lambda: b(ops.Reshape(pick([(n, c, h * w, 1), (n, c * h, w, 1), (n, 1, c, h * w), (n, h, w, c)])), x),
        lambda: b(ops.Pad(with_size(((0, 0),) * 4, axis, (1, padding)), pick([0, 0, 1])), x),
        lambda: b(pick([ops.MaxPool(window), ops.AvgPool(window), ops.AvgPool(window, False)]), x),
        lambda: b(pick([ops.Mean, ops.Sum, ops.Amax])((axis,)), x),
        lambda: b(ops.Expand(tuple(3 if size == 1 else size for size in x.shape)), x),
        lambda: b(pick([ops.Softmax(axis), ops.Normalize(axis, True, 0.1), ops.Flip(axis)]), x),
        lambda: b(ops.MatMul(), x, b(ops.Permute((0, 1, 3, 2)), like(tuple))),
    ]
    return pick(steps)()


def random_graph(seed):
    b = Sketch()
    b.random = np.random.default_rng(seed)
    values = [b.x(2, 4, 4, 4)]
    for _ in range(14):
        x = values[-min(b.random.geometric(0.75), len(values))]
        if (y := random_step(b, x, values)).type.size < 5000:
            values.append(y)
    return b.graph(*values[-1 :: -int(b.random.integers(4, 20))])


@pytest.mark.parametrize("seed", range(120))
def test_rewrites_keep_the_meaning(seed):
    graph = random_graph(seed)
    checked(lambda graph: prune_channels(graph, 1 + seed % 3), graph)
    simple = checked(fuse_tables, checked(prune_channels, checked(simplify, graph)))
    statistics = calibrate(BySample(simple, [random_feed(simple)]), watched_axes(simple) | channel_axes(simple))
    for rewrite in (equalize, smooth):
        assert_same(graph, rewrite(simple, statistics, threshold=-100, strength=1))
    for rewrite in (split_outputs, split_uneven):
        assert_same(graph, rewrite(simple, statistics))


def test_unread_rows_are_dropped_without_changing_the_rest():
    changed = 0
    for seed in range(300):
        b, graph = Sketch(), random_graph(seed)
        last, *others = b.inline(graph, b.x(2, 4, 4, 4))
        product = b.linear(last, 4) if seed % 3 else last
        axis = seed % 4
        start = product.shape[axis] // 2
        graph = b.graph(b(ops.Slice(axis, start, start + 1), product), *others[: seed % 2])
        changed += checked(drop_unread_rows, graph) is not graph
    assert changed > 100

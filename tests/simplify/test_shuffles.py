import numpy as np
import pytest

from requant import ops
from requant.simplify import simplify
from tests.support.rewrites import Sketch, assert_same, checked, kinds

RELU = ops.Clamp(0)


def by_views(b, x, groups=2):
    n, c, h, w = x.shape
    return b(ops.Reshape(x.shape), b(ops.Permute((0, 2, 1, 3, 4)), b(ops.Reshape((n, groups, c // groups, h, w)), x)))


def by_indices(b, x):
    return b(ops.Gather(1), x, b.constant(np.arange(x.shape[1]).reshape(2, -1).T.ravel()))


def by_stack(b, x):
    n, c, h, w = x.shape
    return b(ops.Reshape(x.shape), b(ops.Concat(2), *(b(ops.Reshape((n, c // 2, 1, h, w)), y) for y in halves(b, x))))


def by_strides(b, x):
    return b(ops.Concat(1), *(b(ops.Slice(1, start, x.shape[1], 2), x) for start in (0, 1)))


def by_rows(b, x):
    n, c, h, w = x.shape
    rows = b(ops.Reshape((2, n, c // 2, h, w)), b(ops.Permute((1, 0, 2)), b(ops.Reshape((n * c // 2, 2, h * w)), x)))
    return b(
        ops.Concat(1), *(b(ops.Reshape((n, c // 2, h, w)), b(ops.Gather(0), rows, b.constant([i]))) for i in (0, 1))
    )


def in_nhwc(b, x):
    n, c, h, w = x.shape
    y = b(ops.Permute((0, 1, 2, 4, 3)), b(ops.Reshape((n, h, w, 2, c // 2)), b(ops.Permute((0, 2, 3, 1)), x)))
    return b(ops.Permute((0, 3, 1, 2)), b(ops.Reshape((n, h, w, c)), y))


def halves(b, x):
    half = x.shape[1] // 2
    return b(ops.Slice(1, 0, half), x), b(ops.Slice(1, half, 2 * half), x)


def unit(b, x):
    kept, changed = halves(b, x)
    return b(ops.Concat(1), kept, b(RELU, b.conv(changed, changed.shape[1])))


SHUFFLES = pytest.mark.parametrize("shuffle", [by_views, by_indices, by_stack, by_strides, by_rows, in_nhwc])


@SHUFFLES
def test_between_layers_nothing_is_left(shuffle):
    b = Sketch()
    x = b.affine(b.conv(shuffle(b, b(RELU, b.conv(b.x(2, 3, 4, 5), 12))), 12, 3, 1, groups=12), 1)
    assert kinds(checked(simplify, b.graph(b.conv(x, 4)))) == ["Conv", "Clamp", "Conv", "Conv"]


@SHUFFLES
def test_a_stage_of_units_only_slices_and_joins(shuffle):
    b = Sketch()
    x = b(RELU, b.conv(b.x(1, 3, 4, 5), 48))
    for _ in range(3):
        x = unit(b, shuffle(b, x))
    graph = checked(simplify, b.graph(b.conv(x, 4)))
    assert set(kinds(graph)) == {"Conv", "Clamp", "Slice", "Concat"}
    assert all(x.op.step == 1 for x in graph.operations if isinstance(x.op, ops.Slice))


@SHUFFLES
def test_at_an_output_one_gather_is_left(shuffle):
    b = Sketch()
    found = kinds(checked(simplify, b.graph(shuffle(b, unit(b, b.x(1, 12, 4, 5))))))
    assert sorted(found) == ["Clamp", "Concat", "Conv", "Gather", "Slice", "Slice"]


@pytest.mark.parametrize(("channels", "groups"), [(18, 1), (180, 3)])
def test_only_a_small_layer_gives_up_its_groups(channels, groups):
    b = Sketch()
    x = by_views(b, b.conv(b.x(1, channels, 2, 2), channels, groups=3), 3)
    graph = checked(simplify, b.graph(b.conv(x, channels, groups=3)))
    assert graph.operations[-1].op.groups == groups
    assert ("Gather" in kinds(graph)) == (groups > 1)


def test_a_shuffle_of_pixels_is_none():
    b = Sketch()
    x = b(ops.Permute((0, 2, 1, 3, 4)), b(ops.Reshape((1, 4, 4, 2, 2)), b.conv(b.x(1, 3, 4, 4), 4)))
    graph = b.graph(b.conv(b(ops.Reshape((1, 4, 4, 4)), x), 4))
    assert checked(simplify, graph) is graph


def random_step(b, x, earlier):
    shuffle = b.random.choice([by_views, by_indices, by_stack, by_strides, in_nhwc])
    steps = [
        *[lambda: shuffle(b, x)] * 4,
        lambda: b(ops.Gather(1), x, b.constant(b.random.choice(12, 12, replace=b.random.random() < 0.4))),
        lambda: unit(b, x),
        lambda: b.conv(x, 12, 3, 1, groups=int(b.random.choice([1, 2, 3, 12]))),
        lambda: b(RELU, b.affine(x, 1)),
        lambda: b(ops.Add(), x, earlier),
        lambda: b(ops.Softmax(1), x),
    ]
    return b.random.choice(steps)()


def test_random_shuffles_keep_the_meaning():
    for seed in range(40):
        b = Sketch()
        b.random, values = np.random.default_rng(seed), [b.x(2, 12, 2, 3)]
        for _ in range(10):
            x, earlier = (values[-min(b.random.geometric(p), len(values))] for p in (0.7, 0.3))
            values.append(random_step(b, x, earlier))
        graph = b.graph(*values[::-5])
        assert_same(graph, simplify(graph))


def test_one_shuffle_written_twice():
    b = Sketch()
    x = b.conv(b.x(1, 3, 2, 2), 12)
    found = kinds(checked(simplify, b.graph(x, by_views(b, x), by_stack(b, x), by_indices(b, x))))
    assert found == ["Conv", "Gather"]

import numpy as np

from requant import ops
from requant.ir import DType
from requant.simplify import fuse_tables
from tests.support.rewrites import Sketch, checked, kinds

TANH, SIGMOID = ops.Pointwise("tanh"), ops.Pointwise("sigmoid")


def test_diamond_with_a_comparison_is_one_table():
    b = Sketch()
    x = b.x(4, 8)
    positive = b(ops.Compare("gt"), x, b.constant(np.zeros((1, 1))))
    y = b(ops.Where(), positive, b(ops.Mul(), x, b(SIGMOID, x)), b(ops.Cast(DType.FLOAT), b(ops.Not(), positive)))
    assert kinds(checked(fuse_tables, b.graph(b(ops.Clamp(0.1), y)))) == ["Table"]


def test_clamps_and_scales_alone_stay():
    b = Sketch()
    graph = b.graph(b(ops.Scale(2), b(ops.Clamp(0, 6), b(ops.Scale(1, 3), b.x(4, 8)))))
    assert fuse_tables(graph) is graph


def test_leading_clamp_stays_outside_where_it_is_free():
    b = Sketch()
    x = b.x(4, 8)
    y = b(SIGMOID, b(ops.Clamp(-1, 1), x))
    assert kinds(checked(fuse_tables, b.graph(y))) == ["Clamp", "Table"]
    assert kinds(checked(fuse_tables, b.graph(y, b.linear(x, 2)))) == ["Table", "Linear"]


def test_shared_inner_value_does_not_chain_tables():
    b = Sketch()
    inner = b(TANH, b.x(4, 8))
    graph = checked(fuse_tables, b.graph(inner, b(SIGMOID, inner)))
    assert [node.inputs for node in graph.operations] == [(graph.inputs["x"],)] * 2


def test_two_tensors_end_a_table():
    b = Sketch()
    y = b(TANH, b(ops.Mul(), b(SIGMOID, b.x(4, 8)), b(ops.Add(), b.x(4, 8, name="z"), b.normal(4, 8))))
    assert kinds(checked(fuse_tables, b.graph(y))) == ["Table", "Add", "Mul", "Table"]


def test_boolean_result_reads_a_table():
    b = Sketch()
    y = b(ops.Compare("gt"), b(TANH, b.x(8)), b.constant([0.5]))
    assert kinds(checked(fuse_tables, b.graph(y))) == ["Table", "Compare"]


def test_links_meet_across_views():
    b = Sketch()
    y = b(ops.Permute((1, 0)), b(ops.Reshape((2, 16)), b(TANH, b.x(4, 8))))
    assert kinds(checked(fuse_tables, b.graph(b(SIGMOID, y)))) == ["Table", "Reshape", "Permute"]


def test_very_long_chain():
    b = Sketch()
    y = b.x(8)
    for _ in range(1500):
        y = b(ops.Pointwise("sin"), y)
    assert set(kinds(checked(fuse_tables, b.graph(y)))) == {"Table"}

from dataclasses import replace

import numpy as np
import pytest

from requant import ops
from requant.ir import Builder, Convert, Node, Stage, Type, rewrite
from requant.ir.text import graph_text
from requant.ir.verify import InvalidGraphError, verify
from requant.numerics.encoding import Codes, Encoding

FINE, COARSE = (Encoding.per_tensor(Codes.full(8), scale) for scale in (0.01, 0.1))


def start(stage=Stage.FLOAT, encoding=None):
    builder = Builder(stage)
    return builder, builder.input("x", Type((2, 3), encoding=encoding))


def test_equal_nodes_are_shared_and_unread_ones_dropped():
    builder, x = start()
    builder.add(ops.Pointwise("exp"), x)
    first, second = (builder.add(ops.Pointwise("tanh"), x) for _ in range(2))
    assert first is second
    assert [node.op.kind for node in builder.finish({"y": first}).operations] == ["tanh"]


def test_constants_and_identities_fold():
    builder, x = start()
    assert builder.add(ops.Scale(2, 1), builder.constant([1.0, 2.0])).data.tolist() == [3, 5]
    assert builder.add(ops.Permute((1, 0)), builder.add(ops.Permute((1, 0)), x)) is x
    assert builder.add(ops.Reshape((2, 3)), builder.add(ops.Reshape((6,)), x)) is x


def test_a_large_constant_is_not_copied():
    weights = np.ones((100, 100), np.float32)
    builder, _ = start()
    assert np.shares_memory(builder.constant(weights).data, weights)
    assert builder.constant(weights) is builder.constant(weights)


def test_a_conversion_through_float_is_looked_through():
    builder, x = start(Stage.QUANTIZED, FINE)
    real = builder.convert(x, None)
    assert builder.convert(real, FINE) is x
    assert builder.convert(real, COARSE).inputs == (x,)


def test_a_conversion_that_is_asked_for_twice_is_one_node():
    builder, x = start(Stage.QUANTIZED, FINE)
    twice = builder.add(ops.Concat(0), builder.convert(x, COARSE), builder.convert(x, COARSE))
    verify(builder.finish({"y": twice}))


def test_a_replacement_takes_the_name_and_no_rule_sees_its_own_result():
    builder, x = start()
    graph = builder.finish({"y": builder.rename(builder.add(ops.Pointwise("tanh"), x), "squash", None)})
    doubled = rewrite(graph, lambda builder, node: builder.add(node.op, builder.add(node.op, *node.inputs)))
    assert graph_text(doubled).splitlines()[2:] == [
        "  %squash.1 = tanh(%x, function=tanh) : float32[2, 3]",
        "  %squash = tanh(%squash.1, function=tanh) : float32[2, 3]",
        "  output y = %squash",
    ]
    assert rewrite(graph, lambda builder, node: None) is graph


def conversion(source, encoding, name):
    return Node(Convert(), (source,), source.type.encoded(encoding), name)


@pytest.mark.parametrize(
    ("make", "returned", "problem"),
    [
        (lambda x: [conversion(x, FINE, "a")], 1, "changes nothing"),
        (lambda x: [conversion(x, COARSE, "a"), conversion(x, COARSE, "b")], 2, "repeats a conversion"),
        (lambda x: [conversion(x, COARSE, "a"), conversion(x, None, "b")], 1, "unused"),
        (lambda x: [real := conversion(x, None, "a"), conversion(real, COARSE, "b")], 1, "through float"),
        (lambda x: [Node(ops.Flip(0), (x,), x.type.encoded(COARSE), "a")], 1, "differ in encoding"),
        (lambda x: [Node(ops.Flip(0), (x,), x.type.shaped((3, 2)), "a")], 1, "operands give"),
        (lambda x: [Node(ops.Pin(FINE), (x,), x.type, "a")], 1, "not an operator of the quantized stage"),
    ],
)
def test_the_verifier_finds(make, returned, problem):
    builder, x = start(Stage.QUANTIZED, FINE)
    nodes = make(x)
    outputs = {node.name: node for node in nodes[-returned:]}
    with pytest.raises(InvalidGraphError, match=problem):
        verify(replace(builder.finish({}), nodes=(x, *nodes), outputs=outputs))

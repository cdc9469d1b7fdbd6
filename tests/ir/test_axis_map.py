"""Every operator's `axis_map` and `transposed` agree with its `evaluate`."""

import itertools

import numpy as np
import pytest
import torch

from requant import ops
from requant.ir import Builder, Convert, DType, Node, Op, Role, Stage, Type
from requant.ir.types import with_size
from requant.numerics.encoding import Codes, Encoding

SHAPE = (2, 4, 5, 3)
X, ROW = Type(SHAPE), Type((1, 4, 1, 3))
MASK, INTEGERS = Type((2, 1, 5, 3), DType.BOOL), Type(SHAPE, DType.INT64)
WINDOW = ops.Window((2, 2), padding=((1, 0), (0, 1)))
ENCODING = Encoding.per_tensor(Codes.full(8), 0.1)


def table():
    builder = Builder(Stage.FLOAT)
    return ops.Table(builder.finish({"y": builder.add(ops.Pointwise("tanh"), builder.input("x", Type(())))}))


def along(axis):
    size = SHAPE[axis]
    yield ops.Slice(axis, 1, size), X
    yield ops.Concat(axis), X, Type(with_size(SHAPE, axis, 2))
    yield ops.Gather(axis), X, Type((6,), DType.INT64)
    yield ops.GatherElements(axis), X, Type(with_size(SHAPE, axis, 6), DType.INT64)
    yield (
        ops.Scatter(axis, "sum"),
        X,
        Type(with_size((1, 4, 1, 3), axis, 6), DType.INT64),
        Type(with_size(SHAPE, axis, 6)),
    )
    yield ops.ChannelAffine(axis), X, Type((size,)), Type((size,))
    yield ops.Softmax(axis), X, MASK
    yield ops.Normalize(axis, True, 1e-5), X
    yield ops.TopK(axis, 2, True, False), X
    yield ops.Sensor(ENCODING, tuple(range(size)), (2.0,) * size, axis), X
    yield from ((op(axis), X) for op in (ops.Flip, ops.LogSoftmax, ops.Argmax, ops.CumSum))
    yield from ((op((axis,)), X) for op in (ops.Sum, ops.Mean, ops.L2Norm, ops.Amax, ops.Amin))


def spatial(channels_last):
    channels = SHAPE[3 if channels_last else 1]
    yield ops.Conv(WINDOW, channels_last=channels_last), X, Type((6, channels, 2, 2)), Type((6,))
    yield ops.Conv(WINDOW, channels, channels_last=channels_last), X, Type((channels, 1, 2, 2)), Type((channels,))
    yield ops.MaxPool(WINDOW, channels_last=channels_last), X
    yield ops.AvgPool(WINDOW, channels_last=channels_last), X
    yield ops.Resize((7, 6), "bilinear", channels_last=channels_last), X


CASES = [
    *(case for axis in range(4) for case in along(axis)),
    *spatial(False),
    *spatial(True),
    *((op(), X, ROW) for op in (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Maximum, ops.Minimum)),
    *((op, X) for op in (ops.Clamp(0), ops.Scale(2, 1), ops.Cast(DType.INT32), ops.Pointwise("sin"), table())),
    *((ops.Reshape(shape), X) for shape in [(8, 5, 3), (2, 1, 2, 2, 5, 3), (2, 5, 4, 3), (4, 2, 15)]),
    (ops.FloorDiv(), INTEGERS, Type((1, 1, 1, 1), DType.INT64)),
    (ops.Compare("gt"), ROW, X),
    (ops.Not(), MASK),
    (ops.ToInteger("floor"), X),
    (ops.Where(), MASK, ROW, X),
    (ops.Permute((2, 0, 3, 1)), X),
    (ops.Pad(((0, 0), (1, 0), (0, 0), (0, 2)), 1.0), X),
    (ops.Expand(SHAPE), ROW),
    (ops.Linear(), X, Type((6, 3)), Type((6,))),
    (ops.MatMul(), X, Type((1, 4, 3, 6))),
    (ops.PoolIndices((2, 2), (2, 1), ((1, 0), (0, 1)), (1, 1)), X),
    *((op(), Type((2, 4, 3, 3))) for op in (ops.Inverse, ops.Determinant)),
    (ops.Range(2, 6),),
    (ops.Pin(ENCODING), X),
    (ops.Opaque("roll", X, lambda x: x.roll(1)), X),
    (Convert(), X),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].kind)


def drawn(types, random):
    def draw(type):
        if type.dtype is DType.FLOAT:
            return random.normal(size=type.shape).astype(np.float32)
        low = int(type.size == 1)  # A divisor.
        return random.integers(low, 2, type.shape).astype(type.dtype.numpy)

    return [torch.from_numpy(draw(type)) for type in types]


def test_every_operator_states_its_axes_and_has_a_case():
    operators = [op for op in vars(ops).values() if isinstance(op, type) and op.__module__.startswith("requant.ops")]
    concrete = {op for op in operators if issubclass(op, Op) and not op.__subclasses__() and op.__name__ != "Join"}
    assert [op for op in concrete if op.axis_map is Op.axis_map] == []
    assert concrete - {type(op) for op, *_ in CASES} == set()


@each_case
def test_selecting_along_a_mapped_axis_commutes(case):
    op, *types = case
    random = np.random.default_rng(0)
    node = Node(op, tuple(Node(Op(), (), type, "x") for type in types), op.infer(*types), "y")
    operands = drawn(types, random)
    for axis, size in enumerate(node.shape):
        if (axes := node.operand_axes(axis)) is None:
            continue
        assert all(node.result_axis(at, index) == axis for index, at in axes.items())
        for count in (1, size, size + 1):
            picks = torch.from_numpy(random.permutation(max(count, size))[:count] % size)
            picked = [x.index_select(axes[i], picks) if i in axes else x for i, x in enumerate(operands)]
            result = op.resized(with_size(node.shape, axis, count)).evaluate(*picked)
            torch.testing.assert_close(result, op.evaluate(*operands).index_select(axis, picks))


@each_case
def test_a_transposed_operator_gives_the_transposed_result(case):
    op, *types = case
    operands = drawn(types, np.random.default_rng(0))
    count = 1 if op.role is Role.WEIGHTED else len(operands)
    for order in itertools.permutations(range(4)):
        if (transposed := op.transposed(order)) is not None:
            result = transposed.evaluate(*(x.permute(order) for x in operands[:count]), *operands[count:])
            torch.testing.assert_close(result, op.evaluate(*operands).permute(order))

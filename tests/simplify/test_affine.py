import numpy as np
import pytest
import sympy

from requant import ops
from requant.ir import Source
from requant.numerics.encoding import Codes, Encoding
from requant.simplify import simplify
from tests.support.rewrites import Sketch, checked, kinds

RELU = ops.Clamp(0)


def test_batch_norm_folds_into_conv_which_keeps_its_module():
    b = Sketch()
    x = b.x(1, 4, 6, 6)
    b.at("conv", Source("stem.conv"))
    y = b.conv(x, 6, 3, 1, groups=2)
    b.at("norm", Source("stem.norm"))
    (conv,) = checked(simplify, b.graph(b.affine(y, 1))).operations
    assert conv.source.module == "stem.conv"


def test_shared_weight_stays_right_under_different_norms():
    b = Sketch()
    x = b.x(1, 4, 6, 6)
    first = b.conv(x, 4)
    second, third = (b(first.op, b(ops.Pointwise(name), x), *first.inputs[1:]) for name in ("sin", "cos"))
    assert "ChannelAffine" not in kinds(checked(simplify, b.graph(b.affine(first, 1), b.affine(second, 1), third)))


def test_unrolled_layer_keeps_one_weight():
    b = Sketch()
    x, weight, bias = b.x(1, 64), b.normal(64, 64), b.normal(64)
    for _ in range(3):
        x = b(ops.Pointwise("tanh"), b(ops.Scale(0.1), b(ops.Linear(), x, weight, bias)))
    graph = checked(simplify, b.graph(x))
    assert "Scale" not in kinds(graph)
    assert sum(node.shape == (64, 64) for node in graph.nodes) == 1


def test_layer_with_another_reader_is_not_duplicated():
    b = Sketch()
    y = b.conv(b.x(1, 4, 6, 6), 4)
    assert kinds(checked(simplify, b.graph(b.affine(y, 1), y))) == ["Conv", "ChannelAffine"]


def test_channels_are_followed_through_depth_to_space():
    b = Sketch()
    y = b(ops.Reshape((1, 2, 2, 3, 4, 4)), b.conv(b.x(1, 4, 4, 4), 12))
    y = b(ops.Reshape((1, 3, 8, 8)), b(ops.Permute((0, 3, 4, 1, 5, 2)), y))
    assert "ChannelAffine" not in kinds(checked(simplify, b.graph(b.affine(b(ops.Slice(2, 1, 7), y), 1))))


def test_channels_are_followed_beside_a_free_axis():
    b, length = Sketch(), sympy.Symbol("length", integer=True, positive=True)
    y = b(ops.Reshape((1, length, 2, 4)), b.linear(b.x(1, length, 6), 8))
    assert kinds(checked(simplify, b.graph(b.affine(y, 3)))) == ["Linear", "Reshape"]


def test_affine_along_another_axis_stays():
    b = Sketch()
    y = b.affine(b.linear(b.x(2, 5, 5), 5), 1)
    assert kinds(checked(simplify, b.graph(b.linear(y, 3)))) == ["Linear", "ChannelAffine", "Linear"]


def test_norm_after_concat_goes_to_each_part():
    b = Sketch()
    x = b.x(1, 4, 3, 3)
    y = b.affine(b(ops.Concat(1), b.conv(x, 1), b.conv(x, 5)), 1)
    assert kinds(checked(simplify, b.graph(y))) == ["Conv", "Conv", "Concat"]


@pytest.mark.parametrize("gain", [0.3, -2.0])
def test_scale_passes_a_clamp(gain):
    b = Sketch()
    y = b(ops.Scale(gain, 0.5), b(ops.Clamp(0, 2), b.linear(b.x(8, 4), 6)))
    assert kinds(checked(simplify, b.graph(y))) == ["Linear", "Clamp"]


def test_scale_after_matmul_moves_into_weights():
    b = Sketch()
    x = b.x(1, 5, 4)
    scores = b(ops.MatMul(), x, b(ops.Permute((0, 2, 1)), b.linear(x, 4)))
    assert kinds(checked(simplify, b.graph(b(ops.Scale(0.5), scores)))) == ["Linear", "Permute", "MatMul"]


@pytest.mark.parametrize(("padding", "groups", "folds"), [(0, 1, True), (0, 2, True), (0, 4, True), (1, 1, False)])
def test_shift_folds_forward_unless_the_conv_pads(padding, groups, folds):
    b = Sketch()
    y = b.conv(b.affine(b(RELU, b.x(1, 4, 6, 6)), 1), 8, 3, padding, groups)
    assert ("ChannelAffine" not in kinds(checked(simplify, b.graph(y)))) == folds


def test_affine_folds_forward_through_pool_and_flatten():
    b = Sketch()
    y = b(ops.AvgPool(ops.Window((2, 2), (2, 2))), b.affine(b.x(2, 3, 4, 4), 1))
    y = b.linear(b(ops.Reshape((2, 12)), y), 5)
    assert kinds(checked(simplify, b.graph(y))) == ["AvgPool", "Reshape", "Linear"]


@pytest.mark.parametrize("residual", [False, True])
def test_layer_norm_gain_folds_only_if_all_readers_take_it(residual):
    b = Sketch()
    y = b.affine(b(ops.Normalize(2, True, 1e-5), b.x(1, 5, 8)), 2)
    first, second = b.linear(y, 8), b.linear(b(ops.Slice(2, 2, 6), y), 3)
    graph = checked(simplify, b.graph(b(ops.Add(), first, y) if residual else first, second))
    assert ("ChannelAffine" in kinds(graph)) == residual


def test_gains_that_even_out_features_stay_out_of_the_next_weight():
    b = Sketch()
    y = b(ops.Mul(), b.x(2, 3), b.constant([[1e-3, 1.0, 10.0]]))
    assert kinds(checked(simplify, b.graph(b.linear(y, 4)))) == ["ChannelAffine", "Linear"]


def test_quantized_weights_and_pins_are_left_alone():
    b, encoding = Sketch(), Encoding.per_tensor(Codes.full(8), 0.1)
    codes = b.constant(np.arange(12).reshape(3, 4), encoding)
    fixed = b(ops.Scale(3), b(ops.Linear(), b(ops.Scale(2), b.x(2, 4)), codes, b.normal(3)))
    pinned = b(ops.Scale(3), b(ops.Pin(encoding), b.linear(b.x(2, 4, name="z"), 3)))
    graph = b.graph(fixed, pinned)
    assert simplify(graph) is graph


def test_small_shift_is_not_merged_into_a_huge_one():
    b = Sketch()
    keep = b(ops.Cast(b.x(1).dtype), b(ops.Compare("gt"), b.x(8, name="z"), b.constant([0.0])))
    checked(simplify, b.graph(b(ops.Scale(1, 1), b(ops.Scale(1e9), b(ops.Scale(-1, 1), keep)))))


def test_constant_arithmetic_merges_into_one_affine():
    b = Sketch()
    y = b(ops.Div(), b(ops.Sub(), b.x(1, 3, 4, 4), b.normal(1, 3, 1, 1)), b.normal(1, 3, 1, 1))
    y = b(ops.Sub(), b.constant(np.full((1, 3, 4, 4), 2.0)), y)
    assert kinds(checked(simplify, b.graph(y))) == ["ChannelAffine"]


def test_constant_that_widens_its_operand_stays():
    b = Sketch()
    graph = b.graph(b(ops.Mul(), b.x(2, 1), b.normal(1, 3)))
    assert simplify(graph) is graph


@pytest.mark.parametrize(("second", "folds"), [(4, True), (2, False)])
def test_scale_goes_into_its_own_rows_of_a_fused_layer(second, folds):
    b = Sketch()
    y = b.linear(b.x(5, 6), 12)
    q, k, v = (b(ops.Slice(1, start, start + 4), y) for start in (0, second, 8))
    scores = b(ops.Scale(0.5), b(ops.MatMul(), q, b(ops.Permute((1, 0)), k)))
    assert ("Scale" not in kinds(checked(simplify, b.graph(scores, b(ops.Scale(3), v))))) == folds


def test_rotary_sign_goes_into_the_sines():
    b = Sketch()
    x = b.x(5, 8)
    rotated = b(ops.Concat(1), b(ops.Scale(-1), b(ops.Slice(1, 4, 8), x)), b(ops.Slice(1, 0, 4), x))
    assert "Scale" not in kinds(checked(simplify, b.graph(b(ops.Mul(), rotated, b.normal(5, 8)))))

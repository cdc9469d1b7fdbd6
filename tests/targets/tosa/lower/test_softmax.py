import numpy as np
import pytest

from requant import ops
from tests.support.lowered import CHIPS, WIDTHS, Lowered, any_codes, covering, stepping

LENGTHS = 1, 2, 12, 21, 22, 256, 5000, 70001


def rows(length):
    return max(4, min(200, 50000 // length)), length


def logits(shape, bits, spread=3.0):
    given = covering(bits, -14, 16)
    return given.quantize(np.random.default_rng(0).normal(size=shape) * spread), given


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(("before", "after"), WIDTHS)
def test_softmax_and_its_logarithm(before, after, length):
    for x in (logits(rows(length), before), (any_codes(rows(length), before), covering(before, -14, 16))):
        lowered = Lowered(ops.Softmax(1), covering(after, 0, 1), x)
        # In the longest rows, weights below 2**-23 of the largest still add up.
        assert lowered.errors.max() <= (1 if after == 8 else 12 + length / 500)
        lowered, lost = Lowered(ops.LogSoftmax(1), covering(after, -25, 0), x), length * 2.0**-16
        assert lowered.errors.max() <= 1.5 + (lost / 128 if length > 4096 else lost) / lowered.to.scale


@pytest.mark.parametrize("spread", [0.01, 1, 3, 8])
def test_256_keys_keep_60_decibels(spread):
    x = logits((64, 256), 16, spread)
    peak = Lowered(ops.Softmax(1), covering(16, 0, 1), x).real.max()
    assert Lowered(ops.Softmax(1), covering(16, 0, 2 * peak), x).decibels() >= 60


def test_a_long_tail_counts():
    """Each weight but one rounds to 0 at 16 bits, and together they are a quarter of the sum."""
    codes = np.full((1, 50000), -12000)
    codes[0, 7] = 0
    lowered = Lowered(ops.Softmax(1), covering(16, 0, 1), (codes, stepping(16, 1e-3)))
    assert lowered.errors.max() <= 0.003 * lowered.wanted.max()


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("length", [9, 40, 4100])
@pytest.mark.parametrize(("before", "after"), WIDTHS)
def test_masked_places_and_rows_are_exactly_zero(before, after, length, constant):
    keep = np.random.default_rng(0).random((2, 1, 5, length)) < 0.5
    keep[0, 0, 0] = False
    x, to = (any_codes((2, 3, 5, length), before), covering(before, -14, 16)), covering(after, 0, 1)
    lowered = Lowered(ops.Softmax(3), to, x, keep.tolist() if constant else keep)
    assert (lowered.codes[~np.broadcast_to(keep, lowered.codes.shape)] == to.zero_point).all()
    assert lowered.errors.max() <= (1 if after == 8 else 16)


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 40.0, 1e30])
@pytest.mark.parametrize(("before", "after"), WIDTHS)
def test_any_scale_is_defined(before, after, scale):
    for length in (5, 50):
        x = any_codes((60, length), before), stepping(before, scale)
        assert Lowered(ops.Softmax(1), covering(after, 0, 1), x).errors.max() <= (1 if after == 8 else 12)
        assert Lowered(ops.LogSoftmax(1), covering(after, -25, 0), x).errors.max() <= 1.5
        for op in (ops.Softmax(1), ops.LogSoftmax(1)):
            assert Lowered(op, stepping(after, scale), x).codes.shape == x[0].shape


@pytest.mark.parametrize("shape", [(7,), (2, 3, 4, 7), (2, 1, 3, 2, 2, 30)])
def test_any_rank(shape):
    assert Lowered(ops.Softmax(len(shape) - 1), covering(8, 0, 1), logits(shape, 8)).errors.max() <= 1


@pytest.mark.parametrize("chip", CHIPS)
def test_a_classifiers_softmax_is_cheap(chip):
    assert Lowered(ops.Softmax(1), covering(8, 0, 1), logits((1, 12), 8)).cost(chip).cycles <= 400


@pytest.mark.parametrize(
    ("op", "bits", "length", "masked"),
    [(ops.Softmax(2), 8, 12, True), (ops.Softmax(2), 16, 70001, False), (ops.LogSoftmax(2), 16, 40, False)],
)
def test_arms_tools_take_it(op, bits, length, masked):
    x = any_codes((2, 3, length), bits), covering(bits, -14, 16)
    masks = [np.arange(length) < np.arange(3)[None, :, None]] * masked
    lowered = Lowered(op, covering(bits, -0.2, 0.2), x, *masks)
    lowered.check_reference()
    assert all(lowered.cost(chip).cycles for chip in CHIPS)

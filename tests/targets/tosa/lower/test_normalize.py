import numpy as np
import pytest

from requant import ops
from tests.support.lowered import CHIPS, WIDTHS, Lowered, any_codes, covering, stepping

LENGTHS = 1, 2, 3, 12, 768, 3001, 70001


def rows(length):
    return max(4, min(200, 50000 // length)), length


def tolerance(lowered, op, given):
    """One step (eight for a 16-bit result), and what moving the input by a 128th of its own step would do.

    Centring makes that a 16th, and adds 2**-10 of a deviation.
    """
    codes = lowered.feed["a"].astype(np.float64) - given.zero_point
    squares = codes.var(-1, keepdims=True) if op.centred else np.square(codes).mean(-1, keepdims=True)
    size = np.sqrt(squares + op.epsilon / given.scale**2)
    moved = 2**-4 + np.sqrt(squares) * 2**-10 if op.centred else 2**-7
    return (1 if lowered.to.bits == 8 else 8) + moved / size / lowered.to.scale


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("before", "after"), WIDTHS)
def test_rows_of_every_size_and_offset(before, after, centred, length):
    x = any_codes(rows(length), before), covering(before, -14, 16)
    op = ops.Normalize(1, centred, 1e-12)
    for chip in ("u85", "u55"):
        lowered = Lowered(op, covering(after, -5, 5), x, chip=chip)
        assert (lowered.errors <= tolerance(lowered, op, x[1])).all()


def test_one_element_further_from_the_mean_than_int16_reaches():
    codes = np.full((2, 100), [[-20000], [20000]])
    codes[:, 0] = 32767, -32768
    assert Lowered(ops.Normalize(1, True, 0), covering(16, -10, 10), (codes, stepping(16, 1))).errors.max() <= 4


@pytest.mark.parametrize("centred", [False, True])
def test_rows_a_thousand_times_apart_each_keep_60_decibels(centred):
    codes = np.random.default_rng(0).normal(size=(40, 576)) * np.geomspace(8, 8000, 40)[:, None]
    codes[::7, 5] = 30000
    x = np.rint(codes).clip(-32768, 32767), stepping(16, 0.5)
    assert Lowered(ops.Normalize(1, centred, 1e-5), covering(16, -24, 24), x).decibels(1).min() >= 60


@pytest.mark.parametrize(("before", "after"), WIDTHS)
@pytest.mark.parametrize("epsilon", [0, 1e-5])
def test_equal_elements_centre_to_zero(before, after, epsilon):
    codes, to = np.repeat(any_codes((50, 1), before), 48, 1), covering(after, -4, 5)
    assert (Lowered(ops.Normalize(1, True, epsilon), to, (codes, covering(before, -1, 3))).codes == to.zero_point).all()


@pytest.mark.parametrize("peak", [1e-25, 1e-5, 3e-3, 0.1, 10, 1e25])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("before", "after"), WIDTHS)
def test_epsilon_at_any_scale(before, after, centred, peak):
    op, x = ops.Normalize(1, centred, 1e-5), (any_codes((100, 40), before), covering(before, -peak, peak))
    top = np.abs(Lowered(op, covering(after, -1, 1), x).real).max()
    lowered = Lowered(op, covering(after, -top, top), x)
    assert (lowered.errors <= tolerance(lowered, op, x[1])).all()
    for scale in (1e-30, 1e30):
        assert Lowered(op, stepping(after, scale), x).codes.shape == x[0].shape


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        *((rows(length), (1,)) for length in LENGTHS),
        ((3, 2, 40), (1,)),
        ((5, 4, 3, 6), (0, 2)),
        ((5, 1, 2), (1, 2)),
        ((4, 6), (0, 1)),
    ],
)
@pytest.mark.parametrize(("before", "after"), WIDTHS)
def test_l2_norm(before, after, shape, axes):
    x, count = (any_codes(shape, before), covering(before, -14, 16)), np.prod([shape[axis] for axis in axes])
    for peak in (16, 0.01):
        lowered = Lowered(ops.L2Norm(axes), covering(after, 0, peak * count**0.5), x)
        relative, absolute = (lowered.wanted - lowered.to.zero_point) * 2**-12, count**0.5 * x[1].scale / 128
        assert (lowered.errors <= 0.51 + relative + (count > 1024) * absolute / lowered.to.scale).all()


@pytest.mark.parametrize(
    ("op", "bits", "shape"),
    [
        (ops.Normalize(2, True, 1e-5), 8, (2, 20, 96)),
        (ops.Normalize(2, True, 1e-5), 16, (1, 2, 70001)),
        (ops.L2Norm((2,)), 16, (9, 30, 2)),
        (ops.L2Norm((1,)), 16, (3, 50, 6)),
    ],
)
def test_arms_tools_take_it(op, bits, shape):
    for chip in CHIPS:
        x = any_codes(shape, bits), covering(bits, -14, 16)
        lowered = Lowered(op, covering(bits, -9, 9), x, chip=chip.split("-")[1])
        lowered.check_reference()
        assert lowered.cost(chip).cycles

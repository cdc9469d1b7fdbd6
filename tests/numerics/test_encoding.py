import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from requant.numerics.encoding import Codes, Encoding
from requant.numerics.fixed_point import multiplier_and_shift

ENDS = st.floats(-1e20, 1e20, width=64)


@seed(0)
@settings(max_examples=200, deadline=None, database=None)
@given(ENDS, ENDS, st.sampled_from([8, 16]), st.booleans(), st.booleans())
def test_an_encoding_covers_its_range_and_holds_zero(first, second, bits, signed, symmetric):
    low, high = sorted((first, second))
    encoding = Encoding.covering(Codes.full(bits, signed), low, high, symmetric=symmetric)
    assert encoding.scale >= np.finfo(np.float32).tiny
    assert encoding.range[0] <= low + encoding.scale / 2
    assert encoding.range[1] >= high - encoding.scale / 2
    assert encoding.dequantize(encoding.quantize(np.zeros(1))) == 0


def test_quantizing_rounds_ties_to_even_and_saturates():
    encoding = Encoding.per_tensor(Codes.full(8), 0.5, 1)
    codes = encoding.quantize(np.array([0.25, 0.75, -0.25, 1e30, -np.inf]))
    assert codes.tolist() == [1, 3, 1, 127, -128]


def test_a_block_takes_its_own_scale():
    scales = np.array([[1, 10], [2, 20]], np.float32)
    encoding = Encoding(Codes.symmetric(4), scales, np.zeros((2, 2), np.int64), axis=1, block=2)
    assert encoding.dequantize(np.ones((2, 3), np.int8)).tolist() == [[1, 1, 10], [2, 2, 20]]


@pytest.mark.parametrize("bits", [15, 31])
def test_a_multiplier_keeps_its_ratio(bits):
    ratios = np.array([1, 1 - 2.0**-40, 0.3, 1e-7, 5000.0])
    multipliers, shifts = multiplier_and_shift(ratios, bits)
    assert ((multipliers >> (bits - 1)) == 1).all()
    np.testing.assert_allclose(multipliers / 2.0**shifts, ratios, rtol=2.0**-bits)


def test_a_vanishing_ratio_keeps_a_legal_shift():
    multipliers, shifts = multiplier_and_shift([0, 1e-30])
    assert multipliers.tolist() == [0, 0]
    assert shifts.max() <= 62

import numpy as np
import pytest

from requant import ops
from tests.support.lowered import CHIPS, WIDTHS, Lowered, any_codes, covering, stepping


def quotient(before, to, shapes=((200, 50), (200, 50))):
    a, b = (any_codes(shape, before, seed) for seed, shape in enumerate(shapes))
    return Lowered(ops.Div(), to, (a, covering(before, -3, 4)), (b, covering(before, -2, 1)))


@pytest.mark.parametrize("peak", [0.01, 10, 5000])
@pytest.mark.parametrize("shapes", [((200, 50), (200, 50)), ((200, 50), (200, 1)), ((1, 90), (200, 1))])
@pytest.mark.parametrize(("before", "after"), WIDTHS)
def test_either_sign_and_any_size(before, after, shapes, peak):
    lowered = quotient(before, covering(after, -peak, peak), shapes)
    assert np.nanmax(lowered.errors) <= (1 if after == 8 else 3.5)


@pytest.mark.parametrize(("before", "after"), WIDTHS)
def test_zero_saturates(before, after):
    given, to = stepping(before, 0.01), covering(after, -90, 100)
    lowered = Lowered(ops.Div(), to, (np.array([-100, -1, 0, 1, 100]), given), (np.zeros(5), given))
    assert lowered.codes.tolist() == [to.codes.low] * 2 + [to.zero_point] + [to.codes.high] * 2


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize(("before", "after"), WIDTHS)
def test_any_scale_is_defined(before, after, scale):
    lowered = quotient(before, stepping(after, scale))
    assert lowered.errors[np.isfinite(lowered.real)].max() <= 1


@pytest.mark.parametrize("bits", [8, 16])
def test_arms_tools_take_it(bits):
    lowered = quotient(bits, covering(bits, -9, 9), ((3, 40, 20), (1, 40, 1)))
    lowered.check_reference()
    assert all(lowered.cost(chip).cycles for chip in CHIPS)

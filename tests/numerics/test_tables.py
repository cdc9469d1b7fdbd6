import numpy as np
import pytest

from requant.numerics.encoding import Codes, Encoding
from requant.numerics.piecewise import CODES, Problem, approximate
from requant.numerics.tables import HIGHEST, LOWEST, fit, ideal_codes, interpolate, limit_steps, sample

WHOLE = LOWEST, HIGHEST


def test_fitting_nearly_halves_the_error_of_sampling():
    wanted = 30000 * np.sin(CODES / 500)
    sampled = sample(CODES, wanted)
    before, after = (np.abs(interpolate(x, CODES) - wanted).max() for x in (sampled, fit(sampled, CODES, wanted)))
    assert after < 0.56 * before


def test_steps_give_way_on_the_side_far_from_the_anchor():
    entries = np.array([LOWEST, LOWEST, HIGHEST, HIGHEST])
    assert limit_steps(entries, 3).tolist() == [-HIGHEST, 0, HIGHEST, HIGHEST]
    assert limit_steps(entries, 0).tolist() == [LOWEST, LOWEST, -1, HIGHEST - 1]


def test_undefined_values_take_the_nearest_defined_one():
    to = Encoding.per_tensor(Codes.symmetric(8), 1.0, 1)
    real = np.array([np.nan, -np.inf, 2, np.nan, np.nan, 1e300, np.nan])
    assert ideal_codes(real, to).tolist() == [-127, -127, 3, 3, 127, 127, 127]
    assert ideal_codes(np.full(2, np.nan), to).tolist() == [1, 1]


def test_an_equal_problem_is_not_solved_again():
    first, same, other = (approximate(Problem(np.tanh(CODES / 9000) * peak, WHOLE)) for peak in (30000, 30000, 30001))
    assert first is same
    assert first is not other


@pytest.mark.parametrize("seed", range(3))
def test_uneven_jumps_and_slopes_are_followed_with_no_hint(seed):
    random = np.random.default_rng(seed)
    piece = np.searchsorted(np.sort(random.integers(LOWEST, HIGHEST, 6)), CODES)
    wanted = (random.uniform(-30000, 30000, 7)[piece] + random.uniform(-1, 1, 7)[piece] * CODES).clip(*WHOLE)
    found = approximate(Problem(wanted, WHOLE))
    error = np.abs((sum(piece(CODES) for piece in found.pieces) - found.offset).clip(*WHOLE) - wanted).max()
    assert error == found.error <= 3

from functools import partial

import pytest
import torch

from requant.prune.cuts import Cut, Form, as_ranges
from requant.prune.regression import Elimination, Regression, Rows, eliminate, kept_weights, low_rank, sparse
from tests.support.small_models import seeded

X, W = seeded(lambda: (torch.randn(4000, 6) @ torch.randn(6, 24) + torch.randn(4000, 24) / 4 + 50, torch.randn(5, 24)))


def regression(weights=None, y=X @ W.T, x=X):
    sums = Regression()
    for rows in torch.arange(len(x)).split(1500):
        sums.add(Rows(x[rows, None], y[rows, None], y[rows, None], None if weights is None else weights[rows]))
    return sums


def others(x, y):
    return [Rows(x[:, None], y[:, None], y[:, None])]


def noise(matrix):
    centred = X - X.mean(0)
    return float((centred @ (matrix - W).T).square().sum() / (centred @ W.T).square().sum())


def test_rows_of_no_weight_do_not_count():
    weights = torch.arange(len(X)) % 3 / 2
    assert noise(regression(weights, X @ W.T * (weights > 0)[:, None]).solve(others(X[:9], X[:9] @ W.T))[0][0]) < 1e-3


def test_a_fit_that_only_learns_its_samples_by_heart_is_dropped():
    x, y = seeded(lambda: (torch.randn(400, 24), torch.randn(400, 5)))
    many_rows_of_few_samples = regression(x=x[:30].repeat(100, 1), y=y[:30].repeat(100, 1))
    assert many_rows_of_few_samples.solve(others(x[:30], y[:30]))[0].norm() > 1
    assert many_rows_of_few_samples.solve(others(x[30:], y[30:]))[0].norm() < 0.05


def test_gains_give_back_the_variance_that_a_fit_loses():
    sums, thin = regression(), low_rank(W, regression().hessian[0], 4)
    fitted = sums.gains((thin[0] @ thin[1])[None]).T * (thin[0] @ thin[1])
    assert not torch.allclose(fitted, thin[0] @ thin[1], rtol=1e-2)
    torch.testing.assert_close((X @ fitted.T).std(0), (X @ W.T).std(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("zeros", ["2:4", "75%"])
def test_the_other_weights_make_up_for_zeros(zeros):
    mask_for = partial(kept_weights, Form(zeros=zeros), 3)
    fitted = sparse(W, regression().hessian[0], mask_for)
    assert noise(fitted) < noise(W * mask_for(W.abs())) / 3
    if zeros == "2:4":  # Of 8 channels, at each of 3 taps.
        assert ((fitted != 0).reshape(5, 2, 4, 3).sum(2) == 2).all()
    else:
        assert (fitted == 0).float().mean() == 0.75


def test_equal_weights_still_get_two_zeros_in_four():
    assert kept_weights(Form(zeros="2:4"), 1, torch.ones(1, 6)).tolist() == [[True, True, False, False, True, True]]


def test_a_low_rank_follows_the_data_and_not_the_weights():
    left, values, right = torch.linalg.svd(W, full_matrices=False)
    first, second = low_rank(W, regression().hessian[0], 2)
    assert noise(first @ second) < noise(left[:, :2] * values[:2] @ right[:2])


def test_removing_units_ends_at_the_least_squares_fit_of_the_rest():
    layer = Elimination(W, regression().hessian[0], torch.arange(24).reshape(12, 2), torch.ones(5))
    *_, gone = eliminate([layer], 12, [8, 4])
    left = [column for column in range(24) if column // 2 not in gone]
    centred, best = X - X.mean(0), torch.zeros_like(W)
    best[:, left] = torch.linalg.lstsq(centred[:, left], centred @ W.T).solution.T
    assert len(left) == 8 and (layer.weights != 0).sum() == 40 and noise(layer.weights) < 1.05 * noise(best)


def test_removed_channels_are_written_as_ranges():
    assert as_ranges([7, 0, 2, 1, 9]) == "0-2,7,9" and Cut(removed="0-2,7,9").channels == [0, 1, 2, 7, 9]

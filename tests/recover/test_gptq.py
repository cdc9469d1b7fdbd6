import pytest
import torch

from requant import ops
from requant.numerics.encoding import Codes
from requant.recover.gptq import Rounder, clipped
from requant.recover.moments import WIDEST_PANEL, Moments, panels
from requant.recover.rows import rows_of

CODES = Codes.symmetric(8, 7)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def correlated(count, groups, width):
    return torch.randn(count, groups, 6) @ torch.randn(6, width) + 0.2 * torch.randn(count, groups, width) + 3


def moments_of(rows):
    moments = Moments(*rows.shape[1:])
    for some in rows.split(100):
        moments.add(some)
    return moments


def steps_for(weights):
    return weights.abs().amax(2, keepdim=True) / CODES.high


def error(rows, exact, rounded):
    return float(torch.einsum("ngi,goi->ngo", rows, exact - rounded).var(0).sum())


def test_moments_merge_and_survive_a_large_mean():
    rows = correlated(1300, 2, 200) + 1000
    merged = moments_of(rows[:700])
    merged.merge(moments_of(rows[700:] + 5))
    merged.merge(Moments(2, 200))
    both = torch.cat([rows[:700], rows[700:] + 5]).double()
    assert merged.count == 1300
    torch.testing.assert_close(merged.mean, both.mean(0).float())
    expected = torch.stack([both[:, group].T.cov(correction=0) for group in range(2)]).float()
    torch.testing.assert_close(merged.covariance(0), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(("groups", "width"), [(1, 150), (5, 18), (1, WIDEST_PANEL + 9)])
def test_error_on_unseen_rows_falls(groups, width):
    rows, weights = correlated(900, groups, width), torch.randn(groups, 12, width)
    steps = steps_for(weights)
    codes, _ = Rounder(moments_of(rows[:600]))(weights, steps, CODES)
    assert codes.abs().max() <= 7
    assert torch.equal(codes, codes.round())
    assert error(rows[600:], weights, codes * steps) < error(rows[600:], weights, (weights / steps).round() * steps) / 2


def test_panels_cover_a_wide_layer():
    assert panels(2 * WIDEST_PANEL + 1) == [slice(0, 1024), slice(1024, 2048), slice(2048, 3073)]


def test_chance_correlations_are_not_fitted():
    weights = torch.randn(1, 64, 256)
    steps = steps_for(weights)
    codes, _ = Rounder(moments_of(torch.randn(24, 1, 256)))(weights, steps, CODES)
    nearest = (weights / steps).round()
    assert (weights - codes * steps).square().sum() < 1.02 * (weights - nearest * steps).square().sum()


@pytest.mark.parametrize("value", [0.0, 5.0])
def test_constant_inputs_round_to_nearest(value):
    weights = torch.randn(2, 4, 20)
    codes, _ = Rounder(moments_of(torch.full((50, 2, 20), value)))(weights, steps_for(weights), CODES)
    assert torch.equal(codes, (weights / steps_for(weights)).round())


def test_pruned_weights_stay_zero():
    weights = torch.randn(1, 16, 64) * (torch.arange(64) % 4 < 2)
    codes, _ = Rounder(moments_of(correlated(500, 1, 64)))(weights, steps_for(weights), CODES)
    assert not codes[weights == 0].any()


def test_each_row_takes_the_step_that_fits_it():
    weights = torch.randint(-7, 8, (1, 2, 30)) * torch.tensor([1.0, 1.1]).reshape(1, 2, 1)
    options = [torch.full((1, 2, 1), step) for step in (1.1, 1.0)]
    codes, steps = Rounder(moments_of(correlated(200, 1, 30))).best_of(weights, options, CODES)
    torch.testing.assert_close(codes * steps, weights)


def test_clip_search_cuts_a_large_weight_only_if_its_input_is_quiet():
    weights = torch.rand(1, 2, 64) * 2 - 1
    weights[0, :, :2] = 2.5 * torch.eye(2)
    rows = torch.randn(4000, 1, 64) * torch.tensor([0.001, 30] + [1] * 62)
    quiet, loud = clipped(weights, steps_for(weights), CODES, moments_of(rows)).amax(2)[0]
    assert quiet < 1.25
    assert loud == pytest.approx(2.5)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("channels_last", [False, True])
def test_rows_times_weights_are_the_convolution(groups, channels_last):
    op = ops.Conv(ops.Window((3, 2), (2, 1), ((1, 2), (0, 1)), (1, 2)), groups, channels_last=channels_last)
    x, weight = torch.randn(2, 4, 7, 6), torch.randn(8, 4 // groups, 3, 2)
    expected = op.apply(x, weight, torch.zeros(8)).permute(0, 2, 3, 1).reshape(-1, 8)
    x = x.permute(0, 2, 3, 1) if channels_last else x
    rows = rows_of(op, x, 1000, torch.Generator())
    actual = torch.einsum("ngi,goi->ngo", rows, weight.reshape(groups, 8 // groups, -1)).flatten(1)
    torch.testing.assert_close(actual, expected)
    assert len(rows_of(op, x, 5, torch.Generator())) == 5

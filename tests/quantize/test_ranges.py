import numpy as np
import pytest
import torch

from requant.numerics.encoding import Codes, Encoding
from requant.quantize.ranges import RangePolicy
from requant.quantize.statistics import Statistics, merge_all


def seen(samples):
    return merge_all(map(Statistics.of, samples))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def error(samples, covered):
    encoding = Encoding.covering(Codes.full(8), *covered, symmetric=False)
    return np.square(encoding.dequantize(encoding.quantize(samples.numpy())) - samples.numpy()).mean()


def test_merging_does_not_depend_on_order_or_grouping():
    samples = normal(20, 500) * torch.logspace(-3, 3, 20)[:, None]
    whole, halves = seen(samples), seen(samples[10:].flip(0)).merge(seen(samples[:10]))
    assert (whole.lows, whole.highs) == (halves.lows, halves.highs)
    np.testing.assert_array_equal(whole.histogram, halves.histogram)
    assert whole.counts.sum() == samples.numel()
    assert (whole.low, whole.high) == (samples.min(), samples.max())


def test_masks_and_overflows_stay_out():
    statistics = Statistics.of(torch.tensor([-1.0, 2.0, -torch.inf, torch.nan, torch.finfo(torch.float32).min]))
    assert (statistics.low, statistics.high) == (-1, 2)


def test_least_squared_error_beats_the_extremes_on_a_long_tail():
    samples = normal(32, 100_000) ** 3
    ranges = {method: RangePolicy(method).choose(seen(samples), 8) for method in ("minmax", "mse")}
    assert error(samples, ranges["mse"]) < 0.9 * error(samples, ranges["minmax"])


def test_a_percentile_cuts_its_share():
    low, high = RangePolicy("percentile", 99.0).choose(seen(normal(10, 10_000)), 8)
    assert (low, high) == pytest.approx((-2.326, 2.326), rel=0.03)


def test_little_data_gets_room_for_what_was_not_seen():
    statistics = seen(normal(32, 4))
    low, high = RangePolicy().choose(statistics, 8)
    assert low < statistics.low
    assert high > statistics.high


def test_a_hard_bound_gets_no_room():
    assert RangePolicy().choose(seen(normal(32, 1000).clamp(-1, 2)), 16, snug=True) == (-1, 2)


def test_data_that_was_once_integers_is_encoded_without_loss():
    samples = (normal(32, 200) * 25).round().clamp(-100, 100) * 0.37
    assert error(samples, RangePolicy().choose(seen(samples), 8)) < 1e-10


@pytest.mark.parametrize("method", ["minmax", "percentile"])
def test_a_cautious_range_leaves_room_where_data_is_scarce(method):
    few, unseen = normal(2000, 4).split((20, 1980))
    plain, cautious = (RangePolicy(method, cautious=flag).choose(seen(few), 8) for flag in (False, True))
    assert error(unseen, cautious) < error(unseen, plain) / 2


def test_a_stream_with_steady_outliers_gets_less_headroom():
    plain = normal(32, 1000)
    spiked = plain.index_add(1, torch.tensor([0]), torch.full((32, 1), 1000.0))
    assert RangePolicy().choose(seen(plain), 16, stream=True)[1] == pytest.approx(2 * float(plain.max()), 1e-3)
    assert 1100 < RangePolicy().choose(seen(spiked), 16, stream=True)[1] < 1200


@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
def test_samples_that_are_counted_together_give_the_same_statistics(axis):
    samples = torch.randn(12, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    samples[3, 0, 1, 2], samples[5, 1, 0, 0] = -torch.inf, torch.nan
    apart = merge_all(Statistics.of(sample, axis) for sample in samples)
    np.testing.assert_equal(vars(Statistics.of_stack(samples, axis)), vars(apart))

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from requant import RESET, Error, ops
from requant.data.dataset import Dataset
from requant.ir import DType, State
from requant.ir.verify import verify
from requant.numerics.encoding import Codes, Encoding
from requant.precision import Precision
from requant.quantize.executors import BySample
from requant.quantize.materialize import materialize
from requant.quantize.plan import Calibrated
from requant.quantize.statistics import calibrate
from requant.recover.equalize import channel_axes, equalize
from requant.recover.evaluator import Evaluator, Score
from requant.recover.improve import equalize_ranges, round_weights
from requant.recover.rounding import Limits, fit
from requant.simplify import simplify
from requant.targets.registry import find_target
from tests.simplify.test_random_graphs import random_graph
from tests.support.rewrites import Sketch, assert_same, kinds, random_feed

TOSA = find_target("tosa").scheme


@dataclass(frozen=True)
class Uniform:
    name: str
    of_layers: str | None = None

    def of(self, graph):
        own = dict.fromkeys(layers(graph), Precision.parse(self.of_layers or self.name))
        return dict.fromkeys(graph.nodes, Precision.parse(self.name)) | own


def dataset(feeds):
    return Dataset(lambda: iter(feeds))


def smooth_feeds(graph, count, seed=0):
    """Neighbours are alike, as in pictures and sound."""
    generator, shape = torch.Generator().manual_seed(seed), graph.inputs["x"].shape
    sums = (torch.randn(shape, generator=generator).cumsum(-1).cumsum(1) for _ in range(count))
    return [{"x": x / 8 + 1} for x in sums]


def calibrated(graph):
    samples = smooth_feeds(graph, 32)
    return Calibrated(graph, calibrate(BySample(graph, samples), channel_axes(graph))), samples


def unseen(graph, scheme=TOSA):
    return Evaluator(graph, smooth_feeds(graph, 16, seed=1), scheme)


def layers(graph):
    return [node for node in graph.operations if isinstance(node.op, ops.Conv | ops.Linear)]


def convolutions():
    b = Sketch()
    x = b(ops.Clamp(0), b.conv(b.x(1, 4, 8, 8), 16, 3, 1))
    return b.graph(b.conv(b.conv(x, 16, 3, 1, groups=16), 8, 3, groups=2))


def perceptron():
    b = Sketch()
    return b.graph(b.linear(b(ops.Clamp(0), b.linear(b.x(1, 8, 64), 96)), 8))


@pytest.mark.parametrize("target", ["tosa", "cpu", "htp-sm8650"])
@pytest.mark.parametrize("make", [convolutions, perceptron])
def test_fitted_weights_gain_and_the_target_keeps_them(make, target):
    (start, samples), scheme = calibrated(make()), find_target(target).scheme
    of, evaluator = Uniform("a8w4"), unseen(start.graph, scheme)
    rounded = round_weights(start, of, scheme, dataset(samples[:24]), Evaluator(start.graph, samples[24:], scheme))
    verify(rounded.graph)
    assert rounded.applied == ("gptq",)
    assert evaluator.score(rounded, of).sqnr > evaluator.score(start, of).sqnr + 4
    plan = rounded.plan(of, scheme)
    for ours, built in zip(layers(rounded.graph), layers(materialize(plan)), strict=True):
        assert ours.inputs[1].encoding == built.inputs[1].encoding
        assert np.array_equal(ours.inputs[1].data, built.inputs[1].data)
    assert not plan.notes


def test_bias_correction_alone_gains():
    start, samples = calibrated(convolutions())
    of, evaluator = Uniform("a16w4"), unseen(start.graph)
    corrected = round_weights(start, of, TOSA, dataset(samples), None, only=["bias"])
    assert evaluator.score(corrected, of).sqnr > evaluator.score(start, of).sqnr + 0.5


def test_fitting_that_loses_is_dropped():
    b = Sketch()
    start, samples = calibrated(b.graph(b.linear(b.x(1, 8, 64), 16)))
    misleading = [{"x": sample["x"] * 0.01 + 50} for sample in samples]
    assert round_weights(start, Uniform("a16w4"), TOSA, dataset(misleading), unseen(start.graph)) is start


def test_memory_budget_changes_no_code():
    start, samples = calibrated(convolutions())
    plan = start.plan(Uniform("a8w8"), TOSA)
    executor = BySample(plan.graph, samples)
    together, apart = fit(plan, executor), fit(plan, executor, limits=Limits(moment_bytes=1))
    assert len(together) == 3
    assert all(np.array_equal(together[layer].codes, apart[layer].codes) for layer in together)


def test_quantized_weights_are_left_and_shared_ones_stay_shared():
    b = Sketch()
    given = b.constant(b.random.integers(-9, 9, (16, 16)), Encoding.per_tensor(Codes.full(8), 0.1))
    x, shared, bias = b.x(1, 8, 16), b.normal(16, 16), b.normal(16)
    for weight in given, shared, shared:
        x = b(ops.Linear(), x, weight, bias)
    start, samples = calibrated(b.graph(x))
    first, second, third = layers(round_weights(start, Uniform("a8w8"), TOSA, dataset(samples), None).graph)
    assert first.inputs[1].type == given.type
    assert np.array_equal(first.inputs[1].data, given.data)
    assert np.array_equal(first.inputs[2].data, bias.data)
    assert second.inputs[1] is third.inputs[1]
    assert second.inputs[1].type.encoding


@pytest.mark.parametrize("target", ["tosa", "htp-sm8650"])
def test_dead_channel_fits_at_either_width(target):
    b, scheme = Sketch(), find_target(target).scheme
    weight = b.constant(b.random.normal(size=(3, 16)) * np.array([[1], [1e-12], [0]]))
    start, samples = calibrated(b.graph(b(ops.Linear(), b.x(1, 8, 16), weight, b.constant([0.0, 5, -5]))))
    rounded = round_weights(start, Uniform("a16w8"), scheme, dataset(samples), None)
    for precision in "a16w8", "a8w8":
        plan = rounded.plan(Uniform(precision), scheme)
        assert unseen(start.graph, scheme).score_graph(materialize(plan)).sqnr > 30
        assert not plan.notes


@pytest.mark.parametrize("effort", ["normal", "thorough"])
def test_balance_gains_adds_nothing_and_replays(effort):
    b, gains = Sketch(), np.logspace(-1, 0.5, 32)
    x = b(ops.Linear(), b.x(1, 8, 16), b.constant(b.random.normal(size=(32, 16)) * gains[:, None]), b.constant(gains))
    weight = b.constant(b.random.normal(size=(8, 32)) / gains)
    start, samples = calibrated(b.graph(b(ops.Linear(), b(ops.Clamp(0), x), weight, b.normal(8))))
    of, evaluator = Uniform("a8w8"), unseen(start.graph)
    equalized = equalize_ranges(
        start, of, TOSA, dataset(samples), Evaluator(start.graph, samples[24:], TOSA), effort=effort
    )
    assert_same(start.graph, equalized.graph)
    assert kinds(equalized.graph) == kinds(start.graph)
    assert evaluator.score(equalized, of).sqnr > evaluator.score(start, of).sqnr + 2
    replayed = equalize_ranges(start, of, TOSA, dataset(samples), None, only=[*equalized.applied, "gptq"])
    assert replayed.applied == equalized.applied
    assert np.array_equal(evaluator.score(replayed, of).noise, evaluator.score(equalized, of).noise)


def test_channel_that_hardly_fired_is_not_blown_up():
    b = Sketch()
    x = b(ops.Linear(), b.x(4, 4), b.constant(np.eye(4)), b.constant(np.zeros(4)))
    graph = b.graph(b.linear(b(ops.Clamp(0), x), 3))
    statistics = calibrate(BySample(graph, [{"x": torch.diag(torch.tensor([1, 1, 1, 0.01]))}]), channel_axes(graph))
    assert equalize(graph, statistics, threshold=0.01, strength=1.0) is graph


def test_a_smoothed_copy_is_made_only_from_a_wider_tensor():
    b = Sketch()
    norm = b(ops.Normalize(2, True, 1e-5), b.x(1, 8, 16))
    y = b(ops.ChannelAffine(2), norm, b.constant(np.ones(16)), b.constant([60.0] + [0] * 15))
    weight = b.constant(b.random.normal(size=(8, 16)) * (np.arange(16) > 0))
    start, samples = calibrated(b.graph(b(ops.Linear(), y, weight, b.normal(8)), b(ops.Add(), y, y)))
    evaluator = unseen(start.graph)
    mixed = Uniform("a16w8", "a8w8")
    assert kinds(equalize_ranges(start, Uniform("a8w8"), TOSA, dataset(samples), evaluator).graph) == kinds(start.graph)
    smoothed = equalize_ranges(start, mixed, TOSA, dataset(samples), evaluator)
    assert "smooth" in smoothed.applied
    assert evaluator.score(smoothed, mixed).sqnr > evaluator.score(start, mixed).sqnr + 6


def test_unknown_technique_is_named():
    start, samples = calibrated(perceptron())
    with pytest.raises(Error, match="'magic'"):
        equalize_ranges(start, Uniform("a8w8"), TOSA, dataset(samples), None, only=["magic"])


def test_evaluator_feeds_state_back_and_resets_it():
    def running_sum(gain):
        b = Sketch()
        total = b(ops.Add(), b.x(1), b(ops.Scale(gain), b.x(1, name="h")))
        return replace(b.graph(b(ops.Scale(2), total), total), state=(State("h", "y1", np.zeros(1, np.float32)),))

    one = {"x": torch.ones(1)}
    score = Evaluator(running_sum(1), [one, one, RESET, one, one], TOSA, most=3).score_graph(running_sum(0.5))
    assert score.signal.tolist() == [[4], [16], [4]]
    assert score.noise.tolist() == [[0], [1], [0]]


def test_evaluator_scores_the_worst_part():
    def joined(gain):
        b = Sketch()
        x = b.x(2)
        return b.graph(b(ops.Join(0), b(ops.Scale(1000), x), b(ops.Scale(gain), x)))

    assert Evaluator(joined(2), [{"x": torch.ones(2)}], TOSA).score_graph(joined(2.2)).sqnr == pytest.approx(
        20, abs=1e-3
    )


def test_a_gain_on_one_sample_is_within_its_error():
    def score(noise):
        return Score(np.full((8, 1), 100.0), np.array(noise, float)[:, None])

    gain, error = score([1] * 8).gain_over(score([2] * 8))
    assert (round(gain), error) == (3, 0)
    gain, error = score([1] * 8).gain_over(score([1] * 7 + [2]))
    assert 0 < gain < 1.5 * error


@pytest.mark.parametrize("seed", range(24))
def test_techniques_keep_the_meaning_of_random_graphs(seed):
    graph, scheme = simplify(random_graph(seed)), find_target(("tosa", "cpu", "htp-sm8650")[seed % 3]).scheme
    samples = [random_feed(graph, index) for index in range(8)]
    start = Calibrated(graph, calibrate(BySample(graph, samples), channel_axes(graph)))
    equalized = equalize_ranges(start, Uniform("a8w4"), scheme, dataset(samples), None, only=["equalize", "smooth"])
    assert_same(graph, equalized.graph)
    rounded, evaluator = (
        round_weights(equalized, Uniform("a8w8"), scheme, dataset(samples), None),
        Evaluator(graph, samples, scheme),
    )
    verify(rounded.graph)
    assert not rounded.plan(Uniform("a8w8"), scheme).uncalibrated
    assert evaluator.score_graph(rounded.graph).sqnr > 25


@pytest.mark.parametrize("reader", [None, ops.Scale(2.0), ops.Clamp(-170.0, 170.0), ops.Cast(DType.INT32)])
def test_state_that_counts_up_is_clamped_only_if_no_output_needs_the_count(reader):
    s, saturates = Sketch(), reader is None
    x, cell = s.x(1, 8), s.x(1, 8, name="cell")
    kept = s(ops.Mul(), cell, s.constant([[1.0] + [0.9] * 7]))
    added = s(ops.Add(), s(ops.Scale(0.1), x), s.constant([[20.0] + [0.0] * 7]))
    y = s(ops.Pointwise("tanh"), after := s(ops.Add(), kept, added))
    outputs = {"y": y, "next": after} | ({"count": s(reader, after)} if reader else {})
    graph = s.finish(outputs, [State("cell", "next", np.zeros((1, 8), np.float32))])
    samples = dataset([{"x": random_feed(graph, seed)["x"]} for seed in range(100)])
    start, evaluator = Calibrated(graph, calibrate(BySample(graph, samples))), Evaluator(graph, samples, TOSA, 100)
    result = equalize_ranges(start, Uniform("a16w8"), TOSA, samples, evaluator)
    assert ("state:clamp" in result.applied) == saturates
    assert any("clamped to +/-125" in note for note in result.plan(Uniform("a16w8"), TOSA).notes) == saturates
    assert (evaluator.score(result, Uniform("a16w8")).sqnr > 35) == saturates

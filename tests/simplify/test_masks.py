import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from requant import ops
from requant.simplify import bound_mask_inputs, mask_input_candidates, simplify
from tests.support.rewrites import assert_same, checked, kinds, traced

LOWEST = torch.finfo(torch.float32).min
SCORES = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))
BIAS = SCORES[:1].flip(1)
KEEP = (torch.arange(6) < torch.tensor([[4], [6]])).view(2, 1, 1, 6)
CAUSAL = torch.ones(6, 6).tril().bool()


def largest_number(graph):
    numbers = [np.abs(node.data).max() for node in graph.nodes if node.is_constant]
    for node in graph.operations:
        numbers += [abs(node.op.gain), abs(node.op.offset)] if isinstance(node.op, ops.Scale) else []
    return max(numbers, default=0)


def inverted_then_filled(x, keep):
    inverted = 1.0 - keep.expand(2, 1, 6, 6).float()
    return x + inverted.masked_fill(inverted.bool(), LOWEST)


KEY_MASKS = {
    "fill -inf": (lambda x, m: x.masked_fill(~m, -math.inf), torch.bool),
    "fill -1e4": (lambda x, m: x.masked_fill(m == 0, -1e4), torch.int64),
    "fill then scale": (lambda x, m: x.masked_fill(m == 0, -1e9) / 8, torch.float32),
    "where": (lambda x, m: x + torch.where(m.expand(2, 3, 6, 6), 0.0, LOWEST), torch.bool),
    "integer product": (lambda x, m: x + (1.0 - m.float()) * LOWEST, torch.int64),
    "integer complement": (lambda x, m: x + (1 - m) * -1e9, torch.int64),
    "float product": (lambda x, m: x + (1.0 - m) * -1e4, torch.float32),
    "subtracted": (lambda x, m: x - 1e9 * (1.0 - m), torch.float32),
    "logarithm": (lambda x, m: x + m.log(), torch.float32),
    "inverted then filled": (inverted_then_filled, torch.int64),
    "bias first": (lambda x, m: x + (BIAS + (1.0 - m.float()) * LOWEST), torch.int64),
    "floored": (lambda x, m: torch.max(x + (1.0 - m.float()) * LOWEST, torch.tensor(LOWEST)), torch.int64),
}


@pytest.mark.parametrize("name", KEY_MASKS)
def test_key_mask_becomes_a_small_boolean(name):
    mask, dtype = KEY_MASKS[name]
    graph = checked(simplify, *traced(lambda x, m: mask(x, m).softmax(-1), SCORES, KEEP.to(dtype)))
    (softmax,) = graph.results
    assert softmax.inputs[1].shape == KEEP.shape
    assert largest_number(graph) < 10
    assert not {"Where", "Expand"} & set(kinds(graph))


@pytest.mark.parametrize("level", [-math.inf, LOWEST, -1e9, -1e4, -100.0])
def test_constant_mask_with_a_bias(level):
    mask = BIAS + torch.where(CAUSAL, 0, level)
    graph = checked(simplify, *traced(lambda x: (x + mask).softmax(-1), SCORES))
    assert kinds(graph) == ["Add", "Softmax"]
    assert largest_number(graph) < 10


def test_mask_is_followed_through_movement():
    def attend(x, keep):
        masked = functional.pad(x.masked_fill(~keep, -math.inf), (0, 1), value=-math.inf)
        return torch.cat((masked, x[..., :1]), -1).reshape(6, 6, 8).transpose(0, 1).softmax(-1)

    assert largest_number(checked(simplify, *traced(attend, SCORES, KEEP))) < 10


@pytest.mark.parametrize("mask", [lambda x, m: x.masked_fill(~m, -1e4), lambda x, m: x + (~m).float() * LOWEST])
def test_padded_rows_stay_uniform(mask):
    graph = checked(simplify, *traced(lambda x, m: mask(x, m & m.transpose(2, 3)).softmax(-1), SCORES, KEEP))
    assert largest_number(graph) < 10


def test_one_mask_serves_many_layers():
    def layers(x, keep):
        mask = (1.0 - keep.float()) * LOWEST
        for _ in range(3):
            x = (x + mask).softmax(-1) @ x
        return x

    graph = checked(simplify, *traced(layers, SCORES, KEEP))
    assert len({node.inputs[1] for node in graph.operations if isinstance(node.op, ops.Softmax)}) == 1


def safe_softmax(x):
    return torch.where((x == -math.inf).all(-1, keepdim=True), 0.0, x.softmax(-1))


@pytest.mark.parametrize(
    "guarded",
    [safe_softmax, lambda x: x.softmax(-1).nan_to_num(), lambda x: x.softmax(-1).masked_fill(x.isinf(), 0)],
)
def test_guards_go(guarded):
    graph = checked(simplify, *traced(lambda x, m: guarded(x.sin().masked_fill(~m, -math.inf)), SCORES, KEEP))
    assert kinds(graph) == ["sin", "Softmax"]


def test_guard_that_can_fire_stays():
    def inverse(x):
        y = 1 / x.relu()
        return y.masked_fill(y.isinf(), 0)

    assert "Where" in kinds(checked(simplify, *traced(inverse, SCORES)))


@pytest.mark.parametrize("level", [-math.inf, -1e9, -1e4])
@pytest.mark.parametrize(
    "reader", [lambda x: x.amax(-1), lambda x: x.argmax(-1), lambda x: -(-x).amin(-1), torch.sigmoid, torch.exp]
)
def test_other_readers_lose_the_mask(level, reader):
    graph = checked(simplify, *traced(lambda x, m: reader(x.masked_fill(~m, level)), SCORES - 5, KEEP))
    assert largest_number(graph) < 10


def test_guard_on_an_empty_maximum():
    def pool(x, keep):
        peak = x.masked_fill(~keep, -math.inf).amax(-1)
        return peak.masked_fill(peak.isinf(), 0)

    assert largest_number(checked(simplify, *traced(pool, SCORES, KEEP & KEEP.transpose(2, 3)))) < 10


def test_guard_goes_once_the_input_is_known_to_hold_no_mask():
    graph = simplify(traced(safe_softmax, SCORES)[0])
    assert kinds(bound_mask_inputs(graph, dict.fromkeys(graph.inputs, (-3.0, -3.0, 3.0)))) == ["Softmax"]


def test_log_softmax_reads_finite_scores():
    graph = checked(simplify, *traced(lambda x, m: x.masked_fill(~m, -1e9).log_softmax(-1), SCORES, KEEP))
    (scores,) = next(node for node in graph.operations if isinstance(node.op, ops.LogSoftmax)).inputs
    assert not any(x.is_constant for x in scores.inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * 1e9).clamp(0, 1) + y,
        lambda x, y: (y - x * 32768).amax(-1),
        lambda x, y: (x * -1e4).softmax(-1) + y,
        lambda x, y: (y * 40 - torch.arange(6.0) * 30).softmax(-1) + x,
        lambda x, y: torch.where(x > 0.3, y, -1e9).softmax(-1),
    ],
)
def test_large_numbers_that_are_no_masks_keep_their_meaning(function):
    checked(simplify, *traced(function, SCORES, SCORES.flip(0)))


@pytest.mark.parametrize("level", [-math.inf, LOWEST, -1e4])
@pytest.mark.parametrize("bias", [0.0, 1.0])
def test_float_mask_input_is_bounded(level, bias):
    mask = torch.where(KEEP, BIAS * bias, level)
    graph, feed = traced(lambda x, m: safe_softmax(x @ x + m), SCORES, mask)
    simple = simplify(graph)
    (name,) = mask_input_candidates(simple)
    ranges = {name: (level, float(mask[mask > -1e4].min()), float(mask.max()))}
    bounded = bound_mask_inputs(simple, ranges)
    assert_same(graph, bounded, feed)
    assert [reader.op.kind for reader in bounded.readers[bounded.inputs[name]]] == ["Clamp"]
    assert largest_number(bounded) < 100
    assert ("Add" in kinds(bounded)) == bool(bias)
    assert bound_mask_inputs(bounded, ranges) is bounded


def test_float_input_without_a_mask_stays():
    graph = simplify(traced(lambda x, m: (x @ x + m).softmax(-1), SCORES, BIAS)[0])
    assert bound_mask_inputs(graph, dict.fromkeys(mask_input_candidates(graph), (-3.0, -3.0, 3.0))) is graph

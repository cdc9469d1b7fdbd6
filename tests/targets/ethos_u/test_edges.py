"""Planes become pixels, and raw codes signed and bordered, with the same integers and few cycles."""

from collections import Counter

import numpy as np
import pytest

from requant.targets.ethos_u import planes
from requant.targets.ethos_u.edges import speed_up_edges
from requant.targets.ethos_u.planes import best_run
from requant.targets.ethos_u.staging import stage_in_sram
from requant.targets.ethos_u.vela_faults import avoid_faults
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I8, I16, I32
from tests.support.layers import U55, U85, assert_same_results, checked_cycles, graph_of

TO_PIXELS, TO_PLANES = (0, 2, 3, 1), (0, 3, 1, 2)


def layer(emit, x):
    weights = emit.constant(np.random.default_rng(0).integers(-99, 99, (16, 3, 3, x.shape[3])), dtype=I8)
    total = emit.add(tosa.Conv2d(input_zp=-7), x, weights, emit.constant(np.zeros(16), dtype=I32))
    return emit.rescale(total, 0.002, I8, bound=2**21)


def faster(graph, device):
    chip = device.chip
    result = avoid_faults(speed_up_edges(graph, chip, best_run(chip, in_dram=False), None), chip)
    assert_same_results(graph, result)
    return result


def kinds(graph):
    return Counter(node.op.kind for node in graph.operations)


@pytest.mark.parametrize(
    ("shape", "order", "dtype", "transposes"),
    [
        ((1, 3, 48, 50), TO_PIXELS, I8, 0),
        ((1, 2, 65, 39), TO_PIXELS, I16, 0),
        ((1, 6, 3000), (0, 2, 1), I8, 0),
        ((1, 48, 50, 3), TO_PLANES, I8, 0),
        ((1, 48, 50, 2), TO_PLANES, I16, 0),
        ((1, 3, 47, 53), TO_PIXELS, I8, 1),  # No run divides it.
        ((1, 20, 9, 11), TO_PIXELS, I8, 1),
        ((2, 3, 48, 50), TO_PIXELS, I8, 1),
        ((1, 3, 48, 50), (0, 3, 2, 1), I8, 1),
    ],
)
def test_any_transpose_keeps_its_integers(shape, order, dtype, transposes):
    graph = graph_of(U55, shape, lambda emit, x: emit.transpose(x, order), dtype)
    assert kinds(faster(graph, U55))["TRANSPOSE"] == transposes


def test_a_large_picture_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(planes, "_WIDEST", 100)
    graph = graph_of(U85, (1, 3, 32, 32), lambda emit, x: emit.transpose(x, TO_PIXELS))
    assert kinds(faster(graph, U85))["CONV2D"] == 3


def test_planes_cost_under_a_cycle_for_each_pixel():
    pixels = checked_cycles(graph_of(U85, (1, 64, 64, 3), layer), U85)
    graph = graph_of(U85, (1, 3, 64, 64), lambda emit, x: layer(emit, emit.transpose(x, TO_PIXELS)))
    assert checked_cycles(faster(graph, U85), U85) < pixels + 64 * 64


def test_bands_are_staged_straight_from_the_planes():
    graph = graph_of(U85, (1, 3, 64, 64), lambda emit, x: layer(emit, emit.transpose(x, TO_PIXELS)))
    staged = stage_in_sram(graph, U85.chip, 30_000)
    assert_same_results(graph, staged)
    assert kinds(staged)["CONV2D"] == 4
    assert not {"TRANSPOSE", "MAXIMUM"} & kinds(staged).keys()


@pytest.mark.parametrize(("device", "shape"), [(U55, (1, 64, 64, 3)), (U85, (1, 3, 64, 64))], ids=["pixels", "planes"])
def test_raw_codes_get_their_border_in_two_fast_passes(device, shape):
    def raw(emit, x):
        x = emit.add(tosa.Rescale(I8, (1 << 30,), (30,), input_zp=128, input_unsigned=True), x)
        x = x if shape[3] == 3 else emit.transpose(x, TO_PIXELS)
        for axis, border in ((1, (1, 1, 64, 1)), (2, (1, 66, 1, 1))):
            means = emit.constant(np.tile([-4, -12, -24], border), dtype=I8)
            x = emit.concat([means, x, means], axis)
        return layer(emit, x)

    graph = graph_of(device, shape, raw)
    saved = checked_cycles(graph, device) - checked_cycles(faster(graph, device), device)
    assert saved > 2 * 64 * 64

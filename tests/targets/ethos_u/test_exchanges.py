"""Transposes of many axes keep their integers in few passes, and an input is not read from DRAM in scraps."""

import random

import pytest

from requant.targets.ethos_u.exchanges import transpose_by_exchanges
from requant.targets.ethos_u.staging import stage_in_sram
from tests.support.layers import U55, U85, assert_same_results, checked_cycles, graph_of


def transposing(device, shape, order):
    return graph_of(device, shape, lambda emit, x: emit.transpose(x, order))


def test_any_order_keeps_its_integers():
    draw = random.Random(0)
    for _ in range(30):
        rank = draw.randint(4, 6)
        graph = transposing(U55, tuple(draw.choices([1, 2, 2, 3, 5, 16], k=rank)), draw.sample(range(rank), rank))
        planned = transpose_by_exchanges(graph, U55.chip)
        assert_same_results(graph, planned)
        transposes = [node for node in planned.operations if node.op.kind == "TRANSPOSE"]
        assert all(sum(size > 1 for size in node.shape) <= 3 for node in transposes)


@pytest.mark.parametrize("device", [U55, U85], ids=lambda device: device.name)
def test_depth_to_space_is_one_pass(device):
    graph = transpose_by_exchanges(transposing(device, (20, 20, 2, 32), (0, 2, 1, 3)), device.chip)
    assert checked_cycles(graph, device) < 1.2 * 20 * 20 * 2 * 32


def test_an_input_is_fetched_whole_before_it_is_transposed():
    graph = graph_of(U85, (1, 1, 32, 500), lambda emit, x: emit.copied(emit.transpose(x, (0, 1, 3, 2))))
    staged = stage_in_sram(graph, U85.chip, 300_000)
    assert_same_results(graph, staged)
    cached = "Dedicated_Sram_384KB"
    assert checked_cycles(staged, U85, cached) < 0.7 * checked_cycles(graph, U85, cached)

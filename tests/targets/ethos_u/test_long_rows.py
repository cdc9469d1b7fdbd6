"""A long row's largest and its transpose are right at any length, and linear on Ethos-U85."""

import numpy as np
import pytest

from requant.targets.ethos_u.long_rows import transpose_in_runs
from requant.targets.tosa.lower.reduce import extremes
from requant.targets.tosa.simulate import Simulator
from tests.support.layers import U55, U85, assert_same_results, checked_cycles, graph_of

CACHED = "Dedicated_Sram_384KB"


@pytest.mark.parametrize("device", [U55, U85], ids=lambda device: device.name)
@pytest.mark.parametrize(("shape", "axes"), [((3, 1031), (1,)), ((2, 30, 40), (1, 2)), ((1, 17, 16448), (2,))])
def test_the_extreme_is_found_wherever_it_lies(device, shape, axes):
    for name, sign in ("REDUCE_MAX", 1), ("REDUCE_MIN", -1):
        graph = graph_of(device, shape, lambda emit, x, name=name: extremes(emit, x, axes, name))
        x = np.random.default_rng(0).integers(-90, 90, (1, *shape), np.int8)
        x.flat[[0, -1]] = sign * 100, sign * 110
        exact = sign * (sign * x).max(tuple(axis + 1 for axis in axes), keepdims=True)
        np.testing.assert_array_equal(Simulator(graph, plain=True)({"x": x})["y"], exact)


def test_the_largest_takes_a_few_cycles_an_element():
    graph = graph_of(U85, (17, 4100), lambda emit, x: extremes(emit, x, (1,)))
    assert checked_cycles(graph, U85, CACHED) < 5 * 17 * 4100


@pytest.mark.parametrize("length", [4096, 4100])
def test_so_does_a_transpose(length):
    graph = graph_of(U85, (1, 17, length), lambda emit, x: emit.transpose(x, (0, 2, 1)))
    in_runs = transpose_in_runs(graph, U85.chip)
    assert_same_results(graph, in_runs)
    assert checked_cycles(in_runs, U85, CACHED) < 5 * 17 * length

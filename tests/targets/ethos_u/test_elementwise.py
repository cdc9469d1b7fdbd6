"""Changes of width and repetitions keep their integers in fewer cycles."""

import pytest

from requant.targets.ethos_u.elementwise import prefer_elementwise
from requant.targets.ethos_u.vela_faults import avoid_faults
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I8, I16
from tests.support.layers import U55, U85, assert_same_results, checked_cycles, graph_of


def there_and_back_twice(emit, x):
    """The products share their constants, whose widening Vela would not fuse."""
    for _ in range(2):
        x = emit.rescale(emit.add(tosa.MaxPool2d((1, 1)), x), 150.3, I16, input_zp=-9)
        x = emit.rescale(emit.add(tosa.MaxPool2d((1, 1)), x), 0.007, I8, output_zp=4)
    return x


def repeated(emit, x):
    return emit.add(tosa.Tile((1, 1, 3, 1)), x)


@pytest.mark.parametrize(
    ("device", "width", "function"),
    [(U55, 4, there_and_back_twice), (U85, 4, there_and_back_twice), (U85, 1, repeated)],
)
def test_the_same_integers_take_fewer_cycles(device, width, function):
    graph = graph_of(device, (1, 32, width, 64), function)
    faster = avoid_faults(prefer_elementwise(graph, device.chip), device.chip)
    assert_same_results(graph, faster)
    assert checked_cycles(faster, device) < 0.9 * checked_cycles(graph, device)

import torch

from benchmarks import common_layers, floors
from benchmarks.chips import U85
from benchmarks.subjects import Subject


def test_a_tiling_average_pool_is_within_ten_times_its_floor():
    model, make_inputs = common_layers.case(lambda: torch.nn.AvgPool2d(4), 32, 16, 16)()
    whole, *layers = floors.against_floors(Subject("pool", model, [make_inputs()], []), U85, every_layer=True)
    assert abs(sum(layer.value for layer in layers) - whole.value) < 0.01 * whole.value
    (pool,) = (layer for layer in layers if "AvgPool" in layer.name)
    assert pool.baseline < pool.value
    assert pool.met

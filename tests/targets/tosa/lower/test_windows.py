"""Groups, pools and short means, in the forms that keep the chip busy."""

import numpy as np
import pytest
import torch

from requant import ops
from requant.ops import Window
from requant.targets.tosa.lower import lower
from requant.targets.tosa.simulate import Simulator
from tests.support.layers import U85, convolution
from tests.support.lowered import Lowered, any_codes, covering


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "stride", "layers"),
    [(20, 40, 20, 1, 3), (12, 6, 3, 2, 2), (9, 9, 3, 1, 2), (16, 4, 2, 1, 2), (8, 8, 8, 4, 1)],
)
def test_narrow_groups_share_a_layer_and_strides_stay_short(inputs, outputs, groups, stride, layers):
    graph = convolution((1, 9, 9, inputs), outputs, Window((3, 3), (stride, stride), ((1, 1), (1, 1))), groups)
    integer, y, codes = lower(graph, U85.chip), graph.outputs["y"], any_codes((1, 9, 9, inputs), 8)
    found = Simulator(integer, plain=True)({"x": codes[None]})["y"][0]
    x, weight, bias = y.inputs
    reals = [x.encoding.dequantize(codes), weight.values, bias.values]
    wanted = y.op.evaluate(*(torch.as_tensor(real).double() for real in reals)).numpy() / y.encoding.scale
    assert np.abs(found - wanted.clip(-128, 127)).max() < 0.51
    made = [node.op for node in integer.operations if node.op.kind.endswith("CONV2D")]
    assert len(made) == layers
    assert max(made[0].stride) <= 3


@pytest.mark.parametrize(
    ("window", "pools"),
    [
        (Window((13, 13), padding=((6, 6), (6, 6))), 2),
        (Window((7, 9), (2, 3), ((3, 1), (0, 4))), 2),
        (Window((3, 3), (2, 2)), 1),
    ],
)
def test_a_large_max_pool_goes_one_axis_at_a_time(window, pools):
    encoding = covering(8, -1, 3)
    pooled = Lowered(ops.MaxPool(window, channels_last=True), encoding, (any_codes((1, 15, 16, 3), 8), encoding))
    assert pooled.errors.max() < 1e-3
    assert pooled.count("MAX_POOL2D") == pools


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    ("shape", "axes"), [((1, 3, 4, 2, 5, 6), (2, 4)), ((7, 9, 4), (1,)), ((2, 3, 1, 4, 5), (1, 2, 3))]
)
def test_a_mean_over_short_inner_axes_needs_no_transpose(shape, axes, bits):
    encoding = covering(bits, -1, 3)
    mean = Lowered(ops.Mean(axes), encoding, (any_codes(shape, bits), encoding))
    assert mean.errors.max() < (0.52 if bits == 8 else 1.01)
    assert mean.count("TRANSPOSE") == mean.count("REDUCE_SUM") == 0

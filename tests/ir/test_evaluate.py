import torch

from requant.ir import Builder, Stage, Type
from requant.ir.evaluate import Interpreter
from requant.ops import Conv, Window


def test_a_window_that_lies_wholly_in_the_padding():
    """With channels last, oneDNN crashes on this one."""
    x, weight, builder = torch.randn(4, 3, 16, 1), torch.randn(1, 3, 2, 1), Builder(Stage.FLOAT)
    op = Conv(Window((2, 1), (1, 4), ((2, 2), (2, 2)), (3, 3)))
    operands = builder.input("x", Type(tuple(x.shape))), builder.constant(weight.numpy()), builder.constant([0.0])
    found = Interpreter(builder.finish({"y": builder.add(op, *operands)}))({"x": x})["y"]
    torch.testing.assert_close(found, torch.conv2d(x, weight, None, (1, 4), 2, 3))

import pytest
import torch
from torch.nn import functional

from requant import ops
from requant.simplify import simplify
from tests.support.rewrites import Sketch, checked, kinds, traced

RANDOM = torch.Generator().manual_seed(0)
X, STYLE = torch.randn(2, 4, 7, 6, generator=RANDOM), torch.rand(2, 4, generator=RANDOM) + 0.5
KERNEL, EXPERTS = torch.randn(6, 4, 3, 3, generator=RANDOM), torch.randn(4, 6, 4, 3, 3, generator=RANDOM)


def demodulated(x, style):
    kernel = KERNEL * style.view(2, 1, 4, 1, 1)
    kernel = kernel * torch.rsqrt(kernel.square().sum((2, 3, 4), keepdim=True) + 1e-8)
    return functional.conv2d(x.view(1, 8, 7, 6), kernel.view(12, 4, 3, 3), padding=1, groups=2)


def modulated(x, style):
    vector = style[0]
    unit = functional.normalize((vector.view(4, 1, 1) * KERNEL).flatten(1)).view_as(KERNEL)
    return [
        demodulated(x, style),
        functional.conv2d(x, unit, stride=2, dilation=(2, 1), padding=(1, 0)),
        functional.conv2d(x, KERNEL[:4, :2, :1, :1] * vector.view(4, 1, 1, 1), vector, stride=2, groups=2),
        functional.conv1d(x.flatten(2), KERNEL[..., 0] / vector[:, None], padding=2),
        functional.linear(x[:, :, 0, 0], KERNEL[..., 0, 0] * vector),
        torch.bmm(KERNEL[..., 0, 0] * style[:, None], x.flatten(2)),
    ]


def mixed(x, style):
    vector = style[0]
    return [
        functional.conv2d(x, (vector.view(4, 1, 1, 1, 1) * EXPERTS).sum(0), padding=1),
        functional.conv2d(x.view(1, 8, 7, 6), (style @ EXPERTS.flatten(1)).view(12, 4, 3, 3), groups=2),
        functional.conv2d(x, torch.einsum("e,eoihw->oihw", vector, EXPERTS[:, :4, :1]), groups=4),
        functional.conv2d(x, KERNEL + vector[0] * EXPERTS[0] - EXPERTS[1] * vector[1]),
    ]


@pytest.mark.parametrize("function", [modulated, mixed])
def test_no_kernel_is_made(function):
    graph = checked(simplify, *traced(function, X, STYLE))
    assert not {"MatMul", "Concat", "Sum", "L2Norm"} & set(kinds(graph))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_transposed_convolution_is_one_layer(stride):
    def function(x, style):
        kernel = KERNEL * style[0].view(4, 1, 1) * style.flatten()[:6].view(6, 1, 1, 1)
        return functional.conv_transpose2d(x, kernel.transpose(0, 1), KERNEL[:, 0, 0, 0], stride, padding=1)

    found = kinds(checked(simplify, *traced(function, X, STYLE)))
    assert [kind for kind in found if kind in ("Conv", "Linear", "MatMul")] == ["Conv"]


def test_a_product_of_two_results_stays():
    b = Sketch()
    x = b.x(5, 4)
    graph = b.graph(b(ops.MatMul(), b.linear(x, 5), b.linear(x, 6)))
    assert simplify(graph) is graph

import math

import pytest
import torch
from torch.nn import functional

from requant.simplify import simplify
from tests.support.rewrites import checked, kinds, traced

X, KERNEL = torch.randn(2, 2, 2, 6, 6, generator=torch.Generator().manual_seed(0))


def pad(x, value=0.0):
    return functional.pad(x, (0, 1, 1, 1), value=value)


def heads(x):
    rows = torch.cat((x.sin(), x.cos()), 1).flatten(2).transpose(1, 2)
    return rows[..., :2], rows[..., 3:]


def levels(x):
    joined = torch.cat([torch.cat((y, y.cos()), 1).flatten(2) for y in (x, x.sin())], 2)
    return joined[:, :2]


CASES = {
    "pad into conv": (lambda x: functional.conv2d(pad(pad(x)), KERNEL, padding=1), "Conv"),
    "pad into 1-d conv": (
        lambda x: functional.conv1d(functional.pad(x.flatten(2), (5, 0)), KERNEL[:, :, 0]),
        "Reshape Conv Reshape",
    ),
    "pad across a permute": (lambda x: functional.conv2d(pad(x).transpose(2, 3), KERNEL), "Permute Conv"),
    "pad with ones": (lambda x: functional.conv2d(pad(x, 1.0), KERNEL), "Pad Conv"),
    "pad into average": (lambda x: functional.avg_pool2d(pad(x), 2), "AvgPool"),
    "uncounted padding": (lambda x: functional.avg_pool2d(pad(x), 3, 1, 1, count_include_pad=False), "Pad AvgPool"),
    "-inf into maximum": (lambda x: functional.max_pool2d(pad(x, -math.inf), 2), "MaxPool"),
    "zero into maximum": (lambda x: functional.max_pool2d(pad(x), 2), "Pad MaxPool"),
    "zero after relu": (lambda x: functional.max_pool2d(pad(x.relu()), 2), "Clamp MaxPool"),
    "window of padding": (lambda x: functional.max_pool2d(pad(pad(x.relu())), 2), "Clamp Pad MaxPool"),
    "clamps": (lambda x: torch.minimum(x.relu().clamp(-1, 2), torch.tensor(0.5)), "Clamp"),
    "disjoint clamps": (lambda x: x.clamp(-2, -1).clamp(1, 2), "Clamp"),
    "expand": (lambda x: x * x[:, :1].expand_as(x).sin(), "Slice sin Mul"),
    "global pool": (lambda x: functional.avg_pool2d(x, 6), "Mean"),
    "sum over count": (lambda x: x.sum(3, keepdim=True).sum(2, keepdim=True) / 36, "Mean"),
    "squares": (lambda x: (x * x, x**2), "pow"),
    "slices": (lambda x: x[..., 1::2][..., 1:], "Slice"),
    "nested joins": (lambda x: torch.cat((torch.cat((x, x.sin()), 1), x), 1), "sin Concat"),
    "split and joined": (lambda x: torch.cat(x.split(2, 3), 3), ""),
    "slice of a join": (lambda x: torch.cat((x, x.sin()), 3)[..., 7:11:2], "sin Slice"),
    "slice over a boundary": (lambda x: torch.cat((x, x.sin()), 3)[..., 2:], "sin Slice Concat"),
    "join behind views": (heads, "sin cos Reshape Permute Reshape Permute Slice"),
    "join inside a join": (levels, "sin Reshape Reshape Concat"),
    "flattened join": (lambda x: torch.cat((x, x.sin()), 1).flatten(1)[:, 72:], "sin Reshape"),
    "interleaved join": (lambda x: torch.cat((x, x.sin()), 3).flatten(2)[..., :6], "sin Concat Reshape Slice"),
}


@pytest.mark.parametrize("name", CASES)
def test_canonical_form(name):
    function, expected = CASES[name]
    assert sorted(kinds(checked(simplify, *traced(function, X)))) == sorted(expected.split())

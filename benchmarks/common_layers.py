"""Layers of common networks at their usual sizes, each between two 1x1 layers as it would be in a model."""

import torch
from torch import nn
from torch.nn import functional


class Between(nn.Module):
    def __init__(self, layer, shape):
        super().__init__()
        self.layer = layer
        channels = layer(torch.zeros(shape)).shape[1]
        kind = nn.Conv2d if len(shape) == 4 else nn.Conv1d
        self.before, self.after = kind(shape[1], shape[1], 1), kind(channels, 16, 1)

    def forward(self, x):
        return self.after(self.layer(self.before(x).relu()))


def case(make, *shape):
    return lambda: (Between(make(), (1, *shape)).eval(), lambda: (torch.randn(1, *shape),))


def function(forward, *shape):
    return case(lambda: forward, *shape)


def resized(*shape, **how):
    return function(lambda x: functional.interpolate(x, **how), *shape)


def focus(x):
    return torch.cat([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)


CASES = {
    "average_pool_2": case(lambda: nn.AvgPool2d(2), 64, 32, 32),
    "average_pool_4": case(lambda: nn.AvgPool2d(4), 64, 32, 32),
    "average_pool_8": case(lambda: nn.AvgPool2d(8), 64, 32, 32),
    "average_pool_5_by_4": case(lambda: nn.AvgPool2d(5, 4, 2), 64, 32, 32),
    "average_pool_1d": case(lambda: nn.AvgPool1d(5), 32, 1000),
    "adaptive_pool_3": case(lambda: nn.AdaptiveAvgPool2d(3), 64, 32, 32),
    "max_pool_4": case(lambda: nn.MaxPool2d(4), 64, 32, 32),
    "max_pool_13": case(lambda: nn.MaxPool2d(13, 1, 6), 64, 20, 20),
    "max_pool_1d": case(lambda: nn.MaxPool1d(4), 32, 1000),
    "global_mean": case(lambda: nn.AdaptiveAvgPool2d(1), 16, 80, 80),
    "global_max": case(lambda: nn.AdaptiveMaxPool2d(1), 64, 32, 32),
    "mean_of_rows": function(lambda x: x.mean(3, keepdim=True), 64, 32, 32),
    "mean_of_columns": function(lambda x: x.mean(2, keepdim=True), 64, 32, 32),
    "mean_over_time": function(lambda x: x.mean(2, keepdim=True), 64, 500),
    "mean_of_channels": function(lambda x: x.mean(1, keepdim=True), 64, 32, 32),
    "max_of_channels": function(lambda x: x.amax(1, keepdim=True), 64, 32, 32),
    "max_of_rows": function(lambda x: x.amax(3, keepdim=True), 64, 32, 32),
    "nearest_2": resized(32, 20, 20, scale_factor=2),
    "nearest_3": resized(32, 20, 20, scale_factor=3),
    "nearest_half": resized(32, 40, 40, scale_factor=0.5),
    "nearest_1d": resized(32, 500, scale_factor=2),
    "bilinear_2": resized(32, 20, 20, scale_factor=2, mode="bilinear"),
    "bilinear_corners": resized(32, 20, 20, scale_factor=2, mode="bilinear", align_corners=True),
    "pixel_shuffle": case(lambda: nn.PixelShuffle(2), 64, 24, 24),
    "pixel_unshuffle": case(lambda: nn.PixelUnshuffle(2), 16, 48, 48),
    "focus": function(focus, 16, 48, 48),
    "reflection_pad": case(lambda: nn.ReflectionPad2d(2), 32, 32, 32),
    "transposed": case(lambda: nn.ConvTranspose2d(32, 16, 4, 2, 1), 32, 20, 20),
    "transposed_1d": case(lambda: nn.ConvTranspose1d(32, 16, 16, 8, 4), 32, 100),
    "groups_of_4": case(lambda: nn.Conv2d(64, 64, 3, 1, 1, groups=16), 64, 28, 28),
    "depth_multiplier": case(lambda: nn.Conv2d(32, 64, 3, 1, 1, groups=32), 32, 28, 28),
    "depthwise_stride_4": case(lambda: nn.Conv2d(32, 32, 7, 4, 3, groups=32), 32, 56, 56),
    "dilation_5": case(lambda: nn.Conv2d(16, 16, 3, 1, 5, 5), 16, 30, 40),
    "dilation_1d": case(lambda: nn.Conv1d(32, 32, 3, 1, 16, 16), 32, 500),
    "patches": case(lambda: nn.Conv2d(16, 32, 4, 4), 16, 56, 56),
    "prelu": case(lambda: nn.PReLU(32), 32, 32, 32),
    "group_norm": case(lambda: nn.GroupNorm(8, 32), 32, 32, 32),
    "instance_norm": case(lambda: nn.InstanceNorm2d(32), 32, 32, 32),
    "unit_length": function(functional.normalize, 64, 24, 24),
    "softmax_of_channels": case(lambda: nn.Softmax(1), 21, 32, 32),
    "gate": case(lambda: nn.GLU(1), 64, 32, 32),
}

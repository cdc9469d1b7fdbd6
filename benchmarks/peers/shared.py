"""The clock and the warm-up model that requant and its peers both use."""

import resource

import torch
from torch import nn


def cpu_seconds() -> float:
    """The CPU time of this process and of its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def small_model() -> tuple[nn.Module, list[tuple[torch.Tensor]]]:
    convolutions = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.MaxPool2d(2)
    model = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    return model.eval(), [(torch.randn(1, 3, 12, 12),) for _ in range(4)]

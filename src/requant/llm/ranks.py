"""Under torchrun, each rank takes a share of the passages, and all of them merge what they found."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import distributed

Item = TypeVar("Item")


def _launched() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()


def _joined() -> bool:
    if _launched() and int(os.environ["WORLD_SIZE"]) > 1 and not distributed.is_initialized():
        distributed.init_process_group("gloo")
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if _joined() else 0


def count() -> int:
    return distributed.get_world_size() if _joined() else 1


def own_device(device: torch.device) -> torch.device:
    """Under torchrun, a GPU that was given no number is the rank's own."""
    if device.type == "cuda" and device.index is None and _launched():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(torch.cuda.device_count(), 1))
    return device


def share(items: Sequence[Item]) -> Sequence[Item]:
    return items[rank() :: count()]


def merged(own: Mapping[str, Item], merge: Callable[[Item, Item], Item]) -> dict[str, Item]:
    """Every rank's findings, merged in the ranks' order, so that each gets the same."""
    findings: list[Any] = [own] * count()
    if len(findings) > 1:
        distributed.all_gather_object(findings, own)
    result: dict[str, Item] = {}
    for found in findings:
        for name, item in found.items():
            result[name] = merge(result[name], item) if name in result else item
    return result

"""Under torchrun, the ranks that have the same work each take a share of it, and merge what they found."""

from __future__ import annotations

import os
import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed

Item = TypeVar("Item")

_TIMEOUT = timedelta(seconds=60)  # For the other ranks to arrive.
_LONGEST_PASS = timedelta(days=1)  # A rank with no sequence of its own waits for the whole of another's.
_joined: Counter[str] = Counter()  # How often each piece of work has come up, and "alone".


@dataclass(frozen=True)
class Ranks:
    """By default, this process alone."""

    rank: int = 0
    count: int = 1
    group: Any = None  # A gloo group of their own, so that the caller's is left as it is.

    @classmethod
    def join(cls, digest: Callable[[], str]) -> Ranks:
        """All the ranks, if each arrives with this `digest` of its work. Once one does not, each works alone.

        A training script may well compile on rank 0 only, or give each rank other samples.
        """
        index, count = _place()
        if count == 1 or _joined["alone"]:
            return cls()
        _joined[work := digest()] += 1
        world = distributed.group.WORLD
        store = distributed.PrefixStore(  # type: ignore[attr-defined]
            f"requant/{work}/{_joined[work]}", _launcher_store() if world is None else world.get_group_store()
        )
        # The first to write the outcome decides it for all.
        if store.add("arrived", 1) == count:
            store.compare_set("outcome", "", "together")
        with suppress(distributed.DistStoreError):
            store.wait(["outcome"], _TIMEOUT)
        if store.compare_set("outcome", "", "alone") == b"together":
            return cls(index, count, distributed.ProcessGroupGloo(store, index, count, _LONGEST_PASS))
        _joined["alone"] += 1
        warnings.warn(
            f"Rank {index} compiles alone: the others did not arrive with the same model and samples in "
            f"{_TIMEOUT.seconds} s. To share the work, make the same call on each, with the samples in one order.",
            stacklevel=2,
        )
        return cls()

    def gather(self, own: Item) -> Iterator[Item]:
        """Each rank's item, in the ranks' order, so that all merge them alike."""
        if self.count == 1:
            yield own
            return
        ours = torch.frombuffer(bytearray(pickle.dumps(own)), dtype=torch.uint8)
        for sender in range(self.count):
            self.group.broadcast(size := torch.tensor(len(ours)), sender).wait()
            self.group.broadcast(data := ours if sender == self.rank else ours.new_empty(int(size)), sender).wait()
            yield pickle.loads(data.numpy().data)

    def sum(self, own: torch.Tensor) -> torch.Tensor:
        """Adds the other ranks' tensors to this one, by PyTorch's all-reduce."""
        if self.count > 1:
            self.group.allreduce([own]).wait()
        return own


def rank() -> int:
    return _place()[0]


def own_device(device: torch.device) -> torch.device:
    """Under torchrun, a GPU that was given no number is the rank's own."""
    if device.type == "cuda" and device.index is None and _launched():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(torch.cuda.device_count(), 1))
    return device


def _launched() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()


def _place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if _launched() else (0, 1)


@cache
def _launcher_store() -> Any:
    return next(distributed.rendezvous("env://"))[0]  # type: ignore[attr-defined]

"""Share a loop that holds no interpreter lock among as many threads as PyTorch may use."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Result = TypeVar("Result")

# Starting a thread costs about as much as this many operations.
WORK_PER_THREAD = 2**20


def in_parallel(loop: Callable[[int, int], Result], count: int, work: int) -> list[Result]:
    """Call `loop(start, stop)` on ranges that cover 0 to `count`."""
    threads = min(torch.get_num_threads(), count, work // WORK_PER_THREAD)
    if threads <= 1:
        return [loop(0, count)]
    edges = [count * index // threads for index in range(threads + 1)]
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(loop, edges[1:-1], edges[2:])
        return [loop(0, edges[1]), *others]

"""Samples in memory, from which batches are drawn.

An example is a run of consecutive feeds. Without state that is one feed. With state it is a few, and the first holds
the float model's state at that point.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import torch

from requant.data.dataset import Dataset, Sample
from requant.ir import Graph
from requant.ir.evaluate import Feed, Interpreter
from requant.reset import RESET

MOST_BYTES = 1 << 30
_WINDOW = 8  # The calls that a gradient goes back through.

Example = Sequence[Feed]
Batch = Sequence[Feed]  # One feed for each call, in which the examples are stacked.


class Examples:
    def __init__(self, examples: Iterable[Example]) -> None:
        self.all = list(examples)
        self._alike: defaultdict[object, list[Example]] = defaultdict(list)
        for example in self.all:
            self._alike[_shapes(example)].append(example)

    @classmethod
    def windows(cls, samples: Dataset, graph: Graph, device: torch.device) -> Self:
        """To train on."""
        runs = _sequences(samples, graph, device, len(samples))
        return cls(run[at : at + _WINDOW] for run in runs for at in range(max(len(run) - _WINDOW, 0) + 1))

    @classmethod
    def whole(cls, samples: Dataset, graph: Graph, device: torch.device, most: int) -> Self:
        """To judge by, from `most` feeds. An error in the state may grow for as long as a sequence lasts."""
        return cls(_sequences(samples, graph, device, most))

    def draw(self, size: int, batches: int, generator: torch.Generator) -> list[Batch]:
        """At random, and all of one shape."""
        alike = self._alike[_shapes(self.all[int(torch.randint(len(self.all), (), generator=generator))])]
        picks = torch.randint(len(alike), (batches, size), generator=generator).tolist()
        return [_stacked([alike[index] for index in row]) for row in picks]

    def batches(self, size: int) -> Iterator[Batch]:
        """Each example once."""
        for alike in self._alike.values():
            yield from (_stacked(alike[start : start + size]) for start in range(0, len(alike), size))


def _shapes(example: Example) -> object:
    return tuple(tuple(feed[name].shape for name in sorted(feed)) for feed in example)


def _stacked(examples: Sequence[Example]) -> Batch:
    return [{name: torch.stack([x[name] for x in feeds]) for name in feeds[0]} for feeds in zip(*examples, strict=True)]


def _sequences(samples: Dataset, graph: Graph, device: torch.device, most: int) -> list[list[Feed]]:
    buffers = {state.input: torch.tensor(state.initial) for state in graph.state if state.initial is not None}
    size = sum(x.nbytes for x in {**next(samples.feeds()), **buffers}.values())
    chosen: Iterable[Sample] = samples.spread(min(most, max(MOST_BYTES // max(size, 1), 1)))
    if not graph.state:
        return [[feed] for feed in chosen if feed is not RESET]
    interpreter, carried = Interpreter(graph, device), buffers
    runs: list[list[Feed]] = [[]]
    for sample in chosen:
        if sample is RESET:
            carried = buffers
            runs.append([])
            continue
        runs[-1].append({**sample, **carried})
        with torch.no_grad():
            outputs = interpreter(runs[-1][-1])
        carried = {state.input: outputs[state.output].cpu() for state in graph.state}
    return [run for run in runs if run]

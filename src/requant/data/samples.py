"""Turn samples as users have them into the feeds that a graph takes: named, typed, and cut to the example's size."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from requant.call import Call
from requant.data.arguments import batched, check_fixed, converted, misfit, rows_of
from requant.data.dataset import Dataset, Sample, Spool
from requant.data.example import Example
from requant.data.nesting import Nesting
from requant.errors import DataError
from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.ir.graph import MAIN
from requant.ir.program import FLOAT_MODEL, Signature
from requant.reset import RESET


class Source:
    """The user's samples, of which the first has been looked at. A list can be read again; anything else, once."""

    def __init__(self, samples: Iterable[Any], role: str) -> None:
        self.role = role
        try:
            if isinstance(samples, str | bytes | os.PathLike | Mapping):
                raise TypeError
            rest = iter(samples)
        except TypeError:
            raise DataError(
                f"{role} is a {type(samples).__name__}. "
                "Pass an iterable of samples: a list, a DataLoader or a generator."
            ) from None
        seen = []
        for sample in rest:
            seen.append(sample)
            if sample is not RESET:
                break
        else:
            raise DataError(f"The {role} data is empty. Pass at least one sample; a generator can be read only once.")
        self.first = seen[-1]
        self.repeatable = isinstance(samples, list | tuple)
        self.samples = samples if self.repeatable else chain(seen, rest)


class Feeder:
    """Knows the arguments of one captured model."""

    def __init__(self, graph: Graph, signature: Signature, example: Example) -> None:
        self.signature, self.call_example = signature, example
        self.nesting = Nesting.of(signature, example.positions)
        leaves = pytree.tree_leaves((example.args, example.kwargs))
        self.example = {leaf.name: leaf.real(x) for leaf, x in zip(signature.inputs, leaves, strict=True) if leaf.name}
        self._shapes = {
            name: tuple(size if isinstance(size, int) else str(size) for size in graph.inputs[name].shape)
            for name in self.example
        }
        self._state = {pair.input for pair in graph.state}
        self._stateful = bool(graph.state)

        # Axis 0 of an unbatched input holds channels or features: another size there is a mistake, not a batch.
        shape = next((shape for name, shape in self._shapes.items() if shape and name not in self._state), (None,))
        size = shape[0]
        kept = len(shape) > 1 and any(output.shape[:1] == (size,) for output in graph.outputs.values())
        self.batch = size if isinstance(size, int) and (size == 1 or kept) else None

    def dataset(self, source: Source) -> Dataset:
        """Feeds that come in the same order on every pass, even from a generator or a shuffling loader."""
        read = partial(self.feeds, source)
        return Dataset(read if source.repeatable else Spool(read()).read, self._stateful)

    def check(self, source: Source) -> None:
        """Refuse a bad sample now, where it costs no more than a look."""
        if source.repeatable:
            for _ in self.feeds(source):
                pass

    def feeds(self, source: Source) -> Iterator[Sample]:
        """One pass over the source. Rows that do not fill a batch wait for the next sample's."""
        waiting: Feed | None = None
        for index, sample in enumerate(source.samples):
            if sample is RESET:
                yield from self._filled(waiting)
                waiting = None
                yield RESET
                continue
            try:
                feed = self._feed(sample)
            except DataError as error:
                raise DataError(
                    f"{source.role.capitalize()} sample {index} cannot be used: {error}. Correct it or leave it out."
                ) from None
            if not source.repeatable:  # A generator may write its next sample over this one.
                feed = {name: tensor.clone() for name, tensor in feed.items()}
            if self.batch is None:
                yield feed
                continue
            if waiting is not None and (merged := self._merged(waiting, feed)) is not None:
                feed = merged
            else:
                yield from self._filled(waiting)
            rows = self._rows(feed)
            whole = rows - rows % self.batch
            yield from (self._pick(feed, slice(start, start + self.batch)) for start in range(0, whole, self.batch))
            waiting = self._pick(feed, torch.arange(whole, rows)) if whole < rows else None
        yield from self._filled(waiting)

    def call(self, feed: Feed) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The model's arguments."""
        leaves = [leaf.value if leaf.name is None else leaf.own(feed[leaf.name]) for leaf in self.signature.inputs]
        args, kwargs = pytree.tree_unflatten(leaves, self.signature.input_tree)
        return args, kwargs

    def fits_exactly(self, sample: Any) -> bool:
        """Otherwise it is a batch of another size. A sample that is neither raises a clause."""
        feed = self._feed(sample)
        return misfit(feed, self._shapes) is None

    def _feed(self, sample: Any) -> Feed:
        if isinstance(sample, Call):
            raise DataError("it is a requant.Call, which needs entries=")
        given = self.nesting.leaves(self._named(sample))
        feed = {}
        for index, leaf in enumerate(self.signature.inputs):
            if leaf.name is None:
                check_fixed(given.get(index, leaf.value), leaf.value)
            elif index in given:
                tensor = converted(given[index], leaf.name, getattr(torch, leaf.dtype))
                if tensor.is_floating_point() and tensor.isposinf().any():  # Only -inf can be a mask.
                    raise DataError(f"{leaf.name} holds infinity")
                feed[leaf.name] = leaf.real(tensor)
            elif leaf.name not in self._state:
                raise DataError(f"it lacks {leaf.name}; the model is called with {self.nesting}")
        if (problem := misfit(feed, self._shapes)) is not None:
            feed = self._as_batch(feed, problem)
        return {name: feed.get(name, start) for name, start in self.example.items()}

    def _named(self, sample: Any) -> Mapping[str, Any]:
        """The sample's items for the example's arguments. Labels and the like are left out."""
        names = self.nesting.arguments
        if isinstance(sample, Mapping) and any(name in sample for name in names):
            return {name: sample[name] for name in names if name in sample}
        items = sample if isinstance(sample, tuple | list) else (sample,)
        return {name: item for name, item in zip(self.nesting.positions, items, strict=False) if name in names}

    def _as_batch(self, feed: dict[str, Tensor], problem: str) -> dict[str, Tensor]:
        """A batch of another size, or a data set's item with no batch axis."""
        if self.batch is not None:
            item = {name: tensor[None] if name in self._batched else tensor for name, tensor in feed.items()}
            for candidate in feed, item:
                rows = rows_of(candidate, self._shapes, self.batch)
                if rows and not (self._stateful and rows % self.batch):  # Each row of a state is a stream of its own.
                    return candidate
        raise DataError(problem)

    @property
    def _batched(self) -> list[str]:
        return batched(self._shapes, self.batch or 0)

    def _rows(self, feed: Feed) -> int:
        return max(len(feed[name]) for name in self._batched)

    def _pick(self, feed: Feed, rows: slice | Tensor) -> Feed:
        size = self._rows(feed)  # State that a sample leaves out keeps the example's size.
        cut = {name: feed[name][rows] for name in self._batched if len(feed[name]) == size}
        return {**feed, **cut}

    def _merged(self, first: Feed, second: Feed) -> Feed | None:
        if any(name not in self._batched or first[name].shape[1:] != second[name].shape[1:] for name in first):
            return None
        return {name: torch.cat([first[name], second[name]]) for name in first}

    def _filled(self, waiting: Feed | None) -> Iterator[Feed]:
        """The last rows, repeated to fill a batch: zeros would change the statistics."""
        if waiting is not None and self.batch is not None:
            yield self._pick(waiting, torch.arange(self.batch) % self._rows(waiting))


@dataclass(frozen=True)
class Model:
    """What a front end makes of the user's model."""

    graph: Graph
    feeders: Mapping[str, Feeder]  # For each of the graph's views.
    reference: Callable[[], Callable[..., Any]]  # Gives the float model, with its buffers as they start.
    notes: tuple[str, ...] = ()
    reference_name: str = FLOAT_MODEL
    channels_last: frozenset[str] = frozenset()  # The inputs and outputs that are NHWC in the model itself.

    @property
    def result_trees(self) -> dict[str, pytree.TreeSpec]:
        return {entry: feeder.signature.output_tree for entry, feeder in self.feeders.items()}

    def references(self) -> Mapping[str, Callable[..., Any]]:
        """For each entry, the float model. They share its buffers, which are as they start."""
        reference: Any = self.reference()
        return dict(reference.entries) if self.graph.entries else {MAIN: reference}

"""Send each sample to the entry whose method and shapes it has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from requant.call import FORWARD, Call
from requant.data.dataset import Dataset, Interleaved, Sample, Spool
from requant.data.samples import Feeder, Source
from requant.errors import DataError
from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.reset import RESET


@dataclass(frozen=True)
class Router:
    """What a Feeder is to a graph without entries. Its feeds have the graph's tagged names."""

    graph: Graph
    feeders: Mapping[str, Feeder]

    def dataset(self, source: Source) -> Dataset:
        """In calibration data, a shape that no sample has gets its example."""
        read = partial(self._feeds, source)
        whole = Dataset(read if source.repeatable else Spool(read()).read, bool(self.graph.state), len(self.feeders))
        if self.graph.state:
            return whole
        return Interleaved([Dataset(partial(self._of_entry, whole, entry)) for entry in self.feeders])

    def check(self, source: Source) -> None:
        if source.repeatable:
            for _ in self._feeds(source):
                pass

    def _of_entry(self, whole: Dataset, entry: str) -> Iterator[Feed]:
        return (feed for feed in whole.feeds() if self.graph.entry_called_with(feed) == entry)

    def _feeds(self, source: Source) -> Iterator[Sample]:
        met = set()
        routed = (self._routed(sample, f"{source.role} sample {i}") for i, sample in enumerate(source.samples))
        for entry, run in groupby(routed, key=lambda pair: pair[0]):
            met.add(entry)
            if entry is None:
                yield RESET
                continue
            feeds = self.feeders[entry].feeds(Source((sample for _, sample in run), source.role))
            yield from (self.graph.tag(feed, entry) for feed in feeds if feed is not RESET)
        called = {self.graph.entries[entry] for entry in met if entry}
        for entry in (entry for entry in self.feeders if source.role == "calibration" and entry not in met):
            if (method := self.graph.entries[entry]) not in called:
                raise DataError(
                    f"No {source.role} sample calls the entry {entry}, so nothing sets its ranges. "
                    f"Add samples such as requant.Call({method!r}, ...), in the order in which the application calls."
                )
            yield self.graph.tag(self.feeders[entry].example, entry)

    def _routed(self, sample: Any, place: str) -> tuple[str | None, Any]:
        """The entry that has the sample's shapes, or else the first that takes it as a batch of another size."""
        if sample is RESET:
            return None, sample
        method = sample.method if isinstance(sample, Call) else FORWARD
        plain = {
            entry: sample.sample(feeder.nesting.positions) if isinstance(sample, Call) else sample
            for entry, feeder in self.feeders.items()
            if self.graph.entries[entry] == method
        }
        if not plain:
            raise DataError(
                f"{place.capitalize()} calls {method}, and the entries call "
                f"{', '.join(dict.fromkeys(self.graph.entries.values()))}. Write it as requant.Call(method, ...), "
                "or add an entry for it."
            )
        exact, problems = {}, []
        for entry, given in plain.items():
            try:
                exact[entry] = self.feeders[entry].fits_exactly(given)
            except DataError as error:
                problems.append(f"for {entry}, {error}")
        if exact:
            return (entry := max(exact, key=exact.__getitem__)), plain[entry]
        raise DataError(f"{place.capitalize()} fits no entry: {'; '.join(problems)}. Correct it, or add an entry.")

"""Measure a calibrated graph's plan against the float graph, by emulation, on a few samples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from requant.data.dataset import Sample
from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.ir.evaluate import Interpreter
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Array
from requant.ops import Join
from requant.quantize.materialize import WeightCache, materialize
from requant.quantize.plan import Calibrated, Precisions
from requant.quantize.scheme import Scheme
from requant.recover.breakdown import Weakest
from requant.recover.quiet import signals
from requant.recover.scores import probabilities
from requant.recover.tally import Tallies
from requant.reset import RESET

_BEST_DB, _MOST_MARGIN_DB = 120.0, 5.0
_DB_PER_NEPER = 10 / math.log(10)
_HELD_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class Score:
    """Sums of squares as [sample, part]. A part is a real output, or one piece of an output that is joined."""

    signal: Array
    noise: Array
    weakest: tuple[float, ...] = Weakest().figures  # `Weakest.figures`, each of its worst part.
    has_entries: bool = False  # Both sums are then 0 for the parts that a sample's entry does not give.

    @property
    def quiet_sqnr(self) -> float:
        return self.weakest[0]

    @property
    def sqnr(self) -> float:
        """Of the worst part, in dB."""
        return -10 * math.log10(max(float(self._shares.sum()), 10 ** (-_BEST_DB / 10)))

    @property
    def margin(self) -> float:
        """By how many dB other data is likely to be worse.

        A few samples can hold most of the noise, and a small set tends to miss them. So each sample's noise is taken to
        be log-normal, and the margin reaches to one standard error above that distribution's mean.
        """
        if not (noise := self._shares).any():
            return 0.0
        noise = noise[noise > 0] if self.has_entries else noise
        if (count := len(noise)) == 1:
            return _MOST_MARGIN_DB
        # Samples with next to no noise say nothing of the other tail.
        logs = np.log(np.maximum(noise / noise.mean(), 0.01))
        variance = logs.var(ddof=1)
        error = math.sqrt(variance / count + variance**2 / (2 * count - 2))
        return float(min(_DB_PER_NEPER * (max(logs.mean() + variance / 2, 0.0) + error), _MOST_MARGIN_DB))

    @property
    def _shares(self) -> Array:
        """Each sample's share of the worst part's ratio of noise to signal."""
        signal = self.signal.sum(0)
        shares: Array = self.noise[:, signal > 0] / signal[signal > 0]
        return shares[:, shares.sum(0).argmax()] if shares.size else np.zeros(len(shares))

    def gain_over(self, other: Score) -> tuple[float, float]:
        """How many dB better this is on the same samples, and the standard error of that figure."""
        ours, theirs = (shares / max(shares.sum(), 1e-300) for shares in (self._shares, other._shares))
        count = len(ours)
        spread = math.sqrt(np.square(ours - theirs).sum() * count / (count - 1)) if count > 1 else 0.25
        return self.sqnr - other.sqnr, _DB_PER_NEPER * spread


class Evaluator:
    """Holds the first `most` samples and their float outputs, or fewer where those are large.

    The `quiet` samples count only towards the SQNR of quiet samples.
    """

    def __init__(
        self, graph: Graph, samples: Iterable[Sample], scheme: Scheme, most: int = 32, quiet: Sequence[Sample] = ()
    ) -> None:
        self.scheme = scheme
        self.cache: WeightCache = {}
        self.samples: list[Sample] = []
        self._expected: list[dict[str, list[Array]]] = []
        self._graph, self._quiet, self._probabilities = graph, quiet, probabilities(graph)
        held = 0

        def kept() -> Iterator[Sample]:
            nonlocal held
            for sample in samples:
                self.samples.append(sample)
                held += 0 if sample is RESET else sum(tensor.nbytes for tensor in sample.values())
                yield sample

        with torch.no_grad():
            for outputs in Interpreter(graph).stream(kept()):
                self._expected.append(self._parts(outputs))
                held += sum(part.nbytes for parts in self._expected[-1].values() for part in parts)
                if len(self._expected) >= most * len(graph.views) or held > _HELD_BYTES:
                    break
            self._pooled = len(self._expected)
            self._expected += map(self._parts, Interpreter(graph).stream(quiet)) if quiet else ()

    def score(self, candidate: Calibrated, precisions: Precisions, weight_error: float = 1.0) -> Score:
        """`weight_error` below 1 keeps only that much of each weight's rounding error, to foresee a better rounding."""
        weights = set(candidate.graph.nodes)
        for key in [key for key in self.cache if key[0] not in weights]:
            del self.cache[key]
        quantized = materialize(candidate.plan(precisions, self.scheme), self.cache)
        return self.score_graph(quantized if weight_error == 1 else _softened(quantized, candidate.graph, weight_error))

    def score_graph(self, graph: Graph) -> Score:
        """Of any graph with the same inputs and outputs."""
        samples = [*self.samples, *self._quiet]
        runs = zip(
            (x for x in samples if x is not RESET), self._expected, Interpreter(graph).stream(samples), strict=True
        )
        sums: list[dict[tuple[str, int], tuple[float, float]]] = []
        tallies = Tallies((), self._probabilities)
        with torch.no_grad():
            for feed, expected, outputs in runs:
                actual, inputs = self._parts(outputs), signals(feed, self._graph)
                pieces = {name: list(zip(parts, actual[name], strict=True)) for name, parts in expected.items()}
                if len(sums) < self._pooled:
                    added = {name: tallies.add(name, pieces[name], inputs) for name in pieces}
                    sums.append({(name, at): pair for name in added for at, pair in enumerate(added[name])})
                else:
                    for name in pieces:
                        tallies.add_quiet(name, pieces[name], inputs)
        columns = dict.fromkeys(part for row in sums for part in row)
        table = np.array([[row.get(part, (0, 0)) for part in columns] for row in sums], float)
        table = table.reshape(len(sums), len(columns), 2)
        breakdowns = (tally.breakdown.result() for tally in tallies.parts.values() if tally.breakdown)
        weakest = np.min([x.figures for x in (Weakest(), *breakdowns)], 0)
        return Score(table[..., 0], table[..., 1], tuple(weakest.tolist()), bool(graph.entries))

    def _parts(self, outputs: Mapping[str, Tensor]) -> dict[str, list[Array]]:
        """State that is only fed back shows in the outputs that follow, and integers count only if nothing is real."""
        carried = {state.output for state in self._graph.state}
        seen = {name: node for name, node in self._graph.outputs.items() if name not in carried}
        real = {name: node for name, node in seen.items() if node.is_real}
        parts = {}
        for name, node in (real or seen or self._graph.outputs).items():
            if name not in outputs:  # It is another entry's.
                continue
            pieces: Sequence[Tensor] = [outputs[name]]
            if isinstance(node.op, Join) and node.type.static:
                pieces = node.op.split(outputs[name], [part.shape[node.op.axis] for part in node.inputs])
            parts[name] = [piece.numpy() for piece in pieces]
        return parts


def _softened(quantized: Graph, exact: Graph, share: float) -> Graph:
    weights = {node.name: node.inputs[1] for node in exact.operations if node.op.role is Role.WEIGHTED}
    blends: dict[tuple[Node, Node], Array] = {}

    def soften(builder: Builder, node: Node) -> Node | None:
        if node.name not in weights or node.op.role is not Role.WEIGHTED:
            return None
        (x, rounded, bias), weight = node.inputs, weights[node.name]
        if (weight, rounded) not in blends:
            blends[weight, rounded] = tensor_of(weight).lerp(tensor_of(rounded), share).numpy()
        return builder.add(node.op, x, builder.constant(blends[weight, rounded]), bias, encoding=node.type.encoding)

    return rewrite(quantized, soften)

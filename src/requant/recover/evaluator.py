"""Measure a candidate against the float graph, by emulation, on a few samples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.ir.evaluate import Feed, Interpreter
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Array
from requant.ops import Join
from requant.quantize.materialize import materialize
from requant.quantize.scheme import Scheme
from requant.quantize.statistics import SATURATED
from requant.quantize.weights import WeightCache
from requant.recover.breakdown import Breakdown, Weakest
from requant.recover.candidate import Candidate, PrecisionOf
from requant.recover.quiet import signals
from requant.recover.scores import probabilities
from requant.reset import RESET, Reset

_BEST_DB = 120.0
_HELD_BYTES = 256 << 20

Part = tuple[str, int]  # An output's name, and the index of a piece of it.


@dataclass(frozen=True, eq=False)
class Score:
    """Sums of squares as [sample, part]. A part is a real output, or one piece of an output that is joined."""

    signal: Array
    noise: Array
    weakest: tuple[float, ...] = Weakest().figures  # `Weakest.figures`, each of its worst part.

    @property
    def quiet_sqnr(self) -> float:
        return self.weakest[0]

    @property
    def sqnr(self) -> float:
        """Of the worst part, in dB."""
        return -10 * math.log10(max(float(self._shares.sum()), 10 ** (-_BEST_DB / 10)))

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
        return self.sqnr - other.sqnr, 10 / math.log(10) * spread


class Judge:
    """Holds the first `most` samples and their float outputs, or fewer where those are large.

    The `quiet` samples count only towards the SQNR of quiet samples.
    """

    def __init__(
        self,
        graph: Graph,
        samples: Iterable[Feed | Reset],
        scheme: Scheme,
        most: int = 32,
        quiet: Sequence[Feed | Reset] = (),
    ) -> None:
        self.scheme = scheme
        self.cache: WeightCache = {}
        self.samples: list[Feed | Reset] = []
        self._expected: list[dict[Part, Tensor]] = []
        self._graph, self._quiet, self._probabilities = graph, quiet, probabilities(graph)
        held = 0

        def kept() -> Iterator[Feed | Reset]:
            nonlocal held
            for sample in samples:
                self.samples.append(sample)
                held += 0 if sample is RESET else sum(tensor.nbytes for tensor in sample.values())
                yield sample

        with torch.no_grad():
            for outputs in Interpreter(graph).stream(kept()):
                self._expected.append(self._parts(outputs))
                held += sum(part.nbytes for part in self._expected[-1].values())
                if len(self._expected) >= most or held > _HELD_BYTES:
                    break
            self._pooled = len(self._expected)
            self._expected += map(self._parts, Interpreter(graph).stream(quiet)) if quiet else ()

    def score(self, candidate: Candidate, precision_of: PrecisionOf, weight_error: float = 1.0) -> Score:
        """`weight_error` below 1 keeps only that much of each weight's rounding error, to foresee a better rounding."""
        weights = set(candidate.graph.nodes)
        for key in [key for key in self.cache if key[0] not in weights]:
            del self.cache[key]
        quantized = materialize(candidate.plan(precision_of, self.scheme), self.cache)
        return self.score_graph(quantized if weight_error == 1 else _softened(quantized, candidate.graph, weight_error))

    def sqnr(self, candidate: Candidate, precision_of: PrecisionOf) -> float:
        return self.score(candidate, precision_of).sqnr

    def score_graph(self, graph: Graph) -> Score:
        """Of any graph with the same inputs and outputs."""
        samples = [*self.samples, *self._quiet]
        runs = zip(
            (x for x in samples if x is not RESET), self._expected, Interpreter(graph).stream(samples), strict=True
        )
        sums: list[list[tuple[float, float]]] = []
        breakdowns: dict[Part, Breakdown] = {}
        with torch.no_grad():
            for feed, expected, outputs in runs:
                actual, inputs = self._parts(outputs), signals(feed, self._graph)
                only_quiet = len(sums) == self._pooled
                for part, truth in expected.items():
                    if truth.is_floating_point():
                        breakdown = breakdowns.setdefault(part, Breakdown(probabilities=part in self._probabilities))
                        breakdown.add(truth.numpy(), actual[part].numpy(), inputs, only_quiet=only_quiet)
                if not only_quiet:
                    sums.append([_energies(truth, actual[part]) for part, truth in expected.items()])
        table = np.array(sums).reshape(len(sums), len(sums[0]) if sums else 0, 2)
        weakest = np.min([Weakest().figures, *(x.result().figures for x in breakdowns.values())], 0)
        return Score(table[..., 0], table[..., 1], tuple(weakest.tolist()))

    def _parts(self, outputs: Mapping[str, Tensor]) -> dict[Part, Tensor]:
        """State that is only fed back shows in the outputs that follow, and integers count only if nothing is real."""
        carried = {state.output for state in self._graph.state}
        seen = {name: node for name, node in self._graph.outputs.items() if name not in carried}
        real = {name: node for name, node in seen.items() if node.is_real}
        parts: dict[Part, Tensor] = {}
        for name, node in (real or seen or self._graph.outputs).items():
            if isinstance(node.op, Join) and node.type.static:
                pieces = torch.split(outputs[name], [part.shape[node.op.axis] for part in node.inputs], node.op.axis)
                parts |= {(name, index): piece for index, piece in enumerate(pieces)}
            else:
                parts[name, 0] = outputs[name]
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


def _energies(expected: Tensor, actual: Tensor) -> tuple[float, float]:
    if not expected.is_floating_point():
        return expected.numel(), int((expected != actual).sum())
    finite = expected.abs() < SATURATED
    error = (actual.double() - expected).where(finite, 0.0).nan_to_num(SATURATED, SATURATED, SATURATED)
    return float(expected.double().where(finite, 0.0).square().sum()), float(error.square().sum())

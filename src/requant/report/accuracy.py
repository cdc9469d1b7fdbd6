"""Compare the integer program with the user's float model, sample by sample, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from requant.data.arguments import batched
from requant.data.samples import Feeder
from requant.errors import DataError, Error
from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.manifest import Fixed, Joined, Manifest, ports_of
from requant.numerics.encoding import Array
from requant.quantize.statistics import SATURATED
from requant.recover.breakdown import Breakdown
from requant.recover.quiet import signals
from requant.recover.scores import ScoreEvidence, probabilities
from requant.report.data import OutputAccuracy, bounded, decibels
from requant.reset import RESET, Reset
from requant.runtime.convert import array_of, between, file_inputs, from_file
from requant.runtime.runner import Runner

Reference = Callable[[], Callable[..., Any]]  # Gives the float model with its buffers as they start.
Part = tuple[str, int | None]  # An output's name and, if it is joined, the index of one part.

# The program runs on several samples at once: at most this many, with at most this many input elements.
_GROUP_SAMPLES = 16
_GROUP_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Accuracy:
    outputs: tuple[OutputAccuracy, ...]
    samples: int
    notes: tuple[str, ...]

    @property
    def sqnr(self) -> float | None:
        """Of the worst output or part."""
        return min((output.sqnr for output in self.outputs if output.sqnr is not None), default=None)

    @property
    def weakest(self) -> float:
        return min((sqnr for output in self.outputs for sqnr in output.weakest.values()), default=math.inf)


@dataclass
class Tally:
    signal: float = 0.0
    noise: float = 0.0
    reals: int = 0
    masked: int = 0
    rows: int = 0
    agreed: int = 0
    integers: int = 0
    equal: int = 0
    like_an_input: bool = False  # In its size, as a waveform or a reconstruction is.
    evidence: ScoreEvidence = field(default_factory=ScoreEvidence)
    breakdown: Breakdown | None = None

    def add(self, expected: Array, actual: Array, decides: bool, inputs: Sequence[Array] = ()) -> None:
        if expected.dtype.kind != "f":
            self.integers += expected.size
            self.equal += int((expected == actual).sum())
            return
        usable = np.abs(expected) < np.float32(SATURATED)
        truth = expected[usable].astype(np.float64)
        self.signal += float(np.square(truth).sum())
        self.noise += float(np.square(truth - actual[usable]).sum())
        self.reals += truth.size
        self.masked += expected.size - truth.size
        if self.breakdown is not None:
            self.breakdown.add(expected, actual, inputs)
        if decides and (rows := self.evidence.add(expected)) is not None:
            self.like_an_input |= any(x.size == expected.size for x in inputs)
            same = rows.argmax(1) == actual.reshape(rows.shape).argmax(1)
            self.rows += same.size
            self.agreed += int(same.sum())

    def result(self, name: str, part: int | None) -> OutputAccuracy:
        seen = self.evidence
        scores = seen.is_distribution or ((seen.is_peaked or seen.is_few_logits) and not self.like_an_input)
        weakest = {} if self.breakdown is None else asdict(self.breakdown.result())
        return OutputAccuracy(
            name=name,
            part=part,
            sqnr=decibels(self.signal, self.noise) if self.reals else None,
            agreement=self.agreed / self.rows if scores else None,
            exact=self.equal / self.integers if self.integers else None,
            **{key: bounded(value) if isinstance(value, float) else value for key, value in weakest.items()},  # type: ignore[arg-type]
        )


class _OtherResultsError(DataError):
    """The number of results depends on the input, as that of a list with one for each row does."""


def measure(
    runner: Runner,
    graph: Graph,
    reference: Reference,
    feeder: Feeder,
    samples: Iterable[Feed | Reset],
    *,
    quiet: Iterable[Feed | Reset] = (),
    engine: str | None = None,
) -> Accuracy:
    """`graph` is the program's float graph. The `quiet` samples count only towards the SQNR of quiet samples."""
    fed_back, bounded_parts = {state.output for state in runner.manifest.state}, probabilities(graph)
    tallies: dict[Part, Tally] = {}
    count = 0
    for feed, parts in _compared(runner, reference, feeder, samples, engine):
        count += 1
        for (name, index), (expected, actual) in parts.items():
            if (name, index) not in tallies:
                breakdown = Breakdown(probabilities=(name, index or 0) in bounded_parts)
                tallies[name, index] = Tally(breakdown=None if name in fed_back else breakdown)
            tallies[name, index].add(expected, actual, index is None and name not in fed_back, signals(feed, graph))
    for feed, parts in _compared(runner, reference, feeder, quiet, engine) if quiet else ():
        for part, (expected, actual) in parts.items():
            if (sums := tallies[part].breakdown) is not None and expected.dtype.kind == "f":
                sums.add(expected, actual, signals(feed, graph), only_quiet=True)
    notes = [
        f"The float model gives infinity or a mask value in {name}. Those places are not scored."
        for name in dict.fromkeys(name for (name, _), tally in tallies.items() if tally.masked)
    ]
    return Accuracy(tuple(tally.result(*key) for key, tally in tallies.items()), count, tuple(notes))


def _compared(
    runner: Runner, reference: Reference, feeder: Feeder, samples: Iterable[Feed | Reset], engine: str | None
) -> Iterator[tuple[Feed, dict[Part, tuple[Array, Array]]]]:
    """The float model's results and the program's. With state, each side feeds back its own, so that drift counts."""
    manifest = runner.manifest
    passed = [state for state in manifest.state if state.kind == "argument"]
    ports = {port.name: port for port in manifest.results}
    model, count = reference(), 0
    real_state: dict[str, Tensor] = {}
    file_state: dict[str, Array] = {}
    for group in _groups(samples, 1 if manifest.state else _GROUP_SAMPLES):
        if group is RESET:
            model, real_state, file_state = reference() if manifest.buffers else model, {}, {}
            runner.reset()
            continue
        values = runner(file_inputs(manifest, group) | file_state, len(group), engine)
        actual = {name: from_file(port, values[name]) for name, port in ports.items()}
        for index, feed in enumerate(group):
            expected = _float_outputs(model, feeder, {**feed, **real_state}, count)
            if undefined := [name for name, value in expected.items() if value.isnan().any()]:
                raise DataError(
                    f"The float model gives NaN in {undefined[0]} for scored sample {count}, and integers cannot. "
                    "Fix the model, or leave such samples out."
                )
            yield feed, dict(_parts(manifest, expected, {name: array[index] for name, array in actual.items()}))
            real_state = {state.input: expected[state.output] for state in passed}
            count += 1
        file_state = {state.input: between(ports[state.output], state, values[state.output]) for state in passed}
    runner.reset()


def independent_rows(manifest: Manifest, reference: Reference, feeder: Feeder, feeds: list[Feed]) -> bool:
    """Whether a larger batch can only mean several samples: the float model agrees, or takes no larger batch."""
    batch = feeder.batch
    results = [entry for entry in manifest.outputs if not isinstance(entry, Fixed)]
    if batch is None or manifest.buffers or any(entry.shape[:1] != (batch,) for entry in results):
        return False
    names = batched({entry.label: entry.shape for entry in manifest.tensors}, batch)
    first, other = feeds[0], feeds[-1]
    second = dict(first)
    for name in names:
        if not torch.equal(first[name], other[name]) and first[name].shape == other[name].shape:
            second[name] = other[name]
        elif first[name].is_floating_point():
            second[name] = first[name].flip(-1) / 2
    model = reference()
    try:
        together = _float_outputs(model, feeder, {**first, **{n: torch.cat([first[n], second[n]]) for n in names}}, 0)
    except _OtherResultsError:
        return False
    except Error:
        return True
    alone = _float_outputs(model, feeder, second, 0)
    for name, expected in alone.items():
        tail, expected = together[name][batch:].double().nan_to_num(), expected.double().nan_to_num()
        if tail.shape != expected.shape or (tail - expected).abs().max() > 1e-2 * expected.abs().max():
            return False
    return True


def _groups(samples: Iterable[Feed | Reset], most: int) -> Iterator[list[Feed] | Reset]:
    """Runs of samples with the same shapes."""
    group: list[Feed] = []
    for sample in samples:
        if group and (
            sample is RESET
            or len(group) == most
            or len(group) * sum(tensor.numel() for tensor in sample.values()) >= _GROUP_ELEMENTS
            or any(tensor.shape != group[0][name].shape for name, tensor in sample.items())
        ):
            yield group
            group = []
        if sample is RESET:
            yield RESET
        else:
            group.append(sample)
    if group:
        yield group


def _float_outputs(model: Callable[..., Any], feeder: Feeder, feed: Feed, index: int) -> dict[str, Tensor]:
    args, kwargs = feeder.call(feed)
    try:
        with torch.no_grad():
            leaves = pytree.tree_leaves(model(*args, **kwargs))
    except Exception as error:
        raise DataError(
            f"The float model fails on sample {index}: {type(error).__name__}: {error}. Mend it or leave it out."
        ) from error
    if len(leaves) != len(feeder.signature.outputs):
        raise _OtherResultsError(
            f"The float model gives {len(leaves)} results for sample {index}, and {len(feeder.signature.outputs)} for "
            "the example. Return the same number each time, such as by stacking them."
        )
    outputs = {leaf.name: value for leaf, value in zip(feeder.signature.outputs, leaves, strict=True) if leaf.name}
    if any(value.isnan().any() for value in outputs.values()) and any(x.isinf().any() for x in feed.values()):
        raise DataError(
            f"Sample {index} holds infinity, and the float model gives NaN for it. Mend it or leave it out."
        )
    return outputs


def _parts(
    manifest: Manifest, expected: dict[str, Tensor], actual: dict[str | None, Array]
) -> Iterator[tuple[Part, tuple[Array, Array]]]:
    for entry in manifest.outputs:
        if isinstance(entry, Fixed):
            continue
        truth = array_of(expected[entry.label])
        parts = [actual[port.name] for port in ports_of(entry)]
        if isinstance(entry, Joined):
            cuts = list(accumulate(part.shape[entry.axis] for part in parts[:-1]))
            for index, (piece, part) in enumerate(zip(np.split(truth, cuts, entry.axis), parts, strict=True)):
                yield (entry.label, index), (piece, part)
        else:
            yield (entry.label, None), (truth, parts[0])

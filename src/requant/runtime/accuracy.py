"""Compare the integer program with the user's float model, sample by sample, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from requant import manifest as saved
from requant.data.arguments import batched
from requant.data.dataset import Sample
from requant.data.samples import Feeder, Model
from requant.errors import DataError, Error
from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.ir.graph import tagged
from requant.numerics.encoding import Array
from requant.ops import Clamp
from requant.recover.quiet import signals
from requant.recover.scores import probabilities
from requant.recover.tally import OutputAccuracy, Pieces, Tallies
from requant.reset import RESET, Reset
from requant.runtime.convert import array_of, between, file_inputs, from_file
from requant.runtime.runner import Runner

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


class _OtherResultsError(DataError):
    """The number of results depends on the input, as that of a list with one for each row does."""


def measure(
    runner: Runner,
    graph: Graph,
    model: Model,
    samples: Iterable[Sample],
    quiet: Sequence[Sample] = (),
    engine: str | None = None,
) -> Accuracy:
    """`graph` is the program's float graph. The `quiet` samples count only towards the SQNR of quiet samples."""
    tallies, count = Tallies({state.output for state in graph.state}, probabilities(graph)), 0
    called = set()
    # State that the program clamps has a warning of its own. Its SQNR is that of the rounding alone.
    limits = {x.output: op for x in graph.state if isinstance(op := graph.outputs[x.output].op, Clamp)}
    for feed, outputs in _compared(runner, model, samples, engine):
        count += 1
        called.add(graph.entry_called_with(feed))
        for name, pieces in outputs.items():
            if clamp := limits.get(name):
                pieces = [(expected.clip(clamp.low, clamp.high), actual) for expected, actual in pieces]
            tallies.add(name, pieces, signals(feed, graph))
    for feed, outputs in _compared(runner, model, quiet, engine) if quiet else ():
        for name, pieces in outputs.items():
            tallies.add_quiet(name, pieces, signals(feed, graph))
    notes = [
        f"The float model gives infinity or a mask value in {name}. Those places are not scored."
        for name in dict.fromkeys(name for (name, _), tally in tallies.parts.items() if tally.masked)
    ]
    if unscored := graph.entries.keys() - called:
        notes += [
            f"No scored sample calls the entry {entry}, so its accuracy is unknown." for entry in sorted(unscored)
        ]
    return Accuracy(tallies.results(), count, tuple(notes))


def _compared(
    runner: Runner, model: Model, samples: Iterable[Sample], engine: str | None
) -> Iterator[tuple[Feed, dict[str, Pieces]]]:
    """The float model's results and the program's. With state, each side feeds back its own, so that drift counts."""
    graph, views = model.graph, runner.views
    has_buffers = any(state.initial is not None for state in graph.state)
    references, count = model.references(), 0
    real_state: dict[str, Tensor] = {}
    file_state: dict[str, tuple[saved.Port, Array]] = {}
    for group in _groups(samples, 1 if graph.state else _GROUP_SAMPLES):
        if group is RESET:
            references, real_state, file_state = model.references() if has_buffers else references, {}, {}
            runner.reset()
            continue
        manifest = views[entry := graph.entry_called_with(group[0])].manifest
        passed = [state for state in manifest.state if state.kind == "argument"]
        ports = {port.name: port for port in manifest.results}
        results = {
            tagged(x.label, entry) if graph.entries else x.label: x
            for x in manifest.outputs
            if not isinstance(x, saved.Fixed)
        }
        own = [graph.untag(feed) for feed in group]
        carried = {x.input: between(was[0], x, was[1]) for x in passed if (was := file_state.get(x.input))}
        values = views[entry](file_inputs(manifest, own) | carried, len(group), engine)
        actual = {name: from_file(port, values[name]) for name, port in ports.items()}
        for index, feed in enumerate(group):
            expected = _float_outputs(references[entry], model.feeders[entry], own[index] | real_state, count)
            if undefined := [name for name, value in expected.items() if value.isnan().any()]:
                raise DataError(
                    f"The float model gives NaN in {undefined[0]} for scored sample {count}, and integers cannot. "
                    "Fix the model, or leave such samples out."
                )
            parts = {name: [actual[port.name][index] for port in saved.ports_of(x)] for name, x in results.items()}
            yield feed, {name: _pieces(x, expected[x.label], parts[name]) for name, x in results.items()}
            real_state |= {state.input: expected[str(state.output)] for state in passed}
            count += 1
        file_state |= {state.input: (ports[state.output], values[state.output]) for state in passed}
    runner.reset()


def independent_rows(manifest: saved.Manifest, model: Model, entry: str, feeds: Sequence[Feed]) -> bool:
    """Whether a larger batch can only mean several samples: the float model agrees, or takes no larger batch."""
    feeder, batch = model.feeders[entry], model.feeders[entry].batch
    results = [entry for entry in manifest.outputs if not isinstance(entry, saved.Fixed)]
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
    reference = model.references()[entry]
    doubled = {**first, **{name: torch.cat([first[name], second[name]]) for name in names}}
    try:
        together = _float_outputs(reference, feeder, doubled, 0)
    except _OtherResultsError:
        return False
    except Error:
        return True
    alone = _float_outputs(reference, feeder, second, 0)
    for name, expected in alone.items():
        tail, expected = together[name][batch:].double().nan_to_num(), expected.double().nan_to_num()
        if tail.shape != expected.shape or (tail - expected).abs().max() > 1e-2 * expected.abs().max():
            return False
    return True


def _groups(samples: Iterable[Sample], most: int) -> Iterator[list[Feed] | Reset]:
    """Runs of samples with the same shapes."""
    group: list[Feed] = []
    for sample in samples:
        if group and (
            sample is RESET
            or len(group) == most
            or len(group) * sum(tensor.numel() for tensor in sample.values()) >= _GROUP_ELEMENTS
            or _shapes(sample) != _shapes(group[0])
        ):
            yield group
            group = []
        if sample is RESET:
            yield RESET
        else:
            group.append(sample)
    if group:
        yield group


def _shapes(feed: Feed) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in feed.items()}


def _float_outputs(model: Callable[..., Any], feeder: Feeder, feed: Feed, index: int) -> dict[str, Tensor]:
    args, kwargs = feeder.call(feed)
    try:
        with torch.no_grad():
            leaves = pytree.tree_leaves(model(*args, **kwargs))
    except Exception as error:
        raise DataError(
            f"The float model fails on sample {index}: {type(error).__name__}: {error}. Correct it or leave it out."
        ) from error
    if len(leaves) != len(feeder.signature.outputs):
        raise _OtherResultsError(
            f"The float model gives {len(leaves)} results for sample {index}, and {len(feeder.signature.outputs)} for "
            "the example. Return the same number each time, such as by stacking them."
        )
    outputs = {leaf.name: leaf.real(x) for leaf, x in zip(feeder.signature.outputs, leaves, strict=True) if leaf.name}
    if any(value.isnan().any() for value in outputs.values()) and any(x.isinf().any() for x in feed.values()):
        raise DataError(
            f"Sample {index} holds infinity, and the float model gives NaN for it. Correct it or leave it out."
        )
    return outputs


def _pieces(entry: saved.Tensor | saved.Joined, expected: Tensor, actual: Sequence[Array]) -> Pieces:
    return list(zip(saved.pieces_of(entry, array_of(expected)), actual, strict=True))

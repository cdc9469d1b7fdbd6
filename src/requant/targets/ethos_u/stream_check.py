"""Run Vela's command stream against the simulator on the TOSA file that it came from."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from requant.errors import DataError
from requant.ir import Graph, Node
from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream import Interpreter, StreamError, StreamProgram
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.simulate import Simulator, UndefinedError
from requant.targets.tosa.simulate.plain import with_checked_products

_SMALL_GRAPH = 1 << 21  # Elements in all tensors. Past this, two inputs have to do.
_BINS = 1 << 16


def probe_inputs(graph: Graph, plain: Container[str], sample: Mapping[str, Array] | None = None) -> dict[str, Array]:
    """The sample, random codes and, for a small graph, random codes near the sample's and at the ends of the range.

    `plain` names the inputs that are no codes, such as indices and masks. They take the sample's values in
    another order, or 0 and 1.
    """
    random, inputs = np.random.default_rng(0), {}
    small = sum(node.type.size for node in graph.operations) <= _SMALL_GRAPH
    for name, node in graph.inputs.items():
        shape, (low, high) = node.shape, node.dtype.bounds
        if sample is not None:
            first = np.asarray(sample[name]).astype(node.dtype.numpy).reshape(shape)
        else:
            first = random.integers(0, 2, shape) if name in plain else random.integers(low // 8, high // 8, shape)
        if name in plain:
            others = [random.permutation(first.ravel()).reshape(shape) for _ in range(3)]
        else:
            nearby = np.clip(first + random.integers(low // 16, high // 16, shape), low, high)
            others = [random.integers(low, high + 1, shape), nearby, random.choice([low, high], shape)]
        inputs[name] = np.stack([first, *others[: 3 if small else 1]]).astype(node.dtype.numpy)
    return inputs


def check_stream(graph: Graph, program: StreamProgram, inputs: Mapping[str, Array]) -> int:
    """Raise a StreamError unless both give the same integers. Returns on how many of the inputs they were compared.

    An input for which TOSA defines no result, or that overflows an integer, is left out.
    """
    graph, count = with_checked_products(graph), len(next(iter(inputs.values()))) if inputs else 1
    try:
        _compare(graph, program, inputs)
        return count
    except (UndefinedError, DataError):
        compared = 0
        for index in range(count):
            with suppress(UndefinedError, DataError):
                _compare(graph, program, {name: x[index : index + 1] for name, x in inputs.items()})
                compared += 1
        if not compared:
            raise
        return compared


def _compare(graph: Graph, program: StreamProgram, inputs: Mapping[str, Array]) -> None:
    """An output may saturate and hide a fault, so the accumulators of every convolution are compared too.

    Vela cuts, orders and adds convolutions as it likes. So they are compared as histograms of their low bits:
    each of the simulator's values must be among the stream's.
    """
    unmatched = np.zeros(_BINS, np.int64)

    def tally(sums: Array, sign: int = -1) -> None:
        unmatched[:] += sign * np.bincount(sums.astype(np.uint16).ravel(), minlength=_BINS)

    layers: dict[str, Node] = {
        f"\0{node.name}": node for node in graph.operations if isinstance(node.op, tosa.Convolution)
    }
    expected: dict[str, list[Array]] = {name: [] for name in graph.outputs}
    for name, result in Simulator(replace(graph, outputs={**graph.outputs, **layers})).results(inputs):
        tally(result, 1) if name in layers else expected[name].append(result)
    found = Interpreter(program, tally)(inputs)
    for name, pieces in expected.items():
        wanted = np.concatenate(pieces)
        if wrong := np.count_nonzero(found[name].reshape(wanted.shape) != wanted):
            raise StreamError(f"The command stream differs from TOSA in {wrong:,} of {wanted.size:,} values of {name}.")
    if missing := int(unmatched.clip(0).sum()):
        raise StreamError(f"The command stream differs from TOSA in {missing:,} or more sums of its convolutions.")

"""How much each rounding adds to the output's noise, from one backward pass for each sample.

The float graph's outputs are multiplied by random signs, over their own root mean square. A rounding's error times
the gradient at its place is then, to first order, its share of the ratio of noise to signal. That ranks well, but it
underrates errors that are too large for a straight line, and sees nothing through a comparison or a step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from requant.data.dataset import Dataset, Spool
from requant.ir import Graph, Node, Op, Role
from requant.ir.evaluate import Feed, Interpreter, bound, free_sizes, round_to
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Encoding
from requant.ops import Gather, Pin, Sensor
from requant.quantize.lookups import narrow_lookups
from requant.quantize.plan import Plan
from requant.quantize.statistics import SATURATED
from requant.quantize.widths import activations, follows, returned
from requant.simplify.support.axes import channel_axis

_HELD_BYTES = 32 << 20
RETURNED = -1  # In place of an operand's position: the node's own result, as the caller gets it.


@dataclass(frozen=True)
class Sensitivity:
    """Ratios of noise to signal, by node name."""

    operands: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float))
    weights: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class _Values:
    """One sample's values. Those beyond a limit wait in a file, so that a large model takes no more memory."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._held: dict[Node, Tensor | int] = {}
        self._bytes, self._spool = 0, Spool(iter(()))

    def keep(self, node: Node, value: Tensor) -> None:
        self._bytes += value.nbytes
        # A copy of an input, which may have been made in inference mode.
        value = value.detach() if node.inputs else value.detach().clone()
        self._held[node] = value if self._bytes <= _HELD_BYTES else self._spool.keep({"value": value})

    def __getitem__(self, node: Node) -> Tensor:
        held = tensor_of(node) if node.is_constant else self._held[node]
        return cast(Feed, self._spool.load(held))["value"] if isinstance(held, int) else held.detach()


def sensitivity(
    exact: Graph,
    plan: Plan,
    quantized: Graph,
    samples: Dataset | Sequence[Feed],
    probes: int = 1,
    also: Sequence[Node] = (),
) -> Sensitivity:
    """For the encodings in `plan`, of which `quantized` is made. Its graph is `exact`, but for rounded weights.

    The noise in the values `also` counts like an output's.
    """
    found, roots = Sensitivity(), _roots(exact, also)
    coherent: dict[tuple[str, int], float] = defaultdict(float)
    planned, rounded = ({node.name: node for node in graph.nodes} for graph in (plan.graph, quantized))
    narrowed = (node.name for lookups in narrow_lookups(plan).values() for node in lookups)
    in_bytes = {name for name in narrowed if name in rounded and not isinstance(rounded[name].op, Gather)}
    generator = torch.Generator().manual_seed(0)

    def add_rounding(key: tuple[str, int], value: Tensor, encoding: Encoding, gradient: Tensor) -> None:
        value = _usable(value.detach())
        shares = round_to(value, encoding).sub_(value) * gradient
        found.operands[key] += _energy(shares)
        coherent[key] += _energy(shares.reshape(probes, -1).sum(1))

    def backward(values: _Values, gradients: dict[Node, Tensor]) -> None:
        """Each operator runs again, so autograd holds one at a time. A gradient has a leading axis of probes."""
        sizes = free_sizes(exact, {name: values[node] for name, node in exact.inputs.items() if not node.type.static})
        for node in reversed(exact.operations):
            if (gradient := gradients.pop(node, None)) is None or not gradient.numel():
                continue
            op, operands = bound(node.op, sizes) if sizes else node.op, [values[x] for x in node.inputs]
            # A Pin's rounding is the model's own, but for that of an input which the user pinned.
            own = isinstance(op, Pin) and not isinstance(node.inputs[0].op, Sensor)
            read = {} if follows(node) or own else dict(_read_as(plan, planned[node.name]))
            # Rounding the rows that are looked up is the same as rounding the whole table, and far less work.
            if isinstance(op, Gather) and (table := read.pop(0, None)):
                add_rounding((node.name, 0), values[node], table, gradient)
            if node.name in in_bytes:  # Each row's peak is 127 steps, and an error's variance a twelfth of a step's.
                found.operands[node.name, 0] += _energy(gradient * values[node].abs().amax(1, True)) / 127**2 / 12
            if op.role is Role.WEIGHTED and (twin := rounded.get(node.name)) and twin.op == node.op:
                # A weight's error is the same at every position, so those add up before they are squared.
                error = op.evaluate(operands[0], *map(tensor_of, twin.inputs[1:])) - values[node]
                shares = (gradient * error).movedim(channel_axis(node) + 1, 1)
                found.weights[node.name] += _energy(shares.reshape(*shares.shape[:2], -1).sum(2))
            wanted = [
                index for index, x in enumerate(node.inputs) if index in read or (x.is_real and not x.is_constant)
            ]
            for index, passed in _gradients(op, operands, wanted, gradient).items():
                if index in read and passed.numel():
                    add_rounding((node.name, index), operands[index], read[index], passed)
                if (operand := node.inputs[index]).inputs:
                    gradients[operand] = gradients[operand] + passed if operand in gradients else passed

    with torch.inference_mode(False), torch.no_grad():
        forward, powers = Interpreter(replace(exact, outputs={**roots, **exact.outputs})), dict.fromkeys(roots, 0.0)
        values = _Values()
        runs: Iterable[Feed] = forward.stream(samples, values.keep)
        # The outputs' power over all samples comes first. A single sample need not run twice for it.
        for outputs in (runs := list(runs)) if len(samples) == 1 else forward.stream(samples):
            powers |= {
                name: powers[name] + probes * _energy(_usable(x)) for name, x in outputs.items() if name in roots
            }
        for outputs in runs:
            heard = {name: outputs[name] for name, power in powers.items() if power and name in outputs}
            signs = [
                {name: torch.randint(2, x.shape, generator=generator) for name, x in heard.items()}
                for _ in range(probes)
            ]
            gradients = {}
            for name, x in heard.items():
                root, unit = roots[name], (x.abs() < SATURATED) / powers[name] ** 0.5
                gradients[root] = torch.stack([unit * (2 * probe[name] - 1) for probe in signs])
                if given := plan.returned.get(planned[root.name]):
                    add_rounding((root.name, RETURNED), x, given, gradients[root])
            backward(values, gradients)
            values.clear()
    # Errors that lean one way, as when many small values all round to 0, add up before they are squared.
    found.operands.update({key: max(noise, found.operands[key]) for key, noise in coherent.items()})
    return found


def _gradients(op: Op, operands: list[Tensor], wanted: list[int], gradient: Tensor) -> dict[int, Tensor]:
    """Those at the `wanted` operands. A Pin hands it on unless it clips, and what has no derivative stops it."""
    if isinstance(op, Pin):
        (low, high), slack = op.encoding.range, op.encoding.scale / 2
        return dict.fromkeys(wanted, gradient * ((operands[0] > low - slack) & (operands[0] < high + slack)))
    with torch.enable_grad(), suppress(RuntimeError):
        leaves = [operands[index].requires_grad_() for index in wanted]
        result = op.evaluate(*operands)
        each = [torch.autograd.grad(result, leaves, x, retain_graph=True, materialize_grads=True) for x in gradient]
        return {index: torch.stack(probes) for index, *probes in zip(wanted, *each, strict=True)}
    return {}


def _usable(x: Tensor) -> Tensor:
    low, high = x.detach().aminmax()
    return x if -SATURATED < low <= high < SATURATED else x.where(x.abs() < SATURATED, 0.0)


def _roots(graph: Graph, also: Sequence[Node]) -> dict[str, Node]:
    """The real outputs and their parts. If there are none, the real values from which the outputs are decided."""
    real = returned(graph) or [x for node in graph.operations if not node.is_real for x in node.inputs if x.is_real]
    return {f"root {node.name}": node for node in (*real, *also) if not node.is_constant}


def _read_as(plan: Plan, node: Node) -> Iterator[tuple[int, Encoding]]:
    """The coarser of the encodings in which each operand is made and read."""
    for index, operand in activations(node):
        if encodings := [x for x in (plan.operands.get((node, index)), plan.results.get(operand)) if x is not None]:
            yield index, min(encodings, key=lambda encoding: encoding.bits)


def _energy(x: Tensor) -> float:
    return min(float(torch.linalg.vector_norm(x.nan_to_num(0.0, 0.0, 0.0))) ** 2, SATURATED)


def noise_by_layer(exact: Graph, found: Sensitivity) -> dict[Node, float]:
    """Each layer is charged with the rounding of its weights, its constants and its result."""
    nodes = {node.name: node for node in exact.nodes}
    noises = defaultdict(float, {nodes[name]: noise for name, noise in found.weights.items()})
    for (name, index), noise in found.operands.items():
        node = nodes[name] if index == RETURNED or nodes[name].inputs[index].is_constant else nodes[name].inputs[index]
        while follows(node):
            node = next(operand for _, operand in activations(node) if not operand.is_constant)
        noises[node] += noise
    return {node: noise for node, noise in noises.items() if noise}

"""How much each rounding adds to the output's noise, from one backward pass for each sample.

The float graph's outputs are multiplied by random signs, over their own root mean square. A rounding's error times
the gradient at its place is then, to first order, its share of the ratio of noise to signal. That ranks well, but it
underrates errors that are too large for a straight line, and sees nothing through a comparison or a step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from requant.data.dataset import Sample
from requant.ir import Graph, Node, Op, Role
from requant.ir.evaluate import Interpreter, round_to
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Encoding
from requant.ops import ChannelAffine, Conv, Gather, Opaque, Pin
from requant.quantize.materialize import materialize
from requant.quantize.plan import Plan
from requant.quantize.statistics import SATURATED
from requant.quantize.widths import activations, follows, returned

RETURNED = -1  # In place of an operand's position: the node's own result, as the caller gets it.


@dataclass(frozen=True)
class Sensitivity:
    """Ratios of noise to signal, by node name."""

    operands: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float))
    weights: dict[str, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(frozen=True, eq=False)
class _Tap(Op):
    call: Callable[..., Tensor]

    def evaluate(self, *operands: Tensor) -> Tensor:
        return self.call(*operands)


def sensitivity(exact: Graph, plan: Plan, samples: Iterable[Sample], probes: int = 1) -> Sensitivity:
    """For the encodings in `plan`. Its graph is `exact`, with weights that may have been rounded since."""
    found = Sensitivity()
    roots = _roots(exact)
    leaves: list[Tensor] = []
    coherent: dict[tuple[str, int], float] = defaultdict(float)
    powers = dict.fromkeys(roots, 0.0)
    with torch.no_grad():
        for outputs in Interpreter(replace(exact, outputs={**roots, **exact.outputs})).stream(samples):
            powers = {name: power + probes * _energy(_usable(outputs[name])) for name, power in powers.items()}
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad():
        tapped = Interpreter(_tapped(exact, roots, plan, found, coherent, leaves))
        for outputs in tapped.stream(samples, lambda node, value: None if node.inputs else value.detach().clone()):
            for _ in range(probes):
                terms = [
                    (_usable(x) * (torch.randint(2, x.shape, generator=generator) * 2 - 1)).sum() / power**0.5
                    for name, power in powers.items()
                    if power and (x := outputs[name]).requires_grad
                ]
                if terms:
                    torch.autograd.grad(torch.stack(terms).sum(), leaves, retain_graph=True, allow_unused=True)
            leaves.clear()
    # Errors that lean one way, as when many small values all round to 0, add up before they are squared.
    found.operands.update({key: max(noise, found.operands[key]) for key, noise in coherent.items()})
    return found


def _usable(x: Tensor) -> Tensor:
    low, high = x.detach().aminmax()
    return x if -SATURATED < low <= high < SATURATED else x.where(x.abs() < SATURATED, 0.0)


def _roots(graph: Graph) -> dict[str, Node]:
    """The real outputs and their parts. If there are none, the real values from which the outputs are decided."""
    real = returned(graph) or [x for node in graph.operations if not node.is_real for x in node.inputs if x.is_real]
    return {f"root {node.name}": node for node in real if not node.is_constant}


def _tapped(
    exact: Graph,
    roots: dict[str, Node],
    plan: Plan,
    found: Sensitivity,
    coherent: dict[tuple[str, int], float],
    leaves: list[Tensor],
) -> Graph:
    """`exact` with a tap wherever a value is rounded. Each adds to `found` as the gradient passes it."""
    planned = {node.name: node for node in plan.graph.nodes}
    quantized = {node.name: node for node in materialize(plan).nodes}

    def watched(x: Tensor, hook: Callable[[Tensor], None]) -> Tensor:
        if not x.requires_grad:
            leaves.append(x := x.detach().clone().requires_grad_())
        (view := x.view_as(x)).register_hook(hook)  # type: ignore[no-untyped-call]
        return view

    def rounding(key: tuple[str, int], encoding: Encoding) -> _Tap:
        def call(x: Tensor) -> Tensor:
            def add(gradient: Tensor) -> None:
                value = _usable(x.detach())
                shares = round_to(value, encoding).sub_(value).mul_(gradient)
                found.operands[key] += _energy(shares)
                coherent[key] += _energy(shares.sum())

            return watched(x, add)

        return _Tap(call)

    def weights(node: Node) -> _Tap:
        rounded = [tensor_of(constant) for constant in quantized[node.name].inputs[1:]]

        def call(y: Tensor, x: Tensor) -> Tensor:
            given, expected = x.detach(), y.detach()

            def add(gradient: Tensor) -> None:
                # A weight's error is the same at every position, so those add up before they are squared.
                error = node.op.evaluate(given, *rounded) - expected
                shares = (gradient * error).movedim(_channel_axis(node), 0)
                found.weights[node.name] += _energy(shares.reshape(len(shares), -1).sum(1))

            return watched(y, add)

        return _Tap(call)

    made: dict[Node, Node] = {}
    nodes: list[Node] = []

    def emit(node: Node, op: Op, *inputs: Node) -> Node:
        nodes.append(replace(node, op=op, inputs=inputs))
        return nodes[-1]

    for node in exact.nodes:
        inputs = [made[operand] for operand in node.inputs]
        read = dict(_read_as(plan, planned[node.name]) if node.inputs and not follows(node) else ())
        # Rounding the rows that are looked up is the same as rounding the whole table, and far less work.
        table = read.pop(0, None) if isinstance(node.op, Gather) else None
        for index, encoding in read.items():
            inputs[index] = emit(node.inputs[index], rounding((node.name, index), encoding), inputs[index])
        if table is not None:
            result = emit(node, rounding((node.name, 0), table), emit(node, node.op, *inputs))
        elif isinstance(node.op, Opaque | Pin):  # Neither has a gradient of any use.
            result = emit(node, node.op, *(emit(x, _Tap(Tensor.detach), x) for x in inputs))
            if isinstance(node.op, Pin):
                result = emit(node, _Tap(lambda y, x: x + (y - x).detach()), result, inputs[0])
        else:
            result = emit(node, node.op, *inputs)
        if node.op.role is Role.WEIGHTED and node.name in quantized and quantized[node.name].op == node.op:
            result = emit(node, weights(node), result, inputs[0])
        made[node] = result

    outputs = {}
    for name, node in roots.items():
        given = plan.returned.get(planned[node.name])
        outputs[name] = emit(node, rounding((node.name, RETURNED), given), made[node]) if given else made[node]
    outputs |= {name: made[node] for name, node in exact.outputs.items()}
    return Graph(
        exact.stage, tuple(nodes), {name: made[node] for name, node in exact.inputs.items()}, outputs, exact.state
    )


def _read_as(plan: Plan, node: Node) -> Iterator[tuple[int, Encoding]]:
    """The coarser of the encodings in which each operand is made and read."""
    for index, operand in activations(node):
        if encodings := [x for x in (plan.operands.get((node, index)), plan.results.get(operand)) if x is not None]:
            yield index, min(encodings, key=lambda encoding: encoding.bits)


def _channel_axis(node: Node) -> int:
    return node.op.axis if isinstance(node.op, ChannelAffine) else 1 if isinstance(node.op, Conv) else -1


def _energy(x: Tensor) -> float:
    return min(float(torch.linalg.vector_norm(x.nan_to_num(0.0, 0.0, 0.0))) ** 2, SATURATED)


def limiting(exact: Graph, found: Sensitivity, count: int = 3) -> list[tuple[str, float]]:
    """The places whose rounding adds the most noise, with their shares of it."""
    nodes = {node.name: node for node in exact.nodes}
    places: dict[str, float] = defaultdict(float)

    def charge(node: Node, noise: float) -> None:
        while follows(node):
            node = next(operand for _, operand in activations(node) if not operand.is_constant)
        places[node.source.module or (f"{node.name} in forward" if node.inputs else f"argument {node.name}")] += noise

    for name, noise in found.weights.items():
        charge(nodes[name], noise)
    for (name, index), noise in found.operands.items():
        source = nodes[name] if index == RETURNED else nodes[name].inputs[index]
        charge(nodes[name] if source.is_constant else source, noise)
    worst = sorted(places.items(), key=lambda place: -place[1])[:count]
    return [(place, noise / sum(places.values())) for place, noise in worst if noise]

"""Apply cuts, and from the input on fit each layer that they reach: from the cut graph's operand to the uncut result.

So a layer also makes up for the errors before it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from requant.errors import Error
from requant.ir import Builder, Graph, Node, Op, rewrite
from requant.ir.evaluate import Feed
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Array
from requant.ops import Add, Conv, Linear, Softmax, Window
from requant.progress import bar
from requant.prune.cuts import DENSE, Cuts, Form, LayerCut, is_dense, refittable
from requant.prune.regression import Regression, Rows, kept_weights, low_rank, sparse
from requant.prune.strides import Grids, strided
from requant.prune.teacher import ROWS_PER_INPUT, Teacher
from requant.prune.units import Units
from requant.recover.rows import extent, rows_of
from requant.simplify.support.axes import channel_axis
from requant.train.network import Network, Use, size_of

_FEWEST_ROWS = 1 << 14  # Where the samples have as many.
_SPARSE_ALREADY = 0.4  # A layer that came with this share of zeros keeps them.


@dataclass(frozen=True)
class Weights:
    """A low rank has two factors, as [outputs, rank] and [rank, inputs]. Other forms have one."""

    factors: tuple[Tensor, ...]
    bias: Tensor


@dataclass(frozen=True)
class Student:
    """A graph with the channels and strides of some cuts, and how its values lie within the uncut graph's."""

    graph: Graph
    forms: Mapping[str, Form]
    kept: Mapping[str, tuple[int, Array]]
    grids: Mapping[str, Grids]

    @classmethod
    def of(cls, units: Units, cuts: Cuts) -> Student:
        nodes, removed = {node.name: node for node in units.graph.operations}, set[int]()
        dense = {layer.name for layer in refittable(units.graph) if is_dense(layer)}
        for name, cut in cuts.items():
            gone = units.made_by(nodes[name], cut.channels) if name in dense and cut.removed else set()
            wrong_form = cut.form != DENSE and (name not in dense or (cut.zeros and cut.rank))
            if name not in nodes or gone is None or wrong_form or (cut.removed and not gone):
                raise _misfit(f"cut of {name!r} does")
            if cut.stride and not hasattr(nodes[name].op, "window"):
                raise _misfit(f"stride of {name!r} does")
            removed |= gone
        if any(not len(indices) for _, indices in units.kept(removed).values()):
            raise _misfit("removed channels do")
        if (made := strided(units.without(removed), {k: x.stride for k, x in cuts.items() if x.stride})) is None:
            raise _misfit("strides do")
        forms = {name: cut.form for name, cut in cuts.items() if cut.form != DENSE}
        return cls(made[0], forms, {node.name: x for node, x in units.kept(removed).items()}, made[1])

    def changes(self, uncut: Graph) -> Iterator[LayerCut]:
        def sizes(node: Node) -> dict[str, object]:
            stride = {"stride": node.op.window.stride} if hasattr(node.op, "window") else {}
            if isinstance(node.op, Conv | Linear):
                return {
                    "inputs": node.inputs[0].shape[channel_axis(node)],
                    "outputs": len(node.inputs[1].data),
                    **stride,
                }
            return (
                {"heads": node.shape[self.kept[node.name][0]]}
                if isinstance(node.op, Softmax) and node.name in self.kept
                else stride
            )

        before = {node.name: sizes(node) for node in uncut.operations}
        for node in (node for node in self.graph.operations if node.name in before):
            pairs = {key: (old, new) for key, new in sizes(node).items() if (old := before[node.name][key]) != new}
            if pairs or node.name in self.forms:
                form = dict(self.forms.get(node.name, DENSE))
                yield LayerCut.model_validate({"node": node.name, "module": node.source.module, **pairs, **form})

    def sketch(self) -> Graph:
        """It has the cuts' shapes and zeros, and so their cost, without the work of a fit."""
        generator, weights = torch.Generator().manual_seed(0), {}
        for layer in (node for node in self.graph.operations if node.name in self.forms):
            form, matrix, bias = (
                self.forms[layer.name],
                tensor_of(layer.inputs[1]).flatten(1),
                tensor_of(layer.inputs[2]),
            )
            if rank := _rank(form, matrix):
                mixing = torch.randn(len(matrix), rank, generator=generator) / rank**0.5
                weights[layer.name] = Weights((mixing, matrix[:rank]), bias)
            else:
                sizes = matrix.abs() / matrix.norm(dim=1, keepdim=True).clamp(min=1e-30)
                weights[layer.name] = Weights((matrix * kept_weights(form, taps(layer), sizes),), bias)
        return _written(self.graph, weights)

    def refitted(self, teacher: Teacher, batches: int | None = None, description: str | None = None) -> Graph:
        """On the teacher's first fitting batches."""
        uncut, layers = {node.name: node for node in teacher.graph.operations}, {x.name for x in teacher.layers}
        fitting = teacher.fitting[:batches]
        feeds, total = [*fitting, *teacher.checking], sum(map(size_of, fitting))
        theirs, ours = (_Walk(x, feeds, teacher.device) for x in (teacher.graph, self.graph))
        reached: set[Node] = set()
        for node in self.graph.operations:
            changed = node.name in self.forms or self.grids.get(node.name)
            if changed or not reached.isdisjoint(node.inputs) or (is_dense(node) and node.inputs[0].name in self.kept):
                reached.add(node)
        fitted = {}
        for layer in bar([x for x in self.graph.operations if x in reached and x.name in layers], description):
            ours.run(layer, inclusive=False)
            theirs.run(uncut[layer.name], inclusive=True)
            regression, others, added = (
                Regression(teacher.unseen[layer.name]),
                list[Rows](),
                _added_to(self.graph, layer),
            )
            for index, (own, given) in enumerate(zip(ours.values, theirs.values, strict=True)):
                result = ours.network.compute(layer, own, ours.batches[index])
                missing = (expected := self._seen_as(layer, given[uncut[layer.name]], result)) - result
                if added is not None and added in own and (twin := uncut.get(added.name)) in given:
                    missing += self._seen_as(added, given[twin], own[added]) - own[added]
                weights = None if self.grids.get(layer.name) else teacher.row_weights(feeds[index]).get(layer.name)
                add = regression.add if index < len(fitting) else others.append
                add(rows_for(layer, own[layer.inputs[0]], weights, total, missing, expected))
            if not regression.usable:
                continue
            fitted[layer.name] = new = _fitted(layer, regression, others, self.forms.get(layer.name, DENSE))
            whole = new.factors[0] @ new.factors[1] if new.factors[1:] else new.factors[0]
            ours.weights |= {(layer.name, 1): whole.reshape(layer.inputs[1].shape), (layer.name, 2): new.bias}
        return _written(self.graph, fitted)

    def _seen_as(self, node: Node, uncut: Tensor, like: Tensor) -> Tensor:
        """The channels and positions of an uncut value that the node still has."""
        if node.name in self.kept:
            axis, indices = self.kept[node.name]
            uncut = uncut.index_select(axis + 1, torch.from_numpy(indices).to(uncut.device))
        for axis, grid in self.grids.get(node.name, {}).items():
            uncut = grid.sample(uncut, axis + 1, like.shape[axis + 1])
        return uncut


class _Walk:
    """Runs a graph on all batches, a stretch at a time. It holds only the values that are still to be read."""

    def __init__(self, graph: Graph, batches: Sequence[Feed], device: torch.device) -> None:
        self.network, self.batches = Network(graph, device), batches
        self.values: list[dict[Node, Tensor]] = [{} for _ in batches]
        self.weights: dict[Use, Tensor] = {}
        self._graph, self._steps, self._done = graph, [node for node in graph.nodes if not node.is_constant], 0

    def run(self, to: Node, *, inclusive: bool) -> None:
        steps = self._steps[self._done : self._steps.index(to) + inclusive]
        self._done += len(steps)
        for values, batch in zip(self.values, self.batches, strict=True):
            for node in steps:
                values[node] = self.network.compute(node, values, batch, self.weights)
                for operand in (x for x in node.inputs if self._graph.readers[x][-1] is node):
                    values.pop(operand, None)


def as_one_batch(op: Op, samples: Tensor) -> Tensor:
    """A convolution takes one axis of samples. A linear layer takes any number, and may have had none."""
    return samples.flatten(0, 1) if isinstance(op, Conv) else samples


def taps(layer: Node) -> int:
    return int(layer.inputs[1].data[0, 0].size)


def rows_for(layer: Node, x: Tensor, weights: Tensor | None, total: int, *results: Tensor) -> Rows:
    """From one batch among `total` samples. For a fit, `results` are what is missing and what is expected."""
    groups, inputs = extent(layer)
    most = -(-max(ROWS_PER_INPUT * inputs, _FEWEST_ROWS) // total) * len(x)

    def rows(op: Conv | Linear, batch: Tensor) -> Tensor:
        """The same seed picks the same places."""
        return rows_of(op, as_one_batch(op, batch), most, torch.Generator().manual_seed(0))

    assert isinstance(layer.op, Conv | Linear)
    given, axis = rows(layer.op, x), channel_axis(layer) + 1
    outputs = [rows(Linear(), y.movedim(axis, -1)).reshape(len(given), groups, -1) for y in results]
    missing, expected = outputs or (given[..., :0],) * 2
    return Rows(given, missing, expected, None if weights is None else rows(Linear(), weights[..., None]).flatten())


def in_form(matrix: Tensor, hessian: Tensor, form: Form, layer: Node) -> tuple[Tensor, ...]:
    """The factors that come nearest to a dense layer's [outputs, inputs]."""
    if rank := _rank(form, matrix):
        return low_rank(matrix, hessian, rank)
    return (sparse(matrix, hessian, partial(kept_weights, form, taps(layer))),)


def _fitted(layer: Node, regression: Regression, others: Sequence[Rows], form: Form) -> Weights:
    """The regression is of what the layer's present weights miss. So its damping draws towards those."""
    change, missing = regression.solve(others)
    old, bias = tensor_of(layer.inputs[1]).to(change).reshape(change.shape), tensor_of(layer.inputs[2]).to(change)
    factors: tuple[Tensor, ...] = ((old + change).flatten(0, 1),)
    if form == DENSE and is_dense(layer) and (zeros := old[0] == 0).float().mean() >= _SPARSE_ALREADY:
        factors = (sparse(factors[0], regression.hessian[0], lambda *_: ~zeros),)
    elif form != DENSE:
        factors = in_form(factors[0], regression.hessian[0], form, layer)
    gains = regression.gains(new := (factors[0] @ factors[1] if factors[1:] else factors[0]).reshape(old.shape))
    shift = missing + ((old - gains[..., None] * new) @ regression.mean[..., None])[..., 0]
    return Weights((gains.reshape(-1, 1) * factors[0], *factors[1:]), bias + shift.flatten())


def _rank(form: Form, matrix: Tensor) -> int | None:
    return form.rank and min(form.rank, *matrix.shape)


def _added_to(graph: Graph, layer: Node) -> Node | None:
    """The residual connection that alone takes a layer's result. The layer can make up for its error too."""
    if graph.uses(layer) != 1 or not graph.readers[layer] or not isinstance((add := graph.readers[layer][0]).op, Add):
        return None
    return next((x for x in add.inputs if x is not layer and x.shape == layer.shape), None)


def _written(graph: Graph, weights: Mapping[str, Weights]) -> Graph:
    def write(builder: Builder, node: Node) -> Node | None:
        if (new := weights.get(node.name)) is None:
            return None

        def constant(values: Tensor, *shape: int) -> Node:
            return builder.constant(values.reshape(len(values), *shape).contiguous().cpu().numpy())

        x, op, shape = node.inputs[0], node.op, node.inputs[1].data.shape[1:]
        if new.factors[1:]:
            x = builder.add(op, x, constant(new.factors[1], *shape), constant(torch.zeros(len(new.factors[1]))))
            op = replace(op, window=Window((1, 1))) if isinstance(op, Conv) else op
            shape = (-1, *[1] * (len(shape) - 1))
        return builder.add(op, x, constant(new.factors[0], *shape), constant(new.bias))

    return rewrite(graph, write)


def _misfit(what: str) -> Error:
    return Error(f'The recipe\'s {what} not fit this model. Correct its "cuts", or compile without recipe=.')

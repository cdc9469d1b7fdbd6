"""The places where a graph can be cut, each with its options and the error that each is expected to add.

An option is solved on the uncut graph's Hessians. Its error is then found to first order on other samples, by the
gradients of random projections of the outputs. The errors of different places are taken to add up.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from requant.ir import Node, Op
from requant.ir.graph import tensor_of
from requant.progress import bar
from requant.prune.cuts import DENSE, Form, is_dense
from requant.prune.refit import as_one_batch, in_form, rows_for, taps
from requant.prune.regression import Elimination, Regression, eliminate
from requant.prune.teacher import Teacher
from requant.prune.units import Group, Units
from requant.recover.work import elements
from requant.simplify.support.axes import channel_axis
from requant.train.network import Network, size_of

_FEWEST_PROBES, _MOST_PROBES, _PROBED_ELEMENTS = 64, 512, 1 << 28
_EIGHTHS = range(7, 0, -1)
_MULTIPLE, _WIDE = 8, 128  # Cycles fall in steps of 8 channels. Wide layers go by twice that.


@dataclass(frozen=True)
class Option:
    error: float = 0.0
    removed: tuple[int, ...] = ()  # Units.
    form: Form = DENSE


@dataclass(frozen=True, eq=False)
class Site:
    """A group of units, or one layer's weights. The first option changes nothing."""

    place: Group | Node
    options: tuple[Option, ...]


def sizes_of(units: Units, group: Group) -> list[int]:
    """The numbers of units that are worth keeping, the most first."""
    total = len(group.units)
    width = min(int(np.sum(units.channels[x].units == group.units[0])) for x in group.nodes if is_dense(x))
    step = max(_MULTIPLE * (1 + (total * width >= _WIDE)) // width, 1) if total * width > _MULTIPLE else 1
    sizes = {(total - 1) // step * step, *(round(total * eighths / 8 / step) * step for eighths in _EIGHTHS)}
    return sorted((size for size in sizes if 0 < size < total), reverse=True)


def survey(units: Units, teacher: Teacher, forms: Mapping[Node, Sequence[Form]]) -> list[Site]:
    """`forms` are those that are worth trying in each layer."""
    layers = list(dict.fromkeys([*(x for group in units.groups for x in group.readers), *forms]))
    if not layers:
        return []
    moments, probes = _moments(teacher, layers), _Probes(teacher, layers)
    places: list[Group | Node] = [*units.groups, *forms]
    sites = []
    for place in bar(places, "Weighing the cuts"):
        if not all(moments[x].usable for x in (place.readers if isinstance(place, Group) else [place])):
            continue
        if isinstance(place, Group):
            unseen = max(moments[x].unseen for x in place.readers)
            options = _with_unseen(list(_removals(units, place, moments, probes)), unseen)
        else:
            options = [_reformed(place, form, moments[place], probes) for form in forms[place]]
        sites.append(Site(place, (Option(), *options)))
    return sites


class _Probes:
    def __init__(self, teacher: Teacher, layers: Sequence[Node]) -> None:
        held = sum(map(elements, {x for layer in layers for x in (layer, layer.inputs[0])}))
        wanted = min(max(_PROBED_ELEMENTS // held, _FEWEST_PROBES), _MOST_PROBES)
        each = -(-wanted // sum(map(size_of, teacher.judging)))  # Probes for one sample.
        self._found: list[dict[Node, tuple[Tensor, Tensor]]] = []
        for seed, batch in enumerate(teacher.judging):
            self._found.append(teacher.gradients(batch, layers, seed, each))
            if (wanted := wanted - each * size_of(batch)) <= 0:
                break

    def importance(self, layer: Node) -> Tensor:
        """Of each output channel."""
        gradients = (found[layer][1].movedim(channel_axis(layer) + 2, -1).flatten(0, -2) for found in self._found)
        return torch.stack([x.square().sum(0) for x in gradients]).sum(0)

    def projected(self, layer: Node, matrix: Tensor, moments: Regression) -> Tensor:
        """For each probe, the effect of these weights in place of the layer's, with the bias corrected."""
        change = matrix - _matrix(layer, matrix)
        weight, bias = change.reshape(layer.inputs[1].data.shape), -change @ moments.mean[0]
        effects = []
        for x, gradients in (found[layer] for found in self._found):
            changed = layer.op.evaluate(as_one_batch(layer.op, x), weight, bias).reshape(gradients.shape[1:])
            effects.append((changed * gradients).flatten(2).sum(2).flatten())
        return torch.cat(effects)


def _moments(teacher: Teacher, layers: Sequence[Node]) -> dict[Node, Regression]:
    """Layers that read alike share theirs. Half of the samples do for ranking."""
    shared: dict[tuple[Node, Op], Regression] = {}
    moments = {
        layer: shared.setdefault((layer.inputs[0], layer.op), Regression(teacher.unseen[layer.name]))
        for layer in layers
    }
    network, batches = Network(teacher.graph, teacher.device), teacher.fitting[::2]
    total = sum(map(size_of, batches))
    for batch in bar(batches, "Measuring the layers"):
        values, weights = network(batch), teacher.row_weights(batch)
        for regression, layer in {regression: layer for layer, regression in moments.items()}.items():
            regression.add(rows_for(layer, values[layer.inputs[0]], weights.get(layer.name), total))
    return moments


def _removals(units: Units, group: Group, moments: Mapping[Node, Regression], probes: _Probes) -> Iterator[Option]:
    readers = {}
    for layer in group.readers:
        hessian, held = moments[layer].hessian[0], units.channels[layer.inputs[0]].units
        channels = torch.from_numpy(np.stack([np.flatnonzero(held == unit) for unit in group.units]))
        columns = (channels[..., None] * taps(layer) + torch.arange(taps(layer))).flatten(1).to(hessian.device)
        readers[layer] = Elimination(_matrix(layer, hessian), hessian, columns, probes.importance(layer))
    for gone in eliminate(list(readers.values()), len(group.units), sizes_of(units, group)):
        effects = [probes.projected(layer, left.weights, moments[layer]) for layer, left in readers.items()]
        yield Option(_mean_square(torch.stack(effects).sum(0)), tuple(group.units[gone].tolist()))


def _with_unseen(options: Sequence[Option], share: float) -> list[Option]:
    """A unit that is silent on all samples may answer to others. So each counts for a share of an average one."""
    errors = list(accumulate((option.error for option in options), max))
    each = share * errors[-1] / len(options[-1].removed)
    return [Option(error + each * len(x.removed), x.removed) for error, x in zip(errors, options, strict=True)]


def _reformed(layer: Node, form: Form, moments: Regression, probes: _Probes) -> Option:
    first, *second = in_form(_matrix(layer, moments.mean), moments.hessian[0], form, layer)
    return Option(_mean_square(probes.projected(layer, first @ second[0] if second else first, moments)), form=form)


def _matrix(layer: Node, like: Tensor) -> Tensor:
    return tensor_of(layer.inputs[1]).flatten(1).to(like)


def _mean_square(effects: Tensor) -> float:
    return float(effects.square().mean().nan_to_num(1e6, 1e6))

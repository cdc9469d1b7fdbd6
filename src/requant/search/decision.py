"""A recipe with the graphs that it leads to, and the ways to one that need no search."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from requant.codegen.checks import refuse, unsupported
from requant.data.dataset import Dataset
from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.options import Effort
from requant.precision import Precision
from requant.prune.cuts import LayerCut
from requant.quantize.plan import Calibrated, Precisions
from requant.recover.evaluator import Evaluator
from requant.recover.improve import equalize_ranges, round_weights
from requant.recover.splits import Splits
from requant.recover.work import to_score, weight_count
from requant.search.layers import NARROW, ChosenPrecisions, EqualizingPrecisions, Layers
from requant.search.recipe import NamedPrecisions, Recipe, idle, written

_EVALUATED = {"normal": 32, "thorough": 128}  # Samples.
_CANDIDATE_SHARE = 1 / 8  # Of the frames on which a program is scored, since many candidates are.
_REFITTED_WEIGHTS = 1 << 22  # Up to this many are rounded again on all the samples, once the techniques are chosen.


@dataclass(frozen=True)
class Decision:
    recipe: Recipe
    precisions: Precisions
    exact: Calibrated  # After the techniques that change ranges.
    rounded: Calibrated  # After those that choose the weights' codes too.
    notes: tuple[str, ...] = ()
    cuts: tuple[LayerCut, ...] = ()  # What the recipe's cuts did to each layer.

    @classmethod
    def of(
        cls,
        layers: Layers,
        chosen: Precisions,
        exact: Calibrated,
        rounded: Calibrated,
        wide: tuple[str, ...] | None = None,
    ) -> Decision:
        """What was `chosen` is read back from the recipe, so that a search and its replay cannot differ."""
        entries = {} if chosen is layers else written(layers.open(exact.graph), chosen.of(exact.graph))
        recipe = Recipe(
            options=layers.options.saved(), techniques=rounded.applied, precisions=entries, balanced_wide=wide
        )
        return cls(recipe, layers if chosen is layers else NamedPrecisions(layers, entries), exact, rounded)


def evaluated(graph: Graph, effort: Effort) -> int:
    """On how many samples a candidate is scored."""
    return to_score(graph, _EVALUATED[effort], _CANDIDATE_SHARE)


def decide(calibrated: Calibrated, layers: Layers, splits: Splits, recipe: Recipe | None) -> Decision:
    """For precisions that the options or the recipe give."""
    if layers.options.effort == "fast" or splits.calibration is None:
        named = recipe and recipe.precisions and layers.options.precision == "auto"
        chosen = _named(layers, recipe, calibrated.graph) if recipe and named else layers
        left_out = ", ".join(recipe.techniques) if recipe else ""
        notes = (f'effort="fast" leaves out the recipe\'s {left_out}.',) * bool(left_out)
        return replace(Decision.of(layers, chosen, calibrated, calibrated), notes=notes)
    if recipe is not None and layers.options.searches:
        return _replayed(calibrated, layers, splits.calibration, recipe)
    improve = partial(_improved, calibrated, layers, splits, recipe)
    return Decision.of(layers, layers, *layers.once(_improved, calibrated, improve))


def _improved(
    calibrated: Calibrated, layers: Layers, splits: Splits, recipe: Recipe | None
) -> tuple[Calibrated, Calibrated]:
    """Equalized, and then with its weights rounded too."""
    scheme, effort, samples = layers.target.scheme, layers.options.effort, splits.calibration
    assert samples is not None
    kept, held = samples.split() or (samples, samples)
    only = None if recipe is None else recipe.techniques
    most = evaluated(calibrated.graph, effort)
    evaluator = None if recipe else Evaluator(calibrated.graph, held, scheme, most, splits.quiet)
    exact = equalize_ranges(calibrated, layers, scheme, samples, evaluator, only=only, effort=effort)
    refits = effort == "thorough" or sum(map(weight_count, calibrated.graph.operations)) <= _REFITTED_WEIGHTS
    if evaluator is not None or not refits:
        rounded = round_weights(exact, layers, scheme, kept, evaluator, only=only, effort=effort)
        only = rounded.applied
    if refits:
        rounded = round_weights(exact, layers, scheme, samples, None, only=only, effort=effort)
    return exact, rounded


def _replayed(calibrated: Calibrated, layers: Layers, samples: Dataset, recipe: Recipe) -> Decision:
    chosen, rough = _named(layers, recipe, calibrated.graph), EqualizingPrecisions(layers, recipe.balanced_wide)
    scheme, effort = layers.target.scheme, layers.options.effort
    equalize = partial(equalize_ranges, calibrated, rough, scheme, samples, None, only=recipe.techniques, effort=effort)
    exact = layers.once(_replayed, calibrated, equalize)
    rounded = Roundings(exact, layers, samples, techniques=recipe.techniques).under(chosen)
    unused = idle(layers.open(exact.graph), recipe.precisions)
    notes = tuple(f"The recipe's entry {name!r} names no layer whose precision is open." for name in unused)
    return replace(Decision.of(layers, chosen, exact, rounded, recipe.balanced_wide), notes=notes)


def _named(layers: Layers, recipe: Recipe, graph: Graph) -> Precisions:
    precisions, chosen = NamedPrecisions(layers, recipe.precisions), set(layers.open(graph))
    lacking = unsupported(graph, precisions.of(graph), layers.target)
    refuse({node: f"{why}, as the recipe asks" for node, why in lacking.items() if node in chosen}, layers.target)
    return precisions


@dataclass
class Roundings:
    """Weights rounded once for each width, from which any mix of widths is put together.

    That is sound because each layer is fitted to its float inputs, whatever the other layers' precisions are.
    With no `techniques`, the evaluator chooses them at the first width that is asked for.
    """

    exact: Calibrated
    layers: Layers
    calibration: Dataset
    evaluator: Evaluator | None = None
    techniques: Sequence[str] | None = None
    _by_width: dict[int, dict[str, Node]] = field(default_factory=dict)

    def at(self, bits: int) -> dict[str, Node]:
        """The nodes, by name, of the graph in which every open layer has weights of this width."""
        if bits not in self._by_width:
            layers, scheme, effort = self.layers, self.layers.target.scheme, self.layers.options.effort
            # Beside 16-bit activations a bias has the least room, and the evaluator sees the weights' error alone.
            wide = {node.name: layers.widened(node) or NARROW for node in layers.open(self.exact.graph)}
            of = ChosenPrecisions(layers, {name: Precision(x.activations or 8, bits) for name, x in wide.items()})
            only = None if self.techniques is None else tuple(self.techniques)
            fit = partial(
                round_weights, self.exact, of, scheme, self.calibration, self.evaluator, only=only, effort=effort
            )
            rounded = layers.once((round_weights, bits, only), self.exact, fit)
            self.techniques = rounded.applied
            self._by_width[bits] = {node.name: node for node in rounded.graph.operations}
        return self._by_width[bits]

    def under(self, precisions: Precisions) -> Calibrated:
        given = precisions.of(self.exact.graph)
        widths = {node.name: given[node].weights for node in self.exact.graph.operations}
        settled = widths.keys() - {node.name for node in self.layers.open(self.exact.graph)}

        def take_rounded(builder: Builder, node: Node) -> Node | None:
            if node.op.role is not Role.WEIGHTED or (bits := widths[node.name]) is None or bits > 8:
                return None
            source = self.at(next(iter(self._by_width), 8) if node.name in settled else bits)
            return builder.add(node.op, node.inputs[0], *map(builder.copy, source[node.name].inputs[1:]))

        graph: Graph = rewrite(self.exact.graph, take_rounded)
        return replace(self.exact, graph=graph, applied=tuple(self.techniques or self.exact.applied))

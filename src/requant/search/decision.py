"""A recipe with the graphs that it leads to, and the ways to one that need no search."""

from __future__ import annotations

from dataclasses import dataclass, replace

from requant.codegen.checks import refuse, unsupported
from requant.data.dataset import Dataset
from requant.ir import Graph
from requant.quantize.calibrated import Calibrated, Precisions
from requant.recover.evaluator import Evaluator
from requant.recover.improve import equalize_ranges, round_weights
from requant.recover.splits import Splits
from requant.recover.work import weight_count
from requant.search.equalization import EqualizingPrecisions
from requant.search.layers import Layers
from requant.search.names import NamedPrecisions, idle, written
from requant.search.recipe import Recipe
from requant.search.rounded import Roundings

EVALUATED = {"normal": 32, "thorough": 128}  # Samples.
_REFITTED_WEIGHTS = 1 << 22  # Up to this many are rounded again on all the samples, once the techniques are chosen.


@dataclass(frozen=True)
class Decision:
    recipe: Recipe
    precisions: Precisions
    exact: Calibrated  # After the techniques that change ranges.
    rounded: Calibrated  # After those that choose the weights' codes too.
    notes: tuple[str, ...] = ()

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

    scheme, effort, samples = layers.target.scheme, layers.options.effort, splits.calibration
    kept, held = samples.split() or (samples, samples)
    only = None if recipe is None else recipe.techniques
    evaluator = None if recipe else Evaluator(calibrated.graph, held, scheme, EVALUATED[effort], splits.quiet)
    exact = equalize_ranges(calibrated, layers, scheme, samples, evaluator, only=only, effort=effort)
    refits = effort == "thorough" or sum(map(weight_count, calibrated.graph.operations)) <= _REFITTED_WEIGHTS
    if evaluator is not None or not refits:
        rounded = round_weights(exact, layers, scheme, kept, evaluator, only=only, effort=effort)
        only = rounded.applied
    if refits:
        rounded = round_weights(exact, layers, scheme, samples, None, only=only, effort=effort)
    return Decision.of(layers, layers, exact, rounded)


def _replayed(calibrated: Calibrated, layers: Layers, samples: Dataset, recipe: Recipe) -> Decision:
    chosen, rough = _named(layers, recipe, calibrated.graph), EqualizingPrecisions(layers, recipe.balanced_wide)
    scheme, effort = layers.target.scheme, layers.options.effort
    exact = equalize_ranges(calibrated, rough, scheme, samples, None, only=recipe.techniques, effort=effort)
    rounded = Roundings(exact, layers, samples, techniques=recipe.techniques).under(chosen)
    unused = idle(layers.open(exact.graph), recipe.precisions)
    notes = tuple(f"The recipe's entry {name!r} names no layer whose precision is open." for name in unused)
    return replace(Decision.of(layers, chosen, exact, rounded, recipe.balanced_wide), notes=notes)


def _named(layers: Layers, recipe: Recipe, graph: Graph) -> Precisions:
    precisions, chosen = NamedPrecisions(layers, recipe.precisions), set(layers.open(graph))
    lacking = unsupported(graph, precisions.of(graph), layers.target)
    refuse({node: f"{why}, as the recipe asks" for node, why in lacking.items() if node in chosen}, layers.target)
    return precisions

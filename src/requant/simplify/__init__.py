"""Rewrites from float graphs to float graphs that mean the same, and are cheaper or quantize better."""

from collections.abc import Mapping

from requant.ir import Graph, rewrite, rewrite_to_fixed_point
from requant.simplify.algebra.kernels import factor_kernels
from requant.simplify.algebra.recurrences import merge_recurrences
from requant.simplify.algebra.shuffles import fold_shuffles
from requant.simplify.folding import arithmetic, broadcast, concats
from requant.simplify.folding.affine import fold_into_producer, fold_into_readers, fold_signs
from requant.simplify.folding.fused import fold_into_slices
from requant.simplify.folding.padding import fold_padding, merge_pads
from requant.simplify.layout import cancel_permutes
from requant.simplify.masking import logic
from requant.simplify.masking.infinities import lift_infinities
from requant.simplify.masking.masks import clamp_mask_inputs, mask_input_candidates, split_masks
from requant.simplify.pieces import activations, norms
from requant.simplify.prune import prune_channels
from requant.simplify.support.pins import drop_repeated_pins
from requant.simplify.tables import fuse_tables
from requant.simplify.unread import drop_unread_rows
from requant.simplify.whole_numbers import compute_in_integers

_CANONICAL = (
    *arithmetic.RULES,
    *broadcast.RULES,
    *logic.RULES,
    *concats.RULES,
    *norms.RULES,
    *activations.RULES,
    merge_pads,
    fold_padding,
)


def simplify(graph: Graph) -> Graph:
    """Apply every rewrite that suits all targets, until none applies."""
    graph = factor_kernels(graph)  # Before a kernel's own normalization is taken for a norm.
    graph = merge_recurrences(graph)  # Before the rules make one layer's steps unlike another's.
    graph = compute_in_integers(fold_shuffles(cancel_permutes(rewrite_to_fixed_point(graph, *_CANONICAL))))
    while True:
        graph = drop_repeated_pins(graph)
        # Norms and masks come first: they are found by their form, which folding would blur.
        graph = rewrite_to_fixed_point(graph, *_CANONICAL)
        previous, graph = graph, logic.drop_guards(split_masks(graph), mask_input_candidates(graph))
        if graph is previous:
            graph = lift_infinities(graph)
        if graph is previous:
            graph = rewrite_to_fixed_point(graph, fold_into_producer, fold_signs)
            graph = fold_into_readers(fold_into_slices(graph))
        if graph is previous:
            return graph


def bound_mask_inputs(graph: Graph, ranges: Mapping[str, tuple[float, float, float]]) -> Graph:
    """Keep the masks that arrive in float inputs out of every range.

    `ranges` has, for some of `mask_input_candidates`, the samples' lowest value, their lowest value above -10,000, and
    their highest. An input whose samples hold no mask is taken to be finite.
    """
    bounded = clamp_mask_inputs(graph, ranges)
    if bounded is not graph:
        bounded = simplify(bounded)
    bounded = logic.drop_guards(bounded, mask_input_candidates(bounded) - ranges.keys())
    return graph if bounded is graph else simplify(bounded)

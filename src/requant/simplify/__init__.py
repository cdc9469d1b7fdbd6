"""Rewrites from float graphs to float graphs that mean the same, and are cheaper or quantize better."""

from requant.ir import Graph, rewrite_to_fixed_point
from requant.simplify import arithmetic
from requant.simplify.affine import fold_into_producer, fold_into_readers
from requant.simplify.padding import fold_padding, merge_pads
from requant.simplify.tables import fuse_tables

__all__ = ["fuse_tables", "simplify"]


def simplify(graph: Graph) -> Graph:
    """Apply every rewrite that suits all targets, until none applies."""
    while True:
        graph = rewrite_to_fixed_point(graph, *arithmetic.RULES, merge_pads, fold_padding, fold_into_producer)
        previous, graph = graph, fold_into_readers(graph)
        if graph is previous:
            return graph

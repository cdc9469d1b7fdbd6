"""Float rules that write an operator which a chip lacks as comparisons, selections and lookups."""

from __future__ import annotations

from functools import partial

from requant import ops
from requant.ir import Graph, Node, rewrite
from requant.targets.expansions.pool_indices import expand_pool_indices, unpool_by_windows
from requant.targets.expansions.ranks import expand_one_rank, read_one_rank_at_a_time
from requant.targets.expansions.scatter import MOST_PAIRS, expand_scatter

_REASONS = {
    ops.TopK: "only a CPU sorts",
    ops.Inverse: "only a CPU inverts a matrix",
    ops.Determinant: "only a CPU takes a determinant",
    ops.Scatter: f"an NPU compares every index with every place, and takes at most {MOST_PAIRS:,} such pairs",
}


def expand_for_npu(graph: Graph, *, gathers: bool) -> Graph:
    """`gathers`: the chip can look up by run-time indices."""
    one_rank = partial(expand_one_rank, sorts=read_one_rank_at_a_time(graph))
    graph = rewrite(graph, unpool_by_windows, partial(expand_scatter, gathers=gathers), one_rank)
    return rewrite(graph, expand_pool_indices)


def why_not_expanded(node: Node) -> str | None:
    """For an operator that `expand_for_npu` has left."""
    return _REASONS.get(type(node.op))

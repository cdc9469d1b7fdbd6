"""Chains whose inside spans more than one scale holds, although their ends do not.

Each is rewritten into operators whose results fit 16 bits: a row is divided by its peak at run time, a sum of powers
is carried as its root, and what is still too wide is cut into ranges that pass a linear operator one by one.
"""

from functools import partial

from requant.data.dataset import Dataset
from requant.ir import Graph, rewrite, rewrite_to_fixed_point
from requant.simplify.chains.anchors import widen_decoding
from requant.simplify.chains.quotients import damped_quotients, quotient_of_sums, split_gating_layers
from requant.simplify.chains.roots import logarithm_of_exponentials, root_of_powers
from requant.simplify.chains.softmax import split_long_softmax
from requant.simplify.chains.spectra import split_transforms, widen_spectra
from requant.simplify.folding.concats import flatten_concat


def rescale_chains(graph: Graph, has_floats: bool, samples: Dataset | None = None) -> Graph:
    """A target that `has_floats` keeps the chains in those, and needs no rewrite."""
    graph = widen_decoding(widen_spectra(graph))
    if has_floats:
        return graph
    graph = split_gating_layers(split_transforms(graph))
    damped = set() if samples is None else damped_quotients(graph, samples)
    rescaled = rewrite(graph, root_of_powers, logarithm_of_exponentials, partial(quotient_of_sums, damped=damped))
    if rescaled is not graph:  # Terms that were sliced from one tensor need no stacking.
        rescaled = rewrite_to_fixed_point(rescaled, flatten_concat)
    return split_long_softmax(rescaled)

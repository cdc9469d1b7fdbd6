"""How wide each real tensor is, and how wide each reader wants it.

Wishes flow backwards through operators that only select. So a tensor is narrowed as early as all its
readers allow, widened as late as possible, and, where the target can, made at the right width to begin with.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from requant.ir import Graph, Node, Role
from requant.ops import Add, Join, Mul, Pin, Sub
from requant.ops.boundary import parts_of
from requant.precision import Precision
from requant.quantize.compared import compared_with_itself
from requant.quantize.scheme import Scheme

# As a width, a float is wider than any integer.
FLOAT_BITS = 32

_SMALL_SUM = 4096  # Elements. Its terms take 8 KiB more at 16 bits.


@dataclass(frozen=True)
class Widths:
    of_result: Mapping[Node, int]  # For every real node but the constants.
    of_operand: Mapping[tuple[Node, int], int]  # For every real operand but weights, biases and a Join's.
    kept: Mapping[Node, list[Node]]  # The operands whose very codes a node must get.


def assign_widths(
    graph: Graph, precisions: Mapping[Node, Precision], asked: Mapping[Node, Precision], scheme: Scheme
) -> Widths:
    """`asked` is before the target's rules, which may leave an operator in float, but not an input."""

    def own(node: Node) -> int:
        if isinstance(node.op, Pin):
            return scheme.adopt(node.op.encoding).bits
        return precisions[node].activations or FLOAT_BITS

    def selects(node: Node) -> bool:
        return node.op.role is Role.SELECTS and own(node) != FLOAT_BITS

    def has_wide_terms(node: Node) -> bool:
        terms = node.inputs if own(node) == 8 and _sums_products(graph, node) else ()
        return bool(terms) and all(scheme.result_bits(term, own(term), 16) == 16 for term in terms)

    def demand(node: Node, index: int) -> int:
        if has_wide_terms(node):
            return 16
        return own(node) if isinstance(node.op, Pin) else read_bits(scheme, node, index, own(node))

    wanted = dict.fromkeys(graph.nodes, 0)
    given_back = set(graph.results)  # These reach the caller, who takes whatever width they have.
    kept_float: set[Node] = set()  # These reach an operator that was asked to work in float.
    for node in reversed(graph.nodes):
        if asked[node].activations is None or (selects(node) and node in kept_float):
            kept_float.update(node.inputs)
        if node in given_back and (selects(node) or isinstance(node.op, Join)):
            given_back.update(node.inputs)
        for index, operand in activations(node):
            wanted[operand] = max(wanted[operand], wanted[node] if selects(node) else demand(node, index))

    of_result: dict[Node, int] = {}
    of_operand: dict[tuple[Node, int], int] = {}
    kept = compared_with_itself(graph)
    for node in graph.nodes:
        # Selections that are compared with their source keep its width, and so does the comparison.
        widths = {of_result[operand] for operand in kept.get(node, ())}
        same = widths.pop() if len(widths) == 1 and own(node) != FLOAT_BITS not in widths else None
        if any(operand in kept and of_result[operand] == FLOAT_BITS for operand in kept.get(node, ())):
            same = FLOAT_BITS  # One of them works in float, as a top-k does. Rounding again would break the tie.
        if node.is_real and not node.is_constant and not isinstance(node.op, Join):
            wish = wished_bits(own(node), wanted[node], node in given_back)
            given = [of_result[operand] for _, operand in activations(node) if not operand.is_constant]
            if isinstance(node.op, Pin) or (node.inputs and own(node) == FLOAT_BITS):
                of_result[node] = own(node)
            elif same:
                of_result[node] = same
            elif selects(node) and given:
                of_result[node] = max(given) if node in given_back else min(wish, max(given))
            elif not node.inputs and wish == FLOAT_BITS and node not in kept_float:
                of_result[node] = asked[node].activations or FLOAT_BITS
            elif selects(node) or not node.inputs:
                of_result[node] = wish
            else:
                of_result[node] = made_bits(scheme, node, own(node), wish)
        for index, _ in activations(node):
            of_operand[node, index] = of_result[node] if selects(node) else same or demand(node, index)
    return Widths(of_result, of_operand, kept)


def _sums_products(graph: Graph, node: Node) -> bool:
    """Whether it is a small a * b + c * d, such as an LSTM's cell state.

    Products have long tails, which 8 bits either clip or leave few steps, and a recurrence carries the error on.
    """
    small = isinstance(node.op, Add | Sub) and node.is_real and node.type.static and node.type.size <= _SMALL_SUM
    return small and all(isinstance(term.op, Mul) and graph.uses(term) == 1 for term in node.inputs)


def read_bits(scheme: Scheme, node: Node, index: int, own: int) -> int:
    """The width at which a layer that works at `own` bits reads an operand."""
    return own if own == FLOAT_BITS else scheme.operand_bits(node, index, own) or FLOAT_BITS


def wished_bits(own: int, wanted: int, returned: bool) -> int:
    """The width that suits a result, if its widest reader takes `wanted` bits. That is 0 with no reader."""
    return max(wanted, own) if returned or not wanted else wanted


def made_bits(scheme: Scheme, node: Node, own: int, wish: int) -> int:
    """The width at which an integer layer writes its result."""
    return scheme.result_bits(node, own, None if wish == FLOAT_BITS else wish) or FLOAT_BITS


def activations(node: Node) -> list[tuple[int, Node]]:
    """The operands that are encoded as activations, with their positions."""
    if isinstance(node.op, Join):
        return []
    operands = node.inputs[:1] if node.op.role is Role.WEIGHTED else node.inputs
    return [(index, operand) for index, operand in enumerate(operands) if operand.is_real]


def follows(node: Node) -> bool:
    """Whether it only hands on its operands' codes, at whatever width its readers want."""
    return node.op.role is Role.SELECTS and any(not operand.is_constant for _, operand in activations(node))


def sources_of(graph: Graph) -> dict[Node, tuple[Node, ...]]:
    """For each value, the layers and inputs that made its elements."""
    sources: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        if follows(node):
            sources[node] = tuple(dict.fromkeys(x for _, operand in activations(node) for x in sources[operand]))
        else:
            sources[node] = () if node.is_constant else (node,)
    return sources


def returned(graph: Graph) -> list[Node]:
    """The real outputs, and the parts of those that are joined."""
    return list(dict.fromkeys(x for node in graph.outputs.values() for x in parts_of(node) if x.is_real))

"""Turn every chain or diamond of elementwise operators on one real tensor into one Table.

Each elementwise node whose operands are scalars and functions of one tensor, its root, is a function of that root.
Each such function that the rest of the graph reads is looked up from the root, so no table reads another. Clamps and
affine maps alone stay as they are, and so does a Clamp that is all that reads a root: it is free there, and it spends
the root's codes on the part that matters. A ReLU in a wide chain stays too, since a table's zeros are not exact.

In a model that arrived quantized, the Pins within a chain are links too. The one at its end stays, as its encoding.
"""

from __future__ import annotations

from requant import ops
from requant.ir import Builder, Graph, Node, Stage, Type, rewrite
from requant.simplify.support.axes import is_view
from requant.simplify.support.edit import remake_chain, scalar
from requant.simplify.support.pins import pinned_encodings


def fuse_tables(graph: Graph) -> Graph:
    """The graph with no Pointwise left."""
    while True:
        graph = _tabulate(graph)
        if not any(isinstance(node.op, ops.Table) and any(map(is_view, graph.readers[node])) for node in graph.nodes):
            return graph
        previous, graph = graph, rewrite(graph, _hoist_above_views)
        if graph is previous:
            return graph


def _tabulate(graph: Graph) -> Graph:
    roots = _roots(graph)
    tables: dict[Node, tuple[Node, Graph]] = {}
    needed, read = set(graph.results), set(graph.results)  # `read`: by anything but a Pin.
    for node in reversed(graph.nodes):
        if node not in needed:
            continue
        ends = isinstance(node.op, ops.Pin) and node in read
        if node in roots and node.is_real and not ends and _needs_table(links := _links(node, roots)):
            tables[node] = roots[node], _body(roots[node], links)
            needed.add(roots[node])
            read.add(roots[node])
        else:
            needed.update(node.inputs)
            read.update(() if isinstance(node.op, ops.Pin) else node.inputs)
    if not tables:
        return graph

    builder = Builder(graph.stage)

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node not in tables:
            return builder.copy(node, inputs)
        root, body = tables[node]
        return builder.add(ops.Table(body), builder.made[root])

    return builder.transform(graph, visit)


def _roots(graph: Graph) -> dict[Node, Node]:
    """The real tensor that each elementwise node is a function of, where there is just one."""
    roots: dict[Node, Node] = {}
    pinned = pinned_encodings(graph)
    for node in graph.operations:
        if not isinstance(node.op, ops.Elementwise | ops.Pin):
            continue
        candidates = {roots.get(x, x) for x in node.inputs if scalar(x) is None}
        if len(candidates) != 1:
            continue
        (root,) = candidates
        # A 16-bit table interpolates, and could not follow the steps of a rounding to 8 bits.
        if isinstance(node.op, ops.Pin) and (root not in pinned or node.op.encoding.bits <= 8 < pinned[root].bits):
            continue
        leads = isinstance(node.op, ops.Clamp) and node.inputs[0] is root and graph.uses(root) == 1
        zeroes = node.op == ops.Clamp(0) and node.source.wide
        if root.is_real and root.shape == node.shape and not (leads or zeroes):
            roots[node] = root
    return roots


def _links(last: Node, roots: dict[Node, Node]) -> list[Node]:
    """The nodes from the root to `last`, operands first."""
    links: dict[Node, None] = {}
    pending = [last]
    while pending:
        waiting = [x for x in pending[-1].inputs if x is not roots[last] and x in roots and x not in links]
        if waiting:
            pending += waiting
        else:
            links[pending.pop()] = None
    return list(links)


def _needs_table(links: list[Node]) -> bool:
    if len(links) == 1 and isinstance(links[0].op, ops.Table):
        return False
    if all(isinstance(link.op, ops.Pin | ops.Clamp) for link in links):
        return False
    clamps = all(isinstance(link.op, ops.Scale | ops.Clamp) for link in links)
    return not clamps and not all(isinstance(link.op, ops.Scale | ops.Add | ops.Sub) for link in links)


def _body(root: Node, links: list[Node]) -> Graph:
    builder = Builder(Stage.FLOAT)
    made = {root: builder.input("x", Type(()))}
    for link in links:
        builder.at(link.name, link.source)
        inputs = [made[x] if x in made else builder.constant(x.data.flat[0], dtype=x.dtype) for x in link.inputs]
        if isinstance(link.op, ops.Table):
            (made[link],) = builder.inline(link.op.body, *inputs)
        elif isinstance(link.op, ops.Pin) and link.op.encoding.bits > 8:  # Its steps would only be noise.
            made[link] = builder.add(ops.Clamp(*link.op.encoding.range), *inputs)
        else:
            made[link] = builder.add(link.op, *inputs)
    return builder.finish({"y": made[links[-1]]})


def _hoist_above_views(builder: Builder, node: Node) -> Node | None:
    """Bring a link next to the table that reshapes and permutes part it from."""
    if not isinstance(node.op, ops.Table | ops.Scale | ops.Clamp):
        return None
    x, views = node.inputs[0], []
    while is_view(x) and builder.is_private(x):
        views.append(x)
        x = x.inputs[0]
    if not (views and isinstance(x.op, ops.Table) and builder.is_private(x)):
        return None
    return remake_chain(builder, builder.add(node.op, x), reversed(views))

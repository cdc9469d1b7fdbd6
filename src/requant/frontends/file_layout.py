"""Which of a file's inputs and outputs are NHWC as they stand. `channels_last=True` leaves those as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from requant import ops
from requant.ir import Graph, Node

Place = tuple[Node, int]  # An axis of a tensor.


def channels_last_tensors(graph: Graph, usual: bool) -> frozenset[str]:
    """By the axis that the nearest windows take for channels. `usual` is the format's answer where none does."""

    def later(node: Node, axis: int) -> Iterator[Place]:
        for reader in graph.readers[node]:
            if _has_window(reader):
                yield from [(reader, 1)] * (axis == 1 and reader.inputs[0] is node)
            elif (at := reader.result_axis(axis, reader.inputs.index(node))) is not None:
                yield reader, at

    def earlier(node: Node, axis: int) -> Iterator[Place]:
        if node.inputs and not _has_window(node):
            yield from ((node.inputs[index], at) for index, at in (node.operand_axes(axis) or {}).items())

    def is_last(node: Node, step: Callable[[Node, int], Iterable[Place]]) -> bool:
        first, last = (_reaches_channels((node, axis), step) for axis in (1, 3))
        return last if first != last else usual or node.shape[3] == 1

    sides = (graph.inputs, later), (graph.outputs, earlier)
    return frozenset(name for side, step in sides for name, x in side.items() if x.rank == 4 and is_last(x, step))


def _has_window(node: Node) -> bool:
    return isinstance(node.op, ops.Conv | ops.Spatial)


def _reaches_channels(start: Place, step: Callable[[Node, int], Iterable[Place]]) -> bool:
    seen, waiting = {start}, [start]
    while waiting:
        node, axis = waiting.pop()
        if axis == 1 and _has_window(node):
            return True
        waiting += (new := set(step(node, axis)) - seen)
        seen |= new
    return False

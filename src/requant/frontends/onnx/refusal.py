"""Nodes that cannot be converted are carried as values, so that all of them are refused at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from requant.errors import UnsupportedError

_PLACES_SHOWN = 5

Cause = tuple[str, str, str]  # The operator, the reason, and the node's name.


class RefusedError(Exception):
    """It also stands for each tensor that depends on its causes."""

    def __init__(self, causes: Iterable[Cause]) -> None:
        self.causes = dict.fromkeys(causes)


def causes_in(values: Iterable[object]) -> list[Cause]:
    refused = {id(value): value for value in values if isinstance(value, RefusedError)}
    return [cause for value in refused.values() for cause in value.causes]


def refusal(causes: Iterable[Cause], cut: Sequence[str]) -> UnsupportedError:
    """`cut` names the tensors that the refused part of the file reads."""
    places: dict[tuple[str, str], dict[str, None]] = {}
    for operator, reason, node in causes:
        places.setdefault((operator, reason), {})[node] = None
    lines = ["The file has operators that requant cannot convert:"]
    for (operator, reason), nodes in places.items():
        lines += [f"  {operator}: {reason}", *(f"    in node {node}" for node in list(nodes)[:_PLACES_SHOWN])]
        lines += [f"    and in {len(nodes) - _PLACES_SHOWN} more nodes"] * (len(nodes) > _PLACES_SHOWN)
    if cut:
        lines.append(f"cut_at={list(cut)!r} compiles the part before them, and leaves the rest to you.")
    return UnsupportedError(
        "\n".join([*lines, "Or export the model without them." if cut else "Export the model without them."])
    )

"""One message for all the nodes of a file that cannot be converted."""

from __future__ import annotations

import json
from collections.abc import Iterable

from requant.errors import UnsupportedError

_PLACES_SHOWN = 5

Cause = tuple[str, str, str]  # The operator, the reason, and the node's name.


def refusal(file: object, causes: Iterable[Cause], cut: Iterable[str]) -> UnsupportedError:
    """`cut` names the tensors that the refused part of the file reads, and the outputs that do not depend on it."""
    places: dict[tuple[str, str], dict[str, None]] = {}
    for operator, reason, node in causes:
        places.setdefault((operator, reason), {})[node] = None
    lines = [f"{file} has operators that requant cannot convert:"]
    for (operator, reason), nodes in places.items():
        lines += [f"  {operator}: {reason}", *(f"    in node {node}" for node in list(nodes)[:_PLACES_SHOWN])]
        lines += [f"    and in {len(nodes) - _PLACES_SHOWN} more nodes"] * (len(nodes) > _PLACES_SHOWN)
    way_out = "Export the model without them."
    if names := list(dict.fromkeys(cut)):
        option = f"cut_at={json.dumps(names, ensure_ascii=False)}"
        way_out = f"Pass {option} to compile the part before them, or export the model without them."
    return UnsupportedError("\n".join([*lines, way_out]))

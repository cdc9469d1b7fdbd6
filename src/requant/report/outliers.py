"""Find the layers whose own parameters hold a huge outlier.

Such a layer often rounds well itself, above all after equalization, while those that follow it do not. So the
report names it first: it is the one to mend.
"""

from __future__ import annotations

import numpy as np

from requant.ir import Graph, Role

_HUGE_RATIO = 16.0


def outliers(captured: Graph) -> dict[str, float]:
    """By module: how many times larger one output channel's largest parameter is than any other channel's."""
    found = {}
    for node in captured.operations:
        if node.op.role is Role.WEIGHTED and node.source.module and len(node.inputs[1].data) > 1:
            _, weight, bias = node.inputs
            if weight.type.encoding is None:
                rows = weight.data.reshape(len(weight.data), -1)
                second, largest = np.sort(np.max([rows.max(1), -rows.min(1), np.abs(bias.values)], 0))[-2:]
                if largest > _HUGE_RATIO * second > 0:
                    found[node.source.module] = float(largest) / float(second)
    return found

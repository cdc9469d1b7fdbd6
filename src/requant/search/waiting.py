"""Which layers may wait for their weights: those that use each so few times that fetching it can take longer."""

from __future__ import annotations

from collections.abc import Iterable

from requant.ir import Node
from requant.recover.work import multiplications, weight_count
from requant.search.cost_model import Profile
from requant.search.greedy import has_free_weights

_FEW_USES = 64
_LEAST_SHARE, _FEWEST_WEIGHTS = 0.1, 4096  # With less of the cycles or fewer weights, there is little to gain.


def waiting_layers(layers: Iterable[Node], profile: Profile) -> set[str]:
    """Their names, or none if all together matter little. Weights that arrived quantized do not count."""
    free = (x for x in layers if has_free_weights(x) and x.inputs[1].rank > 1)
    found = [x for x in free if multiplications(x) <= _FEW_USES * weight_count(x)]
    matter = sum(profile.cycles.get(x.name, 0) for x in found) > _LEAST_SHARE * sum(profile.cycles.values())
    return {x.name for x in found} if matter and sum(map(weight_count, found)) >= _FEWEST_WEIGHTS else set()

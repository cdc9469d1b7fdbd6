"""Clamp state whose range a few elements set.

An LSTM cell that never forgets counts up for as long as the sequence lasts, although its tanh saturates early. The rest
of the state is then rounded coarsely at every call, and those errors add up.
"""

from __future__ import annotations

from dataclasses import replace

from requant.ir import Builder
from requant.ops import Clamp
from requant.quantize.plan import Calibrated
from requant.quantize.ranges import has_outliers
from requant.simplify.delay_lines import find_delay_lines
from requant.simplify.support.edit import remake

_KEPT = 1 / 16  # Of the peak.


def clamp_state(start: Calibrated) -> Calibrated:
    """This changes the graph's meaning, so only a measurement can justify it. The statistics are left as they were."""
    graph = start.graph
    adding = [x for x in graph.state if not find_delay_lines(graph, x.input)]  # Errors do not add up in a delay line.
    seen = {state.output: start.statistics.get(graph.outputs[state.output].name) for state in adding}
    limits = {name: _KEPT * max(-x.low, x.high) for name, x in seen.items() if x and not x.whole and has_outliers(x)}
    carried = {state.output for state in graph.state}
    # An integer or a boolean may depend on the count, and no SQNR would show that.
    if not limits or not all(node.is_real for name, node in graph.outputs.items() if name not in carried):
        return start
    builder = Builder(graph.stage)
    outputs = dict((replayed := builder.transform(graph, builder.copy)).outputs)
    for name, limit in limits.items():
        outputs[name] = remake(builder, outputs[name], outputs[name], op=Clamp(-limit, limit))
    notes = {
        name: f"The state {name} is clamped to +/-{limit:.3g}, where a few of the model's values reach "
        f'{limit / _KEPT:.3g}. That makes the other outputs more exact. To keep those values, delete "state:clamp" '
        "from the recipe."
        for name, limit in limits.items()
    }
    returned = {state.output for state in graph.state if state.initial is None}
    return replace(
        start,
        graph=builder.finish(outputs, replayed.state),
        notes=(*start.notes, *(note for name, note in notes.items() if name not in returned)),
        warnings=(*start.warnings, *(note for name, note in notes.items() if name in returned)),
    )

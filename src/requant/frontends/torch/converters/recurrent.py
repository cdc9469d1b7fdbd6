"""Recurrent layers, unrolled. Each gate has a Linear of its own, and so a range of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from requant import ops
from requant.frontends.products import linear
from requant.frontends.torch.call import Call, converts
from requant.frontends.value import Value, concat

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@dataclass(frozen=True)
class _Cell:
    kind: str
    input_weight: Value
    hidden_weight: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None

    def _gates(self, x: Value, weight: Value, bias: Value | None) -> list[Value]:
        size = weight.fixed(0) // _GATES[self.kind]
        rows = [(start, start + size) for start in range(0, weight.fixed(0), size)]
        return [linear(x, weight.slice(0, *ends), None if bias is None else bias.slice(0, *ends)) for ends in rows]

    def project(self, x: Value) -> list[Value]:
        """Each gate's share of the input, for all steps at once."""
        return self._gates(x, self.input_weight, self.input_bias)

    def step(self, inputs: Sequence[Value], state: Sequence[Value]) -> list[Value]:
        hidden = state[0]
        fed_back = self._gates(hidden, self.hidden_weight, self.hidden_bias)
        sums = [x + h for x, h in zip(inputs, fed_back, strict=True)]
        if self.kind == "lstm":
            admit, keep, show = (sums[index].function("sigmoid") for index in (0, 1, 3))
            cell = admit * sums[2].function("tanh")
            cell = cell if _is_zero(state[1]) else keep * state[1] + cell
            hidden = show * cell.function("tanh")
            return [hidden if self.projection is None else linear(hidden, self.projection), cell]
        if self.kind == "gru":
            reset, update = (gate.function("sigmoid") for gate in sums[:2])
            new = (inputs[2] + (reset * fed_back[2])).function("tanh")
            return [new + update * (hidden - new)]
        return [sums[0].function("tanh") if self.kind == "rnn_tanh" else sums[0].apply(ops.Clamp(low=0.0))]


def _is_zero(x: Value) -> bool:
    return x.is_constant and not x.tensor.any()


@converts("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def one_step(call: Call, x: Value, state: Value | list[Value], *parameters: Any) -> Any:
    cell = _Cell(call.name.removesuffix("_cell"), *parameters)
    result = cell.step(cell.project(x), state if isinstance(state, list) else [state])
    return result if cell.kind == "lstm" else result[0]


@converts("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def layers(call: Call, x: Value, initial: Value | list[Value], parameters: list[Value], *options: Any) -> Any:
    biased, count, _, _, bidirectional, batch_first = options
    initial = initial if isinstance(initial, list) else [initial]
    directions, time = 1 + bidirectional, int(batch_first)
    steps, each = x.fixed(time), len(parameters) // (count * directions)
    finals: list[list[Value]] = []
    for _layer in range(count):
        outputs = []
        for direction in range(directions):
            index = len(finals)
            own = parameters[index * each : (index + 1) * each]
            input_bias, hidden_bias = own[2:4] if biased else (None, None)
            cell = _Cell(call.name, own[0], own[1], input_bias, hidden_bias, own[-1] if each % 2 else None)
            projected = cell.project(x)
            state = [part.select(0, index).unsqueeze(time) for part in initial]
            hidden = {}
            for step in reversed(range(steps)) if direction else range(steps):
                state = cell.step([gate.slice(time, step, step + 1) for gate in projected], state)
                hidden[step] = state[0]
            finals.append([part.select(time, 0).unsqueeze(0) for part in state])
            outputs.append(concat([hidden[step] for step in range(steps)], time))
        x = concat(outputs, 2)
    return [x, *(lambda parts=parts: concat(parts, 0) for parts in zip(*finals, strict=True))]

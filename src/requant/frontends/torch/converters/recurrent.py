"""ATen's recurrent cells and layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from requant import ops
from requant.frontends.formulas.recurrent import Cell
from requant.frontends.torch.call import Call, converts
from requant.frontends.value import Value, concat


def _cell(name: str, *parameters: Any) -> Cell:
    cell = Cell(name.partition("_")[0], *parameters)
    return replace(cell, candidate=lambda x: x.apply(ops.Clamp(low=0.0))) if "relu" in name else cell


@converts("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def one_step(call: Call, x: Value, state: Value | list[Value], *parameters: Any) -> Any:
    cell = _cell(call.name, *parameters)
    result = cell.step(cell.project(x), state if isinstance(state, list) else [state])
    return result if cell.kind == "lstm" else result[0]


@converts("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def layers(call: Call, x: Value, initial: Value | list[Value], parameters: list[Value], *options: Any) -> Any:
    biased, count, _, _, bidirectional, batch_first = options
    initial = initial if isinstance(initial, list) else [initial]
    directions, time = 1 + bidirectional, int(batch_first)
    each = len(parameters) // (count * directions)
    finals: list[list[Value]] = []
    for _layer in range(count):
        outputs = []
        for direction in range(directions):
            index = len(finals)
            own = parameters[index * each : (index + 1) * each]
            input_bias, hidden_bias = own[2:4] if biased else (None, None)
            cell = _cell(call.name, own[0], own[1], input_bias, hidden_bias, own[-1] if each % 2 else None)
            state = [part.select(0, index).unsqueeze(time) for part in initial]
            hidden, last = cell.unroll(x, state, time, reverse=bool(direction))
            finals.append([part.select(time, 0).unsqueeze(0) for part in last])
            outputs.append(hidden)
        x = concat(outputs, 2)
    return [x, *(lambda parts=parts: concat(parts, 0) for parts in zip(*finals, strict=True))]

"""Recurrent layers, unrolled, for every front end. Each gate has a Linear of its own, and so a range of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from requant.frontends.formulas.products import linear
from requant.frontends.value import (
    Value,
    concat,
)

Activation = Callable[[Value], Value]

_GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def sigmoid(x: Value) -> Value:
    return x.function("sigmoid")


def tanh(x: Value) -> Value:
    return x.function("tanh")


@dataclass(frozen=True)
class Cell:
    """The gates are PyTorch's: input, forget, candidate and output for an LSTM; reset, update and new for a GRU."""

    kind: str  # "lstm", "gru" or "rnn"
    input_weight: Value
    hidden_weight: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None
    order: Sequence[int] = range(4)  # Which block of the weights' rows each gate has.
    gate: Activation = sigmoid
    candidate: Activation = tanh
    output: Activation = tanh  # Of an LSTM's cell state.
    peepholes: Sequence[Value] = ()  # By which the input, forget and output gates see the cell state.
    coupled: bool = False  # The forget gate is 1 less the input gate.
    resets_first: bool = False  # A GRU's reset gate acts before the product with the hidden weight.

    def _share(self, gate: int, x: Value, weight: Value, bias: Value | None) -> Value:
        size = weight.fixed(0) // _GATES[self.kind]
        rows = self.order[gate] * size, (self.order[gate] + 1) * size
        return linear(x, weight.slice(0, *rows), None if bias is None else bias.slice(0, *rows))

    def project(self, x: Value) -> list[Value]:
        """Each gate's share of the input, for all steps at once."""
        return [self._share(gate, x, self.input_weight, self.input_bias) for gate in range(_GATES[self.kind])]

    def step(self, inputs: Sequence[Value], state: Sequence[Value]) -> list[Value]:
        hidden = state[0]
        fed_back = [self._share(gate, hidden, self.hidden_weight, self.hidden_bias) for gate in range(len(inputs))]
        sums = [x + h for x, h in zip(inputs, fed_back, strict=True)]
        if self.kind == "lstm":
            return self._lstm(sums, state[1])
        if self.kind == "gru":
            reset, update = map(self.gate, sums[:2])
            if self.resets_first:
                recalled = self._share(2, reset * hidden, self.hidden_weight, self.hidden_bias)
            else:
                recalled = reset * fed_back[2]
            new = self.candidate(inputs[2] + recalled)
            return [new + update * (hidden - new)]
        return [self.candidate(sums[0])]

    def _lstm(self, sums: Sequence[Value], previous: Value) -> list[Value]:
        def gate(total: Value, peephole: int, cell: Value) -> Value:
            return self.gate(total + cell * self.peepholes[peephole] if self.peepholes else total)

        admit = gate(sums[0], 0, previous)
        keep = admit.scale(-1, 1) if self.coupled else gate(sums[1], 1, previous)
        cell = admit * self.candidate(sums[2])
        if not previous.is_constant or previous.tensor.any():
            cell = keep * previous + cell
        hidden = gate(sums[3], 2, cell) * self.output(cell)
        return [hidden if self.projection is None else linear(hidden, self.projection), cell]

    def unroll(
        self, x: Value, state: Sequence[Value], time: int, reverse: bool = False, lengths: Value | None = None
    ) -> tuple[Value, Sequence[Value]]:
        """Every step's hidden state, and the last state. Each state has size 1 on the axis `time`.

        Beyond its length, a sequence gives zeros and keeps its state. `lengths` broadcasts against a state.
        """
        projected, steps, hidden = self.project(x), range(x.fixed(time)), {}
        for step in reversed(steps) if reverse else steps:
            new = self.step([gate.slice(time, step, step + 1) for gate in projected], state)
            if lengths is None:
                hidden[step], state = new[0], new
            else:
                running = lengths > step
                hidden[step] = running.where(new[0], 0.0)
                state = [running.where(*pair) for pair in zip(new, state, strict=True)]
        return concat([hidden[step] for step in steps], time), state

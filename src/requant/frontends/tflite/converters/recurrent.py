"""Fused recurrent layers, unrolled. Their state is in variable tensors, and lasts from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from requant import ops
from requant.frontends.formulas.arithmetic import clamp
from requant.frontends.formulas.products import affine, linear
from requant.frontends.formulas.windows import Sweep, convolve
from requant.frontends.tflite.call import Call, converts, rounded
from requant.frontends.tflite.variables import Variable
from requant.frontends.value import NoCounterpartError, Value, concat
from requant.ir.limits import MOST_RECURRENT_STEPS
from requant.numerics.encoding import Codes, Encoding

# The integer kernel's fixed formats: a gate's argument is Q3.12, and its value Q0.15.
_ARGUMENT, _GATE = (Encoding.per_tensor(Codes.full(16), 2.0**-fraction) for fraction in (12, 15))
_NORM_EPSILON = 1e-8
_INPUT, _FORGET, _CANDIDATE, _OUTPUT = range(4)

Step = Callable[[int], Value]  # From a step's number to its output. It updates the state.


def _sequence(call: Call, x: Value, layer: Callable[[Value], Step], reverse: bool = False) -> Value:
    """`layer` takes [steps, batch, features]."""
    batch_first = x.rank == 3 and not call.option("TimeMajor", True)
    steps = x.transpose(0, 1) if batch_first else x.with_rank(3)
    if steps.shape[0] > MOST_RECURRENT_STEPS:
        raise NoCounterpartError(f"it is unrolled, and the limit is {MOST_RECURRENT_STEPS:,} steps")
    step, order = layer(steps), range(steps.shape[0])
    outputs = {index: step(index) for index in (reversed(order) if reverse else order)}
    y = concat([outputs[index].unsqueeze(int(batch_first)) for index in order], int(batch_first))
    return y if x.rank == 3 else y.select(0, 0)


def _both_ways(call: Call, forward: Value, backward: Value) -> list[Value]:
    return [concat([forward, backward], -1)] if call.option("MergeOutputs") else [forward, backward]


def _backward_input(x: Value, auxiliary: Value | None = None, *weights: Value | None) -> Value:
    """In a stack with no cross links, the backward layer has an input of its own."""
    if any(weight and weight.node.type.size for weight in weights):
        raise NoCounterpartError("it weighs an auxiliary input; export the layers one by one")
    return auxiliary if auxiliary and auxiliary.node.type.size else x


@dataclass(frozen=True)
class _Lstm:
    """Each list has an entry for each gate. With no weights of its own, the input gate is 1 less the forget gate."""

    call: Call
    input_weights: Sequence[Value | None]
    hidden_weights: Sequence[Value | None]
    peepholes: Sequence[Value | None]
    biases: Sequence[Value | None]
    projection: Sequence[Value | None]  # Its weight and its bias.
    hidden: Variable
    cell: Variable
    gains: Sequence[Value | None] = (None,) * 4  # Of the layer norms.

    @classmethod
    def of(cls, call: Call, parameters: Sequence[Any], hidden: Variable, cell: Variable, *gains: Value) -> _Lstm:
        given = [x if x and x.node.type.size else None for x in (*parameters, *gains, *[None] * (4 - len(gains)))]
        peepholes = [*given[8:10], None, given[10]]
        return cls(call, given[:4], given[4:8], peepholes, given[11:15], given[15:17], hidden, cell, given[17:])

    @property
    def is_integer(self) -> bool:
        return self.call.encoding(0) is not None

    def _rounded(self, x: Value, encoding: Encoding | None) -> Value:
        return rounded(x, encoding if self.is_integer else None)

    def _sum_encoding(self, gate: int) -> Encoding | None:
        return self.call.operator.intermediates[gate].encoding if self.gains[gate] and self.is_integer else _ARGUMENT

    def _squashed(self, x: Value) -> Value:
        return rounded(x.function("tanh"), _GATE) if self.is_integer else self.call.activated(x)

    def __call__(self, x: Value) -> Step:
        shares = {
            gate: self._rounded(
                linear(x, weight, None if self.gains[gate] else self.biases[gate]), self._sum_encoding(gate)
            )
            for gate, weight in enumerate(self.input_weights)
            if weight is not None
        }
        return lambda step: self._step({gate: share.select(0, step) for gate, share in shares.items()})

    def _gate(self, gate: int, total: Value, hidden: Value, cell: Value) -> Value:
        encoding, weight, peephole = self._sum_encoding(gate), self.hidden_weights[gate], self.peepholes[gate]
        assert weight is not None
        for term in [linear(hidden, weight), *([cell * peephole] if peephole else [])]:
            # The kernel saturates each sum and not its term, which twice the range holds.
            total = self._rounded(total + self._rounded(term, encoding and encoding.times(2)), encoding)
        if self.gains[gate]:
            total = total.apply(ops.Normalize(1, True, _NORM_EPSILON))
            total = self._rounded(affine(total, 1, self.gains[gate], self.biases[gate]), _ARGUMENT)
        return self._squashed(total) if gate == _CANDIDATE else self._rounded(total.function("sigmoid"), _GATE)

    def _step(self, shares: dict[int, Value]) -> Value:
        batch = shares[_FORGET].shape[0]
        hidden, cell = (state.read().reshape(batch, -1) for state in (self.hidden, self.cell))
        keep, candidate = (self._gate(gate, shares[gate], hidden, cell) for gate in (_FORGET, _CANDIDATE))
        if _INPUT in shares:
            admit = self._gate(_INPUT, shares[_INPUT], hidden, cell)
        else:
            admit = self._rounded(keep.scale(-1, 1), _GATE)
        kept, added = (rounded(term, self.cell.encoding) for term in (keep * cell, admit * candidate))
        cell = self.cell.update(self._clipped(kept + added, "CellClip"))
        output = self._gate(_OUTPUT, shares[_OUTPUT], hidden, cell) * self._squashed(cell)
        weight, bias = self.projection
        if weight is not None:
            output = rounded(output, self.call.operator.intermediates[4].encoding) if self.is_integer else output
            output = self._clipped(linear(output, weight, bias), "ProjClip")
        return self.hidden.update(output)

    def _clipped(self, x: Value, option: str) -> Value:
        limit = self.call.option(option)
        return clamp(x, -limit, limit) if limit > 0 else x


@converts("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(call: Call, x: Value, *operands: Any) -> Value:
    if call.option("KernelType") or call.option("DiagonalRecurrentTensors"):
        raise NoCounterpartError("it is the basic or the diagonal kernel; convert the model with the full one")
    return _sequence(call, x, _Lstm.of(call, operands[:17], *operands[17:]))


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(call: Call, x: Value, *operands: Any) -> list[Value]:
    forward, backward = (
        _Lstm.of(call, operands[:17], *operands[34:36]),
        _Lstm.of(call, operands[17:34], *operands[36:38]),
    )
    other = _backward_input(x, *operands[38:])
    return _both_ways(call, _sequence(call, x, forward), _sequence(call, other, backward, reverse=True))


def _rnn(call: Call, weight: Value, hidden_weight: Value, bias: Value, hidden: Variable, x: Value) -> Step:
    shares = linear(x, weight, bias)
    return lambda step: hidden.update(call.activated(shares.select(0, step) + linear(hidden.read(), hidden_weight)))


@converts("RNN UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(call: Call, x: Value, *operands: Any) -> Value:
    return _sequence(call, x, partial(_rnn, call, *operands))


@converts("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(call: Call, x: Value, *operands: Any) -> list[Value]:
    forward, backward = partial(_rnn, call, *operands[:4]), partial(_rnn, call, *operands[4:8])
    other = _backward_input(x, *operands[8:])
    return _both_ways(call, _sequence(call, x, forward), _sequence(call, other, backward, reverse=True))


@converts("SVDF")
def svdf(call: Call, x: Value, weight: Value, time_weight: Value, bias: Value | None, memory: Variable) -> Value:
    """A linear layer fills a queue for each filter. Each output weighs the queues of `Rank` filters."""
    (filters, length), batch = time_weight.shape, x.shape[0]
    units = filters // call.option("Rank")
    newest = rounded(linear(x, weight), memory.encoding).unsqueeze(2)
    queues = concat([memory.read().reshape(batch, filters, length), newest], 2).slice(2, 1, length + 1)
    queues, kernels = memory.update(queues).reshape(batch, units, -1), time_weight.reshape(units, 1, -1)
    y = convolve(queues, kernels, bias, [Sweep(kernels.shape[2])], units)
    # The integer kernel leaves its ReLU to saturation.
    return (rounded(y, call.result.encoding) if call.result.encoding else call.activated(y)).reshape(batch, units)

"""LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from requant.frontends.formulas.arithmetic import clamp
from requant.frontends.formulas.recurrent import Activation, Cell
from requant.frontends.onnx.call import CONVERTERS, Call, Converter, converts
from requant.frontends.value import Value, concat, stack


def _affine(call: Call, x: Value, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x.scale(alpha, beta)


# Each kind's activations, by their names in a Cell, and where PyTorch's gates lie among ONNX's.
_KINDS = {
    "LSTM": ({"gate": "Sigmoid", "candidate": "Tanh", "output": "Tanh"}, (0, 2, 3, 1)),
    "GRU": ({"gate": "Sigmoid", "candidate": "Tanh"}, (1, 0, 2)),
    "RNN": ({"candidate": "Tanh"}, (0,)),
}
_FORMULAS: dict[str, Converter] = {
    "Affine": _affine,
    "ScaledTanh": lambda call, x, alpha, beta: (x * alpha).function("tanh") * beta,
}
_PARAMETERS = {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1, "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


def activation(call: Call, name: str, *parameters: float) -> Activation:
    """An operator of one tensor that another names in an attribute, in any case."""
    known = {key.lower(): converter for key, converter in (CONVERTERS | _FORMULAS).items()}
    converter: Callable[..., Value] = known[name.lower()]
    return lambda x: converter(replace(call, name=name.capitalize()), x, *parameters)


def _activations(call: Call, names: Sequence[str], *lists: Sequence[float]) -> Iterator[Activation]:
    """Those that have an alpha or a beta take the next of each list."""
    counts = {name.lower(): count for name, count in _PARAMETERS.items()}
    supplies = [iter(numbers) for numbers in lists]
    for name in names:
        taken = [next(supply, None) for supply in supplies[: counts.get(name.lower(), 0)]]
        yield activation(call, name, *(number for number in taken if number is not None))


def _clipped(function: Activation, limit: float, x: Value) -> Value:
    return function(clamp(x, -limit, limit))


@converts("LSTM GRU RNN")
def recurrent(
    call: Call,
    x: Value,
    weights: Value,
    recurrences: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    initial_hidden: Value | None = None,
    initial_cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Any:
    (defaults, order), time, size = _KINDS[call.name], layout, recurrences.fixed(2)
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    call.scope.count(steps=x.fixed(time) * len(backwards))
    functions = _activations(call, activations or [*defaults.values()] * 2, activation_alpha, activation_beta)
    if lengths is not None:
        whole = lengths.is_constant and bool((lengths.tensor == x.shape[time]).all())
        lengths = None if whole else lengths.reshape(-1, 1).unsqueeze(time)
    zeros = x.lift(0.0).expand(x.shape[1 - time], size).unsqueeze(time)
    outputs, finals = [], []
    for index, reverse in enumerate(backwards):
        chosen: dict[str, Any] = {role: next(functions) for role in defaults}
        if clip is not None:
            chosen |= {role: partial(_clipped, f, clip) for role, f in chosen.items() if role != "output"}
        if biases is not None:
            both = biases.select(0, index).reshape(2, -1)
            chosen |= {"input_bias": both.select(0, 0), "hidden_bias": both.select(0, 1)}
        if peepholes is not None:
            chosen["peepholes"] = [peepholes.select(0, index).reshape(3, -1).select(0, gate) for gate in (0, 2, 1)]
        chosen |= {"order": order, "coupled": bool(input_forget), "resets_first": not linear_before_reset}
        cell = Cell(call.name.lower(), weights.select(0, index), recurrences.select(0, index), **chosen)
        initial = (initial_hidden, initial_cell)[: 1 + (call.name == "LSTM")]
        state = [zeros if part is None else part.slice(time, index, index + 1) for part in initial]
        hidden, last = cell.unroll(x, state, time, reverse, lengths)
        outputs.append(hidden)
        finals.append(last)
    return [lambda: stack(outputs, time + 1), *(partial(concat, parts, time) for parts in zip(*finals, strict=True))]

"""Resource variables, and the operators that run subgraphs. Those are inlined, and a loop is unrolled."""

from __future__ import annotations

from typing import Any

from requant.frontends.tflite.call import Call, converts, dtype_for
from requant.frontends.tflite.variables import Variable
from requant.frontends.value import NoCounterpartError, Value
from requant.ir.limits import MOST_RECURRENT_STEPS

converts("VAR_HANDLE")(lambda call: call.translation.variables.resource(call.operator))
converts("STABLEHLO_COMPOSITE")(lambda call, *xs: call.translation.call(call.option("DecompositionSubgraphIndex"), xs))


@converts("READ_VARIABLE")
def read(call: Call, variable: Variable) -> Value:
    """One that nothing initializes starts as zeros, as in TensorFlow Lite Micro."""
    if variable.initial is None and variable.written is None:
        variable.initial = call.filled(call.result.shape, dtype_for(call.result))
    return variable.read()


@converts("ASSIGN_VARIABLE")
def assign(call: Call, variable: Variable, x: Value) -> list[Value]:
    variable.written = x
    return []


@converts("CALL_ONCE")
def initialize(call: Call) -> list[Value]:
    call.translation.call(call.option("InitSubgraphIndex"), [])
    call.translation.variables.start_from_written()
    return []


@converts("IF")
def choose(call: Call, condition: Value, *arguments: Any) -> list[Any]:
    """With a condition that is known only at run time, both branches run."""
    translation, branches = call.translation, (call.option("ThenSubgraphIndex"), call.option("ElseSubgraphIndex"))
    if condition.is_constant:
        return translation.call(branches[not condition.tensor.item()], arguments)
    before = translation.variables.writes()
    if_true, if_false = (translation.call(branch, arguments) for branch in branches)
    if translation.variables.writes() != before:
        raise NoCounterpartError("its condition is computed at run time, and a branch writes a variable")
    if [x.shape for x in if_true] != [x.shape for x in if_false]:
        raise NoCounterpartError("its condition is computed at run time, and its branches give different shapes")
    return [condition.reshape().where(*pair) for pair in zip(if_true, if_false, strict=True)]


@converts("WHILE")
def loop(call: Call, *arguments: Any) -> list[Any]:
    carried = list(arguments)
    for _ in range(MOST_RECURRENT_STEPS + 1):
        (condition,) = call.translation.call(call.option("CondSubgraphIndex"), carried)
        if not condition.is_constant:
            raise NoCounterpartError("its number of steps is computed at run time")
        if not condition.tensor.item():
            return carried
        carried = call.translation.call(call.option("BodySubgraphIndex"), carried)
    raise NoCounterpartError(f"it is unrolled, and the limit is {MOST_RECURRENT_STEPS:,} steps")

"""The C for each operation that the CPU runs. Every size is a literal, so each is a few plain loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from requant.targets.ethos_u.deploy.steps import BOOL, FLOAT, Operation, Tensor

TYPES = {
    "bool": "uint8_t",
    **{name: f"{name}_t" for name in ("int8", "uint8", "int16", "uint16", "int32", "int64")},
    "float32": "float",
}
_EXPRESSIONS = {
    "Equal": "{0} == {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "Less": "{0} < {1}",
    "Max": "{0} < {1} ? {1} : {0}",
    "Min": "{1} < {0} ? {1} : {0}",
    "And": "{0} && {1}",
    "Or": "{0} || {1}",
    "Not": "!{0}",
    "Where": "{0} ? {1} : {2}",
    "Div": "{0} / {1}",
}
_ARITHMETIC = {"Add": "+", "Sub": "-", "Mul": "*"}


def statements(operation: Operation, address: Callable[[Tensor], str], refusal: str) -> list[str]:
    """One block, in which the operands are x0, x1, ... and the result is y. A bad value returns `refusal`."""
    inputs, (y,) = operation.inputs, operation.outputs
    if operation.kind == "Copy":
        return [f"memcpy({address(y)}, {address(inputs[0])}, {y.nbytes}u);"]
    declared = [
        *(f"const any_{x.dtype} *const x{n} = (const any_{x.dtype} *)({address(x)});" for n, x in enumerate(inputs)),
        f"any_{y.dtype} *const y = (any_{y.dtype} *)({address(y)});",
    ]
    return _block(f"/* {operation.kind} */", [*declared, *_body(operation, f"return {refusal};")])


def float_literal(value: float | None) -> str:
    """Nine digits name a float32 exactly."""
    return f"{np.float32(1 if value is None else value):.8e}f"


def _body(operation: Operation, refuse: str) -> list[str]:
    kind, inputs, (y,), attributes = operation.kind, operation.inputs, operation.outputs, operation.attributes
    x, axis, type = inputs[0], attributes.get("axis", 0), TYPES[y.dtype.name]
    each = (y.count,)
    match kind:
        case "Transpose":
            strides = [_strides(x.shape)[source] for source in attributes["order"]]
            return _loops(y.shape, f"y[{_dense(y.shape)}] = x0[{_index(strides)}];")
        case "Concat":
            (outer, size, inner), start = y.around(axis), 0
            lines: list[str] = []
            for n, piece in enumerate(inputs):
                row = piece.shape[axis] * inner
                copy = f"memcpy(y + i0 * {size * inner}u + {start}u, x{n} + i0 * {row}u, {row}u * sizeof *y);"
                lines, start = lines + _loops((outer,), copy), start + row
            return lines
        case "Gather":
            (outer, size, inner), count = x.around(axis), inputs[1].count
            source = f"x0 + (i0 * {size}u + (size_t)x1[i1]) * {inner}u"
            copy = f"memcpy(y + (i0 * {count}u + i1) * {inner}u, {source}, {inner}u * sizeof *y);"
            return _loops((outer, count), *_block(f"if (x1[i1] < 0 || x1[i1] >= {size})", [refuse]), copy)
        case "GatherElements":
            strides, index = _strides(x.shape), f"x1[{_dense(y.shape)}]"
            others = _index([0 if n == axis else stride for n, stride in enumerate(strides)])
            check = _block(f"if ({index} < 0 || {index} >= {x.shape[axis]})", [refuse])
            return _loops(y.shape, *check, f"y[{_dense(y.shape)}] = x0[{others} + (size_t){index} * {strides[axis]}u];")
        case "TopK":
            return _top_indices(x, y, axis, attributes["largest"])
        case "Dequantize":
            return _loops(each, f"y[i0] = {float_literal(x.scale)} * (float)(x0[i0] - ({x.zero_point}));")
        case "Quantize":
            code, limits = f"to_code(x0[i0], {float_literal(y.scale)}, {y.zero_point})", np.iinfo(y.dtype)
            return _loops(each, f"y[i0] = ({type})clamp({code}, {limits.min}, {limits.max});")
        case "Cast" if y.dtype == BOOL:
            return _loops(each, "y[i0] = x0[i0] != 0;")
        case "Cast":
            narrows = attributes["exact"] and y.dtype != FLOAT and not np.can_cast(x.dtype, y.dtype)
            check = _block(f"if (({TYPES[x.dtype.name]})y[i0] != x0[i0])", [refuse]) if narrows else []
            return _loops(each, f"y[i0] = ({type})x0[i0];", *check)
    operands = [f"x{n}[{_broadcast(operand.shape, y.shape)}]" for n, operand in enumerate(inputs)]
    if kind in _ARITHMETIC:  # C leaves a signed overflow undefined. An unsigned one wraps, as the simulator's does.
        wide = "" if y.dtype == FLOAT else f"(uint{max(8 * y.dtype.itemsize, 32)}_t)"
        value = f"{wide}{operands[0]} {_ARITHMETIC[kind]} {wide}{operands[1]}"
    else:
        value = _EXPRESSIONS[kind].format(*operands)
    check = _block(f"if ({operands[1]} == 0)", [refuse]) if kind == "Div" and y.dtype != FLOAT else []
    return _loops(y.shape, *check, f"y[{_dense(y.shape)}] = ({type})({value});")


def _top_indices(x: Tensor, y: Tensor, axis: int, largest: bool) -> list[str]:
    """An insertion sort that keeps only the best, so it needs no memory but the result's."""
    (outer, size, inner), count = x.around(axis), y.shape[axis]
    better = f"row[i2 * {inner}u] {'>' if largest else '<'} row[(size_t)best[(place - 1) * {inner}u] * {inner}u]"
    shift = _block(f"if (place < {count}u)", [f"best[place * {inner}u] = best[(place - 1) * {inner}u];"])
    return _loops(
        (outer, inner, size),
        f"const any_{x.dtype} *const row = x0 + i0 * {size * inner}u + i1;",
        f"any_{y.dtype} *const best = y + i0 * {count * inner}u + i1;",
        f"size_t place = i2 < {count}u ? i2 : {count}u;",
        *_block(f"for (; place > 0 && {better}; --place)", shift),
        *_block(f"if (place < {count}u)", [f"best[place * {inner}u] = ({TYPES[y.dtype.name]})i2;"]),
    )


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


def _loops(shape: Sequence[int], *body: str) -> list[str]:
    lines = list(body)
    for n, size in reversed(list(enumerate(shape))):
        lines = _block(f"for (size_t i{n} = 0; i{n} < {size}u; ++i{n})", lines)
    return lines


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _index(strides: Sequence[int]) -> str:
    return " + ".join(f"i{n}" + f" * {stride}u" * (stride != 1) for n, stride in enumerate(strides) if stride) or "0"


def _dense(shape: Sequence[int]) -> str:
    return _index(_strides(shape))


def _broadcast(shape: Sequence[int], result: Sequence[int]) -> str:
    shape = (1,) * (len(result) - len(shape)) + tuple(shape)
    return _index([stride * (size != 1) for size, stride in zip(shape, _strides(shape), strict=True)])

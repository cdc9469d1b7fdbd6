"""Sizes as tensors of the file. One that holds symbols is computed from the inputs' shapes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import sympy

from requant.errors import UnsupportedError
from requant.ir import Dim
from requant.targets.onnx.writer import QTensor, Writer

_VARIADIC = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Mod": "Mod", "PythonMod": "Mod"}


def sizes(w: Writer, dims: Sequence[Dim]) -> QTensor:
    """A rank-1 tensor."""
    if all(isinstance(dim, int) for dim in dims):
        return w.integers(dims)
    return w.emit("Concat", *(_size(w, sympy.sympify(dim)) for dim in dims), axis=0)


def reshape(w: Writer, x: QTensor, shape: Sequence[Dim]) -> QTensor:
    if sum(not isinstance(dim, int) for dim in shape) > 1:
        return w.select("Reshape", x, sizes(w, shape), allowzero=1)  # Otherwise a size of 0 copies the operand's.
    return w.select("Reshape", x, sizes(w, [dim if isinstance(dim, int) else -1 for dim in shape]))


def _size(w: Writer, size: sympy.Expr) -> QTensor:
    kind = type(size).__name__
    if size.is_Integer:
        return w.integers([int(size)])
    if size.is_Symbol:
        name, node = next(item for item in w.graph.inputs.items() if size in item[1].shape)
        axis = node.shape.index(size)
        return w.emit("Shape", QTensor(w.inputs[name]), start=axis, end=axis + 1)
    if kind == "ceiling":
        return _size(w, -sympy.floor(-size.args[0]))
    if kind == "FloorDiv":
        return _quotient(w, *size.args)
    numerator, denominator = (size.args[0] if kind == "floor" else size).as_numer_denom()
    if denominator != 1:
        return _quotient(w, numerator, denominator)
    if kind == "Pow" and size.exp.is_Integer:
        return w.emit("Pow", *(_size(w, part) for part in size.args))
    if kind in _VARIADIC:
        return reduce(lambda a, b: w.emit(_VARIADIC[kind], a, b), (_size(w, part) for part in size.args))
    raise UnsupportedError(f"The size {size} cannot be computed in ONNX. Take its axis out of `dynamic_shapes`.")


def _quotient(w: Writer, numerator: sympy.Expr, denominator: sympy.Expr) -> QTensor:
    """Rounded down: ONNX's Div rounds towards zero, and its Mod has the divisor's sign."""
    top, bottom = _size(w, numerator), _size(w, denominator)
    return w.emit("Div", w.emit("Sub", top, w.emit("Mod", top, bottom)), bottom)

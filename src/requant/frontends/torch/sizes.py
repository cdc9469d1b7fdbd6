"""PyTorch's symbolic sizes as plain sympy expressions in the symbols that name the inputs' free axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor

from requant.frontends.value import DataDependentError
from requant.ir import Dim, Shape
from requant.ir.types import plain

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "FloorDiv": lambda a, b: a // b,
    "CleanDiv": lambda a, b: a // b,
    "Mod": sympy.Mod,
    "PythonMod": sympy.Mod,
    "Max": sympy.Max,
    "Min": sympy.Min,
    "CeilToInt": sympy.ceiling,
    "FloorToInt": sympy.floor,
    "TruncToInt": sympy.floor,  # Sizes are not negative.
    "ToFloat": lambda a: a,
    "IntTrueDiv": lambda a, b: a / b,
    "FloatTrueDiv": lambda a, b: a / b,
    "PowByNatural": sympy.Pow,
}


class Sizes:
    def __init__(self) -> None:
        self._bound: dict[sympy.Symbol, Any] = {}

    def bind(self, size: object, meaning: Dim) -> None:
        """Record what `size` stands for, if it is new: one symbol, or a linear function of one."""
        if isinstance(size, torch.SymInt):
            unknown = size.node.expr.free_symbols - self._bound.keys()
            if size.node.expr in unknown:
                self._bound[size.node.expr] = sympy.sympify(meaning)
            elif len(unknown) == 1 and size.node.expr.is_polynomial():
                symbol, solved = unknown.pop(), sympy.Dummy()
                for solution in sympy.solve(size.node.expr.xreplace({**self._bound, symbol: solved}) - meaning, solved):
                    self._bound[symbol] = solution

    def knows(self, size: int | torch.SymInt) -> bool:
        return isinstance(size, int) or size.node.expr.free_symbols <= self._bound.keys()

    def dim(self, size: int | torch.SymInt) -> Dim:
        if not self.knows(size):
            raise DataDependentError
        return size if isinstance(size, int) else plain(self._rebuild(size.node.expr))

    def shape(self, example: Tensor) -> Shape:
        return tuple(map(self.dim, example.shape))

    def _rebuild(self, expression: Any) -> Any:
        if expression.is_Float:
            return sympy.Rational(str(float(expression)))
        if not expression.args:
            return self._bound.get(expression, expression)
        return _FUNCTIONS.get(type(expression).__name__, expression.func)(*map(self._rebuild, expression.args))

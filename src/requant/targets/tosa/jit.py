"""How the engines' loops are compiled: once, without the interpreter lock, and kept on disk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    try:
        return cast(Function, numba.njit(nogil=True, error_model="numpy", cache=True)(function))
    except RuntimeError:  # No folder that numba may write its cache to.
        return cast(Function, numba.njit(nogil=True, error_model="numpy")(function))

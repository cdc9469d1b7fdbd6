"""Inverses and determinants, and what follows from them."""

from __future__ import annotations

from typing import Any

import torch

from requant import ops
from requant.frontends.formulas.movement import triangle
from requant.frontends.formulas.products import matmul
from requant.frontends.torch.call import COMPLEX_CONVERTERS, Call, converts
from requant.frontends.value import NoCounterpartError, Value


def _inverse(x: Value) -> Value:
    return x.apply(ops.Inverse())


def _determinant(x: Value) -> Value:
    return x.apply(ops.Determinant())


def _factors() -> Value:
    raise NoCounterpartError("it factorizes a matrix")


converts(
    "cholesky linalg_cholesky_ex geqrf qr linalg_qr linalg_householder_product ormqr linalg_lstsq linalg_pinv "
    "linalg_lu linalg_lu_factor_ex _lu_with_info lu_unpack lu_solve linalg_lu_solve linalg_ldl_factor_ex "
    "linalg_ldl_solve svd _linalg_svd linalg_svdvals _linalg_eigh linalg_eigvalsh"
)(lambda call: _factors())
converts("linalg_eig linalg_eigvals _linalg_eigvals", COMPLEX_CONVERTERS)(lambda call: _factors())


def _with_status(call: Call, result: Value) -> Any:
    """The forms that end in `_ex` also say that no matrix was singular."""
    if not call.name.endswith("_ex"):
        return result
    *_, status = examples = call.node.meta["val"]
    return [result, *[_factors] * (len(examples) - 2), lambda: call.lift(0).expand(*call.sizes.shape(status))]


converts("inverse linalg_inv linalg_inv_ex")(lambda call, x: _with_status(call, _inverse(x)))
converts("det linalg_det")(lambda call, x: _determinant(x))
converts("_linalg_det")(lambda call, x: [_determinant(x), _factors, _factors])
converts("logdet")(lambda call, x: _determinant(x).function("log"))


@converts("slogdet linalg_slogdet _linalg_slogdet")
def signed_log_determinant(call: Call, x: Value) -> Any:
    determinant = _determinant(x)
    return [determinant.function("sign"), determinant.function("abs").function("log"), _factors, _factors]


@converts("linalg_solve linalg_solve_ex _linalg_solve_ex")
def solve(call: Call, matrix: Value, known: Value, left: bool) -> Any:
    if known.rank == 1 or known.shape == matrix.shape[:-1]:
        return _with_status(call, matmul(_inverse(matrix), known.unsqueeze(-1)))
    return _with_status(call, matmul(_inverse(matrix), known) if left else matmul(known, _inverse(matrix)))


def _triangular_inverse(x: Value, upper: bool, unit_diagonal: bool = False) -> Value:
    half = triangle(x, (1 if upper else -1) * unit_diagonal, upper=upper)
    return _inverse(half + x.lift(torch.eye(x.fixed(-1))) if unit_diagonal else half)


@converts("linalg_solve_triangular")
def solve_triangular(call: Call, matrix: Value, known: Value, upper: bool, left: bool, unit_diagonal: bool) -> Value:
    inverse = _triangular_inverse(matrix, upper, unit_diagonal)
    return matmul(inverse, known) if left else matmul(known, inverse)


@converts("triangular_solve")
def triangular_solve(call: Call, known: Value, matrix: Value, upper: bool, transposed: bool, unit: bool) -> Any:
    inverse = _triangular_inverse(matrix, upper, unit)
    solution = matmul(inverse.transpose() if transposed else inverse, known)
    return [solution, lambda: matrix.expand(*solution.shape[:-2], *matrix.shape[-2:])]


@converts("cholesky_inverse")
def cholesky_inverse(call: Call, factor: Value, upper: bool) -> Value:
    inverse = _triangular_inverse(factor, upper)
    return matmul(inverse, inverse.transpose()) if upper else matmul(inverse.transpose(), inverse)


converts("cholesky_solve")(lambda call, known, factor, upper: matmul(cholesky_inverse(call, factor, upper), known))

"""Linear algebra. The custom calls named `anygpu_...` come from this platform's own lowering rules."""

from __future__ import annotations

import math

from anygpu.compiler.frontend.elements import Element
from anygpu.compiler.frontend.operation import Operation
from anygpu.compiler.frontend.registry import custom_call, rule
from anygpu.compiler.frontend.rules.control import host_call
from anygpu.compiler.frontend.tensor import Tensor, decode, encode, full
from anygpu.compiler.library.linalg import jacobi
from anygpu.compiler.library.linalg.lu import lu, permutation_of
from anygpu.compiler.library.linalg.matrices import COLUMNS, adjoint, take, transpose
from anygpu.compiler.library.linalg.qr import householder_product, qr
from anygpu.compiler.library.linalg.triangular import cholesky_upper, solve_lower, solve_upper
from anygpu.compiler.library.linalg.tridiagonal import solve_tridiagonal
from anygpu.compiler.library.maths import Expr, Number, where
from anygpu.errors import UnsupportedError


def _stack(op: Operation, x: Tensor, own_axes: int = 2) -> Number:
    """With one batch axis. Vectors become single rows."""
    shape = (math.prod(x.shape[:-own_axes]), 1 if own_axes == 1 else x.shape[-2], x.shape[-1])
    return decode(op.g, x.map(lambda part: op.g.reshape(part, shape)))


def _results(op: Operation, *stacks: Number) -> list[Tensor]:
    def shaped(x: Number, shape: tuple[int, ...]) -> Number:
        return x.map(lambda part: op.g.reshape(part, shape))

    return [encode(shaped(x, shape), element) for x, (element, shape) in zip(stacks, op.results, strict=True)]


def _empty(op: Operation) -> list[Tensor]:
    return [full(op.g, shape, 0, element) for element, shape in op.results]


def _unmoved_rows(op: Operation) -> Tensor:
    shape = op.results[-1].shape
    return Tensor.of(op.g.iota(shape, len(shape) - 1))


@rule("cholesky")
def cholesky(op: Operation, a: Tensor) -> list[Tensor]:
    if not a.size:
        return _empty(op)
    if op.flag("lower"):
        return _results(op, transpose(cholesky_upper(op.context.blocking, transpose(_stack(op, a)))))
    return _results(op, cholesky_upper(op.context.blocking, _stack(op, a)))


@rule("triangular_solve")
def triangular_solve(op: Operation, matrix: Tensor, sides: Tensor) -> list[Tensor]:
    if not sides.size:
        return _empty(op)
    a, b, lower, left = _stack(op, matrix), _stack(op, sides), op.flag("lower"), op.flag("left_side")
    if op.case("transpose_a") == "ADJOINT":
        a = a.conj()
    # Solving from the right is solving the transposed system from the left.
    if (op.case("transpose_a") == "NO_TRANSPOSE") != left:
        a, lower = transpose(a), not lower
    solve = solve_lower if lower else solve_upper
    x = solve(op.context.blocking, a, b if left else transpose(b), unit=op.flag("unit_diagonal"))
    return _results(op, x if left else transpose(x))


@custom_call("anygpu_lu", "LuDecomposition")
def lu_decomposition(op: Operation, a: Tensor) -> list[Tensor]:
    return _results(op, *lu(op.context.blocking, _stack(op, a))) if a.size else [*_empty(op)[:2], _unmoved_rows(op)]


@custom_call("anygpu_lu_pivots_to_permutation")
def pivots_to_permutation(op: Operation, pivots: Tensor) -> list[Tensor]:
    if not pivots.size:
        return [_unmoved_rows(op)]
    return _results(op, permutation_of(op.context.blocking, _stack(op, pivots, 1).re, op.result.shape[-1]))


@custom_call("Qr")
def qr_decomposition(op: Operation, a: Tensor) -> list[Tensor]:
    return _results(op, *qr(op.context.blocking, _stack(op, a))) if a.size else _empty(op)


@custom_call("ProductOfElementaryHouseholderReflectors")
def product_of_reflectors(op: Operation, a: Tensor, taus: Tensor) -> list[Tensor]:
    return (
        _results(op, householder_product(op.context.blocking, _stack(op, a), _stack(op, taus, 1)))
        if a.size
        else _empty(op)
    )


@custom_call("anygpu_tridiagonal_solve")
def tridiagonal_solve(op: Operation, lower: Tensor, main: Tensor, upper: Tensor, b: Tensor) -> list[Tensor]:
    if not b.size:
        return _empty(op)
    system = *(transpose(_stack(op, x, 1)) for x in (lower, main, upper)), _stack(op, b)
    return _results(op, solve_tridiagonal(op.context.blocking, *system, perturb=bool(op.config["perturb_singular"])))


@custom_call("anygpu_lapack")
def lapack(op: Operation, *operands: Tensor) -> list[Tensor]:
    routine, (*_, rows, columns) = op.config["routine"], operands[0].shape
    largest = (
        op.context.choices.largest_jacobi_order if op.context.options.allow_host_operations else jacobi.LARGEST_ORDER
    )
    if routine in ("eigh", "svd") and not operands[0].size:
        return [_identities(op, *result) for result in op.results]
    if routine in ("eigh", "svd") and max(rows, columns) <= largest:
        return (_eigh if routine == "eigh" else _svd)(op, _stack(op, operands[0]))
    if not op.context.options.allow_host_operations:
        raise UnsupportedError(
            f"{op.config['routine']} runs on the host, which ANYGPU_HOST_OPS=forbid rules out. Set it to allow"
        )
    return host_call(op.g, "lapack", op.config, operands, op.results)


def _identities(op: Operation, element: Element, shape: tuple[int, ...]) -> Tensor:
    """Of an empty matrix, the only result that can have elements is a whole basis of its other side."""
    zeros = full(op.g, shape, 0, element)
    if not zeros.size:
        return zeros
    row, column = (Expr(op.g, op.g.iota(shape, len(shape) - back)) for back in (2, 1))
    return encode(where(row.eq(column), 1, decode(op.g, zeros)), element)


def _subset(op: Operation, *stacks: Number) -> list[Number]:
    """The columns that were asked for."""
    first, end = op.config["subset_by_index"] or (0, 0)
    is_whole = end - first in (0, min(x.shape[COLUMNS] for x in stacks))
    return [x if is_whole else take(x, COLUMNS, first, end - first) for x in stacks]


def _eigh(op: Operation, a: Number) -> list[Tensor]:
    return _results(op, *_subset(op, *jacobi.eigh(op.context.blocking, a, lower=op.config["lower"])))


def _svd(op: Operation, a: Number) -> list[Tensor]:
    is_wide, size = a.shape[1] < a.shape[2], (max if op.config["full_matrices"] else min)(a.shape[1:])
    values, u, v = _subset(op, *jacobi.svd(op.context.blocking, adjoint(a) if is_wide else a, columns_of_u=size))
    u, v = (v, u) if is_wide else (u, v)
    return _results(op, *([values, u, adjoint(v)] if op.config["compute_uv"] else [values]))

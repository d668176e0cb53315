"""The check for each optional feature. It is compiled for a Target that has no other."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anygpu.compiler.emit.languages import LANGUAGES
from anygpu.compiler.legalize.passes import legalize
from anygpu.errors import AnygpuError
from anygpu.ir.dtypes import DType
from anygpu.ir.evaluate_functions import evaluate_function
from anygpu.ir.functions import Fn
from anygpu.ir.kernel.builder import KernelBuilder, literal
from anygpu.ir.kernel.index import lane_numbers
from anygpu.ir.kernel.nodes import Buffer, Operand
from anygpu.ir.plan import steps as ir
from anygpu.ir.target import MatrixUnit
from anygpu.plugin.guard import features
from anygpu.plugin.guard.cases import CASES, Case, judged_by_jax
from anygpu.plugin.guard.judging import Judge
from anygpu.runtime.comparison import difference

_LONG_LOOP = 100_000


def check_feature(feature: str, judge: Judge) -> None:
    if feature in _CHECKS:
        _CHECKS[feature](judge)
    else:
        _matrices(judge, *judge.target.matrix_units)


def check_long_loops(judge: Judge) -> None:
    def count(k: KernelBuilder, steps: Operand) -> Operand:
        total = k.variable(literal(0, DType.I32))
        with k.loop(k.symbol(steps, 0, _LONG_LOOP)) as step:
            k.assign([total], [k.apply(Fn.MAX, total, k.value_of(step + 1))])
        return total

    (taken,) = _run_kernel(count, judge, np.array([_LONG_LOOP], np.int32))
    if taken != _LONG_LOOP:
        raise AnygpuError(f"a loop of {_LONG_LOOP:,} steps ended after {taken:,}, as on old versions of lavapipe")


def product_case(dtype: DType, m: int, n: int, k: int, *, is_transposed: bool = False) -> Case:
    """Return an exact product with 32-bit sums. If it `is_transposed`, both operands lie the other way in memory."""

    def product(a: Array, b: Array) -> Array:
        a, b = (a.T, b.T) if is_transposed else (a, b)
        return jnp.matmul(a, b, preferred_element_type=jnp.float32 if dtype.is_float else jnp.int32)

    return judged_by_jax(product, *([(k, m), (n, k)] if is_transposed else [(m, k), (k, n)]), dtype=dtype.value)


def attention_case(dtype: DType, heads: int, queries: int, keys: int, depth: int) -> Case:
    """Return attention written out, since JAX's own asks for a product of f16 that its CPU lacked before 0.11."""

    def attend(q: Array, k: Array, v: Array) -> Array:
        return jax.nn.softmax(jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) / 2).astype(v.dtype) @ v

    shapes = ((heads, length, depth) for length in (queries, keys, keys))
    return judged_by_jax(attend, *shapes, dtype=dtype.value, is_exact=False)


def _wide_loads(judge: Judge) -> None:
    for dtype in CASES["map"]["wide"].dtypes:
        judge.require("map, wide", CASES["map"]["wide"], dtype)
    judge.require("matmul, wide", CASES["matmul"]["wide"])


def _subgroups(judge: Judge) -> None:
    for schedule, name in (("reduce", "rows"), ("chained reductions", "argmax"), ("scan", "long rows")):
        judge.require(f"{schedule}, {name}", CASES[schedule][name])


def _halves(judge: Judge) -> None:
    def there_and_back(bits: Array) -> list[Array]:
        wide = lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)
        # These make ties, and what lies just beyond them.
        rounded = [(wide * factor).astype(jnp.float16) for factor in (1.5, 1 + 2.0**-11, -1 - 2.0**-11 - 2.0**-20)]
        return [lax.bitcast_convert_type(x, f"int{8 * x.itemsize}") for x in (wide, *rounded)]

    # These are all the positive numbers, with the denormals and infinity.
    judge.require("rounding", judged_by_jax(there_and_back, np.arange(0x7C01, dtype=np.int16)))


def _fma(judge: Judge) -> None:
    for dtype in (DType.F32, DType.F64) if judge.target.has_f64 else (DType.F32,):
        step = np.finfo(dtype.numpy).eps
        a, c = (np.array([x], dtype.numpy) for x in (1 + step, -1 - 2 * step))
        got = _run_kernel(lambda k, a, c: k.apply(Fn.FMA, a, a, c), judge, a, c)
        _require("rounding once", difference(got, np.array([step * step])))


def _dots(fn: Fn, term: DType, sums: DType, judge: Judge) -> None:
    numbers = np.random.default_rng(0).integers(-128, 128, (3, 64))
    operands = *(x.astype(term.numpy).view(sums.numpy)[:16] for x in numbers[:2]), numbers[2, :16].astype(sums.numpy)
    got = _run_kernel(lambda k, *words: k.apply(fn, *words), judge, *operands, lanes=16)
    _require("dot products", difference(got, evaluate_function(fn, sums, *operands)))


def _doubles(judge: Judge) -> None:
    judge.require("f64 functions", CASES["map"]["functions"], "float64")
    judge.require("f64 matmul", CASES["matmul"]["plain"], "float64")
    if judge.target.fuses_multiply_add:
        _fma(judge)


def _rough_exp(judge: Judge) -> None:
    x = np.array([*np.linspace(-80, 80, 1001), *-np.geomspace(1e-7, 1, 100), -1e4, -3e38, -np.inf, np.nan], np.float32)
    got, exact = _run_kernel(lambda k, x: k.apply(Fn.ROUGH_EXP, x), judge, x), np.exp(x.astype(float))
    _require("exponentials", difference(got, exact, (4 + 2 * np.minimum(abs(x), 80)) * np.finfo(np.float32).eps))


def _matrices(judge: Judge, unit: MatrixUnit) -> None:
    """Try each operand in both its layouts, with edges along every side."""
    plain = product_case(unit.operands, 80, 48, 112)
    turned = judged_by_jax(lambda a, b: plain.function(jnp, a.T, b.T), (112, 80), (48, 112), dtype=unit.operands.value)
    for case in (plain, turned):
        judge.require("matmul", case)
    # Attention scales its sums. It keeps the scores of many queries in registers, and shares those of a few.
    for queries in (40, 3) if unit.operands.is_float else ():
        judge.require("attention", attention_case(unit.operands, 1, queries, 136, 32))


def _require(name: str, fault: str) -> None:
    if fault:
        raise AnygpuError(f"the check `{name}` gave {fault}")


def _run_kernel(body: Callable[..., Operand], judge: Judge, *arrays: Any, lanes: int = 1) -> Any:
    """Return `body(builder, *elements)` for each place in the arrays, in their own type."""
    dtype, size, count, target = DType.of(arrays[0].dtype), arrays[0].size, len(arrays), judge.target
    k = KernelBuilder(size // lanes)
    place = k.group * lanes + lane_numbers(lanes)
    k.buffers += (Buffer(dtype, size) for _ in range(count + 1))
    k.store(k.buffers[-1], place, body(k, *(k.load(buffer, place) for buffer in k.buffers[:-1])))
    code = LANGUAGES[target.dialect].emit(legalize(k.kernel("check"), target), "check", target)
    spec = ir.ArraySpec(dtype.value, (size,))
    steps = ir.Allocate(count, arrays[0].nbytes), ir.Launch(0, tuple(range(count + 1)), (), (k.groups, 1, 1), (1, 1, 1))
    plan = ir.Plan("check", (spec,) * count, (spec,), (count,), (), count + 1, (), (code,), steps)
    return judge.load(plan).results(judge.upload(arrays))[0]


_CHECKS: dict[str, Callable[[Judge], None]] = {
    features.WIDE_LOADS: _wide_loads,
    features.BYTE_DOTS: functools.partial(_dots, Fn.DOT_BYTES, DType.I8, DType.I32),
    features.BF16_DOTS: functools.partial(_dots, Fn.DOT_BF16, DType.BF16, DType.F32),
    features.SUBGROUPS: _subgroups,
    features.F16: _halves,
    features.FMA: _fma,
    features.F64: _doubles,
    features.ROUGH_EXP: _rough_exp,
}

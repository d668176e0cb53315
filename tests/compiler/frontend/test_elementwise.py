"""Arithmetic at ordinary and at awkward values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from frontend_support import assert_matches_cpu, assert_same, import_function, nodes_of, random_array, run_function
from jax import lax

from anygpu.ir.graph import ops

AWKWARD = [0.0, -0.0, 1, -1, 0.5, -2.5, 1e-20, -3e-8, 30, -100, 1e30, np.inf, -np.inf, np.nan]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
def test_integer_corners(dtype):
    limits = np.iinfo(dtype)
    values = np.array([0, 1, 2, 7, limits.bits, limits.max, limits.min, -1 if limits.min else 3], dtype)
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.lt, lax.mulhi]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    unary = [lax.neg, lax.sign, lax.clz, lax.population_count, lax.bitwise_not, jnp.abs]
    assert_matches_cpu(lambda a, b: [f(a, b) for f in binary] + [f(a) for f in unary], *np.meshgrid(values, values))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_exact_float_functions(dtype):
    binary = [lax.add, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.ge, lax.ne]
    unary = [lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite, jnp.signbit]
    unary += [lambda x, to=to: x.astype(to) for to in ("bool", "int8", "uint32", "int64")]
    a, b = np.meshgrid(*[np.array(AWKWARD, dtype)] * 2)
    a, b = (np.where(abs(x) == np.array(1e-20, dtype), np.array(3, dtype), x) for x in (a, b))  # no subnormal results
    assert_matches_cpu(lambda a, b: [f(a, b) for f in binary] + [f(a) for f in unary], a, b)


SPECIAL = {
    lax.asin: np.arcsin,
    lax.acos: np.arccos,
    lax.atan: np.arctan,
    lax.sinh: np.sinh,
    lax.cosh: np.cosh,
    lax.asinh: np.arcsinh,
    lax.acosh: np.arccosh,
    lax.atanh: np.arctanh,
    lax.erf: scipy.special.erf,
    lax.erfc: scipy.special.erfc,
    lax.erf_inv: scipy.special.erfinv,
    lax.logistic: scipy.special.expit,
    lax.bessel_i1e: scipy.special.i1e,
}


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-5), ("float64", 1e-12)])
def test_special_functions(dtype, rtol):
    x = np.concatenate([AWKWARD, random_array((50,))]).astype(dtype)
    with np.errstate(all="ignore"):
        want = [oracle(x.astype(float)).astype(dtype) for oracle in SPECIAL.values()]
    assert_same(run_function(lambda x: [f(x) for f in SPECIAL], x), want, rtol, 1e-37)


def test_gamma_functions():
    x = np.linspace(0.1, 20, 30)
    got = run_function(lambda x: [lax.lgamma(x), lax.digamma(x), lax.polygamma(2.0, x), lax.zeta(x + 1, x)], x)
    special = scipy.special
    assert_same(got, [special.gammaln(x), special.digamma(x), special.polygamma(2, x), special.zeta(x + 1, x)], 1e-10)


def test_a_long_function_is_one_shared_body():
    graph = import_function(lambda x, y: lax.sinh(x).sum() + lax.sinh(y).sum(), np.ones(3), np.ones(4)).graph
    first, second = (node.op for node in graph.nodes if isinstance(node.op, ops.Map))
    assert first.body is second.body


COMPLEX = {
    **{getattr(jnp, name): getattr(np, name) for name in ("exp", "expm1", "log", "sqrt", "abs", "square")},
    **{getattr(jnp, name): getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "arcsin", "arccosh")},
    jnp.log1p: lambda z: np.where(abs(z) < 1e-4, z - z * z / 2 + z**3 / 3 - z**4 / 4, np.log(1 + z.astype("G"))),
    lax.rsqrt: lambda z: 1 / np.sqrt(z),
    lax.sign: lambda z: z / abs(z),
    lambda z: z ** (0.3 - 0.2j): lambda z: z ** (0.3 - 0.2j),
    lambda z: z[::-1] / z: lambda z: z[::-1] / z,
}


@pytest.mark.parametrize(("dtype", "rtol"), [("complex64", 2e-6), ("complex128", 1e-14)])
def test_complex_functions(dtype, rtol):
    parts = [1e-12, -3e-5, 0.6, -0.8, 1.25, -7, 45]
    z = np.array([complex(a, b) for a, b in itertools.product(parts, parts)], dtype)
    got = run_function(lambda z: [f(z) for f in COMPLEX], z)
    want = [oracle(z.astype(complex)).astype(x.dtype) for oracle, x in zip(COMPLEX.values(), got, strict=True)]
    assert_same(got, want, rtol)


def test_complex_functions_near_the_ends_of_the_range():
    z = np.complex64([3e38 + 1e38j, -2e38 - 1j, 1e-36 + 2e-36j, -1e-30j])
    got = run_function(lambda z: [jnp.sqrt(z), jnp.log(z), jnp.abs(z), (z / 4) / (z / 2)], z)
    wide = z.astype(complex)
    want = [np.sqrt(wide), np.log(wide), np.abs(wide), np.full(4, 0.5)]
    assert_same(got, [y.astype(x.dtype) for x, y in zip(got, want, strict=True)], 1e-6)


def test_complex_zeros_and_infinities():
    z = np.complex64([0, np.inf, -np.inf, -4, complex(-4, -0.0), 200, complex(1, np.inf)])
    assert_matches_cpu(lambda z: [jnp.sqrt(z), jnp.log(z), jnp.abs(z)], z, rtol=1e-6)
    assert_matches_cpu(lambda z: [jnp.exp(z), jnp.tanh(z), z ** z[0], (2 + z[0]) / z], z[:-1], rtol=1e-6)


def test_complex_order_is_lexicographic():
    a, b = np.meshgrid(*[np.complex64([1 + 2j, 1 - 1j, -3 + 9j])] * 2)
    assert_matches_cpu(lambda a, b: [lax.max(a, b), lax.min(a, b), a == b, a != b, jnp.sort(a), a.max(0)], a, b)


def test_booleans_take_only_logical_functions():
    a, b = np.meshgrid(*[np.array([False, True])] * 2)
    function = lambda a, b: [a + b, a * b, jnp.maximum(a, b), a < b, a.any(0), a.min(1), a @ b]  # noqa: E731
    assert_matches_cpu(function, a, b)
    assert not [n for n in nodes_of(import_function(function, a, b).graph, ops.Dot) if not n.inputs[0].dtype.is_integer]

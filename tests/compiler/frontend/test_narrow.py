"""Narrow types: every bit pattern, against ml_dtypes and JAX's CPU."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from frontend_support import assert_matches_cpu, assert_same, run_function
from jax import lax

from anygpu.compiler.frontend.elements import BY_NAME

FLOATS = [name for name, e in BY_NAME.items() if e.kind == "float" and e.is_narrow and hasattr(jnp, name)]
INTEGERS = ["int2", "uint2", "int4", "uint4"]


def every_value(name):
    element = BY_NAME[name]
    return np.arange(1 << element.bits).astype(element.storage.numpy).view(name)


def cast(x, dtype):
    with np.errstate(all="ignore"):
        return x.astype(dtype)


@pytest.mark.parametrize("name", FLOATS)
def test_every_float_widens_exactly(name):
    x = every_value(name)
    assert_same(run_function(lambda x: x.astype(np.float32), x), [cast(x, np.float32)])


@pytest.mark.parametrize("name", FLOATS)
def test_rounding_at_and_around_every_tie(name):
    values = np.unique(cast(every_value(name), float))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    ties = cast((values[1:] + values[:-1]) / 2, np.float32)
    special = np.float32([np.inf, -np.inf, 0, -0.0, 3e38, -3e38, *([np.nan] * (BY_NAME[name].bits >= 8))])
    x = np.concatenate(
        [cast(values, np.float32), ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), special]
    )
    assert_same(run_function(lambda x: x.astype(name), x), [cast(x, name)])


@pytest.mark.parametrize(
    ("x", "name", "want"),
    [
        (np.float64([1 + 2**-8 + 2**-40, -1 - 2**-8 - 2**-40, 1 + 2**-8]), "bfloat16", [1 + 2**-7, -1 - 2**-7, 1]),
        (np.float64([1 + 3 * 2**-11 - 2**-40, 1e300, np.nan]), "float16", [1 + 2**-10, np.inf, np.nan]),
        (np.int32([2**30 + 2**22 + 1, -(2**31), 2**31 - 1]), "bfloat16", [2**30 + 2**23, -(2**31), 2**31]),
        (np.uint64([2**63 + 2**55 + 1, 2**64 - 1, 0]), "bfloat16", [2.0**63 + 2.0**56, 2.0**64, 0]),
    ],
)
def test_wide_values_round_once(x, name, want):
    with jax.enable_x64():
        assert_same(run_function(lambda x: x.astype(name), x), [np.array(want, name)])


@pytest.mark.parametrize("name", INTEGERS)
def test_every_pair_of_small_integers(name):
    a, b = np.meshgrid(every_value(name), every_value(name))
    limits = ml_dtypes.iinfo(name)
    wide_a, wide_b, span = a.astype(int), b.astype(int), limits.max - limits.min + 1
    count = wide_b % span
    cases = {
        lax.add: wide_a + wide_b,
        lax.mul: wide_a * wide_b,
        lax.max: np.maximum(wide_a, wide_b),
        lax.div: np.where(wide_b == 0, -1, np.trunc(wide_a / np.where(wide_b == 0, 1, wide_b)).astype(int)),
        lax.shift_left: wide_a << count,
        lax.shift_right_logical: (wide_a % span) >> count,
        lax.shift_right_arithmetic: ((wide_a + span // 2) % span - span // 2) >> count,
        lambda a, _: lax.population_count(a): np.bitwise_count(wide_a % span).astype(int),
        lambda a, _: lax.clz(a): limits.bits - np.frexp(wide_a % span)[1],
    }
    got = run_function(lambda a, b: [function(a, b) for function in cases], a, b)
    assert_same(got, [((want - limits.min) % span + limits.min).astype(name) for want in cases.values()])


def test_floats_saturate_to_small_integers():
    x = np.float32([-100, -7.9, np.nan, 7.9, 15.5, np.inf])
    got = run_function(lambda x: [x.astype("int4"), x.astype("uint4")], x)
    assert [each.tolist() for each in got] == [[-8, -7, 0, 7, 7, 7], [0, 0, 0, 7, 15, 15]]


@pytest.mark.parametrize(
    ("source", "target"),
    [("float32", "uint8"), ("uint8", "float32"), ("bfloat16", "int16"), ("uint16", "int4"), ("uint4", "int32")],
)
def test_bitcasts_between_widths(source, target):
    pieces = max(BY_NAME[target].bits // BY_NAME[source].bits, 1)
    x = np.arange(1, 1 + 3 * pieces).reshape(3, pieces).astype(source)
    assert_matches_cpu(lambda x: lax.bitcast_convert_type(x, target), x)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_reduce_precision_of_every_value(name):
    formats = [(5, 2), (4, 3), (8, 4), (2, 1), (5, 10)]
    assert_matches_cpu(lambda x: [lax.reduce_precision(x, *each) for each in formats], every_value(name))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_next_after_of_every_value(name):
    x = every_value(name)
    for goal in (-3, 0, 3):
        y = np.full_like(x, goal)
        with np.errstate(all="ignore"):
            want = np.where(x == y, y, np.nextafter(x, y))  # older NumPy keeps the sign of x's zero
        assert_same(run_function(lax.nextafter, x, y), [want])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "int4", "complex64", "bool", "uint8"])
@pytest.mark.parametrize("length", [1, 5, 110])
def test_constants_keep_their_bits(name, length):
    values = np.resize([1, 0, 3, np.nan if "float" in name else 2, 1 / 3], length).astype(name)
    assert_same(run_function(lambda: jnp.asarray(values)), [values])


def test_sums_accumulate_in_float32():
    x = np.ones(1000, "bfloat16")
    zero = np.zeros((), "bfloat16")
    total, running, product = run_function(lambda x: (lax.reduce(x, zero, lax.add, [0]), lax.cumsum(x), x @ x), x)
    assert total == running[-1] == product == 1000

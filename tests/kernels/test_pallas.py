"""Pallas calls: what they compute, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frontend_support import run_function
from jax.experimental import pallas as pl
from pallas_cases import CASES, check, like


@pytest.mark.parametrize("name", CASES)
def test_case_on_the_numpy_twin(name):
    check(name, run_function)


@pytest.mark.parametrize("name", CASES)
def test_case(name, schedule):
    check(name)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (lambda x, out: pl.debug_print("{}", x[0, 0]), "debug_print"),
        (lambda x, out: out.set(jnp.linalg.eigvals(x[...]).real + x[...]), "eig"),
    ],
)
def test_what_is_unsupported_is_named(kernel, name):
    x = np.eye(4, dtype=np.float32)
    with pytest.raises(Exception, match=rf"{name}.*test_pallas.py:\d+"):
        jax.jit(pl.pallas_call(kernel, like(x)))(x)


def test_a_run_time_index_under_strict_promotion():
    def pick(index, x, result):
        result[...] = x[index[0]]

    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    with jax.numpy_dtype_promotion("strict"):
        np.testing.assert_array_equal(pl.pallas_call(pick, jax.ShapeDtypeStruct((4,), x.dtype))(np.int32([2]), x), x[2])

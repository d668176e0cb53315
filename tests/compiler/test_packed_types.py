"""4-bit and 2-bit arrays take their own size, and are right however odd their shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

TYPES = [jnp.int4, jnp.uint2, jnp.float4_e2m1fn]


def array(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-8, 8, shape).astype(np.int8).astype(dtype)


@pytest.mark.parametrize(("dtype", "mebibytes"), [(jnp.int4, 8), (jnp.uint2, 4)])
def test_size_on_the_device(dtype, mebibytes):
    device = jax.devices()[0]
    for x in (jax.device_put(np.ones(1 << 24, dtype)), jnp.ones(1 << 24, dtype)):
        held = x.block_until_ready().device.memory_stats()["bytes_in_use"]
        assert int(x.astype(int).sum()) == 1 << 24
        before = device.memory_stats()["bytes_in_use"]
        x.delete()
        assert before - device.memory_stats()["bytes_in_use"] == mebibytes << 20 <= held


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (7,), (3, 11), (301, 501)])
def test_transfers(dtype, shape):
    x = array(shape, dtype)
    assert_array_equal(jax.device_put(x), x, strict=True)
    assert_array_equal(jax.device_put(x.T), x.T)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(5, 7), (131, 257)])
def test_slices_scatters_loops_and_donation(schedule, dtype, shape):
    def function(x, y, rows):
        updated = lax.dynamic_update_slice(x, y[1:4, 2:5], (rows[0], 3))
        rolled = lax.fori_loop(0, 3, lambda i, z: z.at[i].set(z[i + 1]), y)
        others = y[1::2, 3:], y.T, y[rows], rolled, jnp.concatenate([y, y[:1]]), jnp.asarray(constant)[rows[1]]
        return updated.at[rows].set(y[:3]), others

    x, y, rows, constant = array(shape, dtype), array(shape, dtype, 1), np.int32([1, 4, 2]), array((5, 3), dtype, 2)
    given = jax.device_put(x)
    got = jax.jit(function, donate_argnums=0)(given, y, rows)
    x[1:4, 3:6], x[rows] = y[1:4, 2:5], y[:3]
    others = y[1::2, 3:], y.T, y[rows], np.concatenate([y[1:4], y[3:]]), np.concatenate([y, y[:1]]), constant[4]
    jax.tree.map(assert_array_equal, got, (x, others))
    assert given.is_deleted()

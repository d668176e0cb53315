"""Layouts and kinds of memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from numpy.testing import assert_array_equal
from support import run_script

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def memory(kind="device"):
    return jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind=kind)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, jnp.bfloat16])
def test_a_layout_is_kept_and_told(dtype):
    turned, x = Format(Layout((2, 0, 1), ()), memory()), X.astype(dtype)
    y = jax.jit(lambda x: x + 1, out_shardings=turned)(x)
    assert y.format.layout.major_to_minor == (2, 0, 1)
    assert_array_equal(y, x + 1)
    assert_array_equal(jax.device_put(x, turned), x)
    z = jax.jit(lambda y: y * 2)(y)
    assert z.format.layout.major_to_minor == (0, 1, 2)
    assert_array_equal(z, 2 * x + 2)


def test_a_tiled_layout_is_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match="tiled layout"):
        jax.jit(jnp.negative, out_shardings=Format(Layout((0, 1, 2), ((8, 128),)), memory()))(X)


@pytest.mark.parametrize("kind", ["pinned_host", "unpinned_host"])
def test_an_array_on_the_host_takes_no_device_memory(kind):
    x = jnp.ones(1 << 20).block_until_ready()
    before = x.device.memory_stats()["bytes_in_use"]
    y = jax.device_put(x, memory(kind)).block_until_ready()
    assert (y.sharding.memory_kind, x.device.memory_stats()["bytes_in_use"]) == (kind, before)
    assert_array_equal(jax.device_put(y, memory()) + 1, x + 1)


def test_an_offloaded_optimiser_has_one_array_on_the_device_at_a_time():
    def step(weights, moments):
        moments = [0.5 * jax.device_put(m, memory()) + w for w, m in zip(weights, moments, strict=True)]
        return [m.sum() for m in moments], moments

    weights = [np.full(1 << 16, i, np.float32) for i in range(8)]
    moments = jax.device_put(weights, memory("pinned_host"))
    compiled = jax.jit(step, out_shardings=(memory(), memory("pinned_host"))).lower(weights, moments).compile()
    sums, moments = compiled(weights, moments)
    assert (sums[2], np.asarray(moments[2])[0]) == (3 << 16, 3)
    assert moments[2].sharding.memory_kind == "pinned_host"
    analysis = compiled.memory_analysis()
    assert analysis.host_argument_size_in_bytes == analysis.host_output_size_in_bytes == 8 * weights[0].nbytes
    assert analysis.temp_size_in_bytes < 3 * weights[0].nbytes


@pytest.mark.slow
def test_a_transposed_result_of_several_devices_stays_as_it_lies_if_we_may_choose():
    source = """
        import jax, jax.numpy as jnp, numpy as np
        from jax.experimental.layout import Format, Layout

        halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
        both = jax.jit(lambda x: (x.transpose(1, 2, 0), x + x), out_shardings=Format(Layout.AUTO))
        for dtype in np.float32, np.complex64, jnp.int4:
            x = (np.arange(48).reshape(4, 3, 4) % 3).astype(dtype)
            for given, order in (jax.device_put(x, halves), (2, 0, 1)), (x, (0, 1, 2)):
                turned, plain = both(given)
                assert [each.format.layout.major_to_minor for each in (turned, plain)] == [order, (0, 1, 2)]
                np.testing.assert_array_equal(turned, x.transpose(1, 2, 0))
                np.testing.assert_array_equal(turned[1], x.transpose(1, 2, 0)[1])
    """
    run_script(source, ANYGPU_VIRTUAL_DEVICES=2)

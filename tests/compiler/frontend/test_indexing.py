"""Views, gathers, scatters, sorts and random bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frontend_support import assert_matches_cpu, import_function, nodes_of, random_array, run_function
from jax import lax

from anygpu.ir.graph import ops

TABLE = random_array((5, 4, 3), np.int32).astype(np.float32)
ROWS = np.int32([[4, -1, 2], [9, 0, 2]])


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "complex64"])
def test_views(dtype):
    def views(x):
        padded = lax.pad(x, x[0, 0, 0], [(1, -2, 1), (-1, 0, 0), (0, 2, 2)])
        return (
            x.transpose(2, 0, 1)[::-1, 1::2],
            padded,
            jnp.concatenate([x, x[:, :0], x[:, :1]], 1),
            x[:0].reshape(0, 3),
        )

    assert_matches_cpu(views, TABLE.astype(dtype))


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_gathers(mode):
    def gathers(x, i):
        batched = jax.vmap(lambda block, rows: block.at[rows].get(mode=mode), (2, 1))(x, i)
        return x.at[i].get(mode=mode), x.at[i, 1:3, i // 2].get(mode=mode), x.at[:, i[:0]].get(mode=mode), batched

    assert_matches_cpu(gathers, TABLE, ROWS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int8"])
def test_scatters(dtype):
    def scatters(x, i):
        rows = jnp.arange(72).reshape(2, 3, 4, 3).astype(dtype)
        batched = jax.vmap(lambda block, at: block.at[at].add(1), (2, 1))(x, i)
        at = x.at[i]
        return at.add(rows), at.mul(2), at.max(rows), x.at[i[0], 1:3].set(rows[0, :, :2]), x.at[:, 2].set(7), batched

    assert_matches_cpu(scatters, TABLE.astype(dtype), ROWS)


def test_a_window_that_partly_fits_is_dropped_whole():
    numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
    (got,) = run_function(
        lambda x, i: lax.scatter_add(x, i, jnp.ones((3, 2)), numbers),
        np.zeros(4, np.float32),
        np.int32([[-1], [3], [1]]),
    )
    assert got.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("index", [np.uint8(200), np.uint32(2**32 - 1), np.int64(2**32 + 1), np.uint64(2**64 - 1)])
def test_large_indices_stay_out_of_bounds(index):
    def read_and_write(x, i):
        written = lax.scatter(x, i[None], jnp.float32(9), lax.ScatterDimensionNumbers((), (0,), (0,)))
        return lax.dynamic_slice(x, [i], [1]), lax.dynamic_update_slice(x, x[:1], [i]), written

    with jax.enable_x64():
        got = run_function(read_and_write, np.float32([0, 1, 2]), index)
    assert [x.tolist() for x in got] == [[2], [0, 1, 0], [0, 1, 2]]


def test_a_write_at_a_constant_place_is_an_update():
    graph = import_function(lambda x: x.at[:, 2].set(7), TABLE).graph
    assert (len(nodes_of(graph, ops.Update)), nodes_of(graph, ops.Scatter)) == (1, [])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_sorts_are_stable_and_put_nan_last(dtype):
    x = np.resize(np.float32([3, np.nan, -0.0, 0, -2, 3, -np.nan]), (3, 11)).astype(dtype)
    second = random_array((3, 11), np.int8)
    assert_matches_cpu(lambda x, y: [jnp.argsort(x), jnp.sort(x, 0), *lax.sort((y, x, y * 1j), num_keys=2)], x, second)


@pytest.mark.parametrize(("length", "k"), [(9, 0), (9, 1), (9, 9), (400, 5), (5000, 20), (70_001, 9)])
@pytest.mark.parametrize("dtype", ["int32", "bfloat16"])
def test_top_k(length, k, dtype):
    x = random_array((2, length), np.int32).astype(dtype)
    x[1] = np.iinfo(dtype).min if dtype == "int32" else -np.inf
    assert_matches_cpu(lambda x: lax.top_k(x, k), x)


def test_approximate_top_k_is_exact():
    x = random_array((300, 2))
    largest, _, smallest, places = run_function(lambda x: (*lax.approx_max_k(x, 4, 0), *lax.approx_min_k(x, 3, 0)), x)
    np.testing.assert_array_equal(largest, np.sort(x, 0)[:-5:-1])
    np.testing.assert_array_equal([smallest, places], [np.sort(x, 0)[:3], np.argsort(x, 0)[:3]])


@pytest.mark.parametrize("algorithm", lax.RandomAlgorithm)
def test_random_bits_are_those_of_the_cpu(algorithm):
    cases = [((), "uint32"), ((5, 7), "uint32"), ((3, 4, 2), "uint32"), ((7,), "uint64"), ((3, 5), "uint8")]
    with jax.enable_x64():
        key = np.uint64([2**63 + 5, 2**64 - 3])  # the counter carries
        assert_matches_cpu(lambda key: [lax.rng_bit_generator(key, *case, algorithm) for case in cases], key)


def test_threefry_keys_give_the_bits_of_the_cpu():
    def draws(seed):
        first, second = jax.random.split(jax.random.key(seed))
        batched = jax.vmap(lambda key: jax.random.bits(key, (3, 3)), out_axes=1)(jax.random.split(first, 3))
        return batched, jax.random.uniform(second, (7,)), jax.random.permutation(first, 9)

    assert_matches_cpu(draws, np.int32(7))


def test_the_rounds_of_threefry_are_one_shared_map():
    graph = import_function(lambda key: jax.random.bits(jax.random.split(key)[0], (5,)), np.uint32([0, 1])).graph
    first, second = nodes_of(graph, ops.Map)
    assert first.op.body is second.op.body
    assert len(graph.nodes) < 60


@pytest.mark.parametrize(
    ("shape", "count"),
    [((5,), 4), ((5, 3), 30), ((5,), 3001), ((90_000,), 3001), ((3_000_000,), 70_001), ((4000, 35), 3001)],
)
@pytest.mark.parametrize(
    ("dtype", "start", "step"), [("bfloat16", 256, 1), ("float32", 2**24, 1), ("complex64", 2**24, -1)]
)
def test_scatter_add_rounds_once(schedule, shape, count, dtype, start, step):
    """No single update would change the total that it meets."""
    rows = np.where(np.arange(count) % 5 < 4, 2, shape[0]).astype(np.int32)
    x, updates = np.full(shape, start * step, jnp.dtype(dtype)), np.ones((count, *shape[1:]), jnp.dtype(dtype))
    expected = x.copy()
    expected[2] = step * (start + np.count_nonzero(rows == 2))
    got = jax.jit(lambda x, rows, y: x.at[rows].add(y) if step > 0 else x.at[rows].subtract(y))(x, rows, updates)
    np.testing.assert_array_equal(got, expected)

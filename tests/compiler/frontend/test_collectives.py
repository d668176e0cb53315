"""Collectives for pods larger than this machine, on the NumPy twin. The oracle is `vmap` on JAX's CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frontend_support import nodes_of
from jax import lax
from jax.sharding import PartitionSpec as P
from spmd_support import bytes_sent, import_sharded, mesh_of, run_on_each

from anygpu.ir.graph import ops

COUNT = 6
HOSTS = {
    "one host": (),
    "two hosts of three": (0, 0, 0, 1, 1, 1),
    "three hosts of two, interleaved": (0, 1, 2, 0, 1, 2),
    "shuffled": (1, 0, 0, 1, 0, 1),
    "uneven": (0, 0, 0, 0, 1, 1),
    "a host each": (0, 1, 2, 3, 4, 5),
}


def import_per_device(function, stacked, hosts=(), mesh=None):
    mesh = mesh or mesh_of(i=len(stacked[0]))
    spec = P(mesh.axis_names)

    def on_a_shard(*shards):
        return [y[None] for y in function(*(x[0] for x in shards))]

    mapped = jax.shard_map(on_a_shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    count = len(jax.eval_shape(mapped, *stacked))
    return import_sharded(mapped, mesh, [spec] * len(stacked), [spec] * count, stacked, hosts)


def run_per_device(function, stacked, hosts=(), mesh=None):
    program = import_per_device(function, stacked, hosts, mesh)
    results = run_on_each(program, [[x[device, None] for x in stacked] for device in range(len(stacked[0]))])
    return [np.concatenate(each) for each in zip(*results, strict=True)]


def vmapped(function, stacked):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(jax.vmap(function, axis_name="i"))(*stacked)


def integers(*shape, count=COUNT):
    return np.random.default_rng(0).integers(-20, 20, (count, *shape)).astype(np.float32)


def every_collective(x, large):
    def step(carry, _):
        return lax.ppermute(carry, "i", [(i, (i + 1) % COUNT) for i in range(COUNT)]) + lax.psum(carry, "i"), None

    return [
        *(reduce(y, "i") for reduce in (lax.psum, lax.pmax, lax.pmin) for y in (x, large)),
        lax.psum(x.astype(jnp.bfloat16), "i"),
        lax.psum(large.astype(jnp.int8), "i"),
        lax.psum(lax.complex(large, -large), "i"),
        lax.pmax(x > 15, "i"),
        lax.all_gather(x[0, 0], "i"),
        lax.all_gather(x, "i", axis=1, tiled=True),
        lax.psum_scatter(x, "i", tiled=True),
        lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True),
        lax.all_to_all(x, "i", 0, 1, tiled=True),
        lax.all_to_all(x, "i", 1, 0, tiled=True),
        x + lax.axis_index("i"),
        lax.scan(step, x, length=3)[0],
    ]


@pytest.mark.parametrize("hosts", HOSTS.values(), ids=HOSTS)
def test_every_collective(hosts):
    stacked = [integers(COUNT, 2 * COUNT), integers(7, 1201)]
    results = run_per_device(every_collective, stacked, hosts)
    for position, (ours, expected) in enumerate(zip(results, vmapped(every_collective, stacked), strict=True)):
        np.testing.assert_array_equal(ours, expected, err_msg=f"result {position}", strict=True)


@pytest.mark.parametrize("hosts", HOSTS.values(), ids=HOSTS)
@pytest.mark.parametrize("size", [5, 20_001])
def test_a_sum_has_the_same_bits_on_every_device(hosts, size):
    x = np.random.default_rng(1).normal(size=(COUNT, size)).astype(np.float32)
    (total,) = run_per_device(lambda x: [lax.psum(x, "i")], [x], hosts)
    np.testing.assert_array_equal(total, np.broadcast_to(total[0], total.shape))
    np.testing.assert_allclose(total[0], x.sum(0, np.float64), atol=2e-6)


def test_groups_and_partial_permutations():
    def function(x):
        return [
            lax.psum(x, "i", axis_index_groups=[[0, 5, 2], [1, 3, 4]]),
            lax.psum(x, "i", axis_index_groups=[[0], [1, 2], [3, 4, 5]]),
            lax.all_gather(x, "i", axis_index_groups=[[5, 0], [1, 2], [4, 3]]),
            lax.ppermute(x, "i", [(0, 2), (3, 3)]),
        ]

    results = run_per_device(function, [10.0 ** np.arange(COUNT, dtype=np.float32)], HOSTS["two hosts of three"])
    assert [y.tolist() for y in results] == [
        [100101, 11010, 100101, 11010, 11010, 100101],
        [1, 110, 110, 111000, 111000, 111000],
        [[1e5, 1], [10, 100], [10, 100], [1e4, 1e3], [1e4, 1e3], [1e5, 1]],
        [0, 0, 1, 1000, 0, 0],
    ]


def test_one_axis_of_a_mesh_that_cuts_across_hosts():
    x = integers(4, 5000, count=8)

    def function(x):
        return [lax.psum(x, "a"), lax.psum_scatter(x, "a"), lax.all_gather(x, "b")]

    total, scattered, gathered = run_per_device(function, [x], (0, 0, 0, 0, 1, 1, 1, 1), mesh_of(a=4, b=2))
    grid = x.reshape(4, 2, 4, 5000)
    np.testing.assert_array_equal(total, np.tile(grid.sum(0), (4, 1, 1)))
    np.testing.assert_array_equal(scattered, grid.sum(0).swapaxes(0, 1).reshape(8, -1))
    np.testing.assert_array_equal(gathered, np.repeat(grid, 2, axis=0))


@pytest.mark.parametrize(("host_count", "devices"), [(2, 1), (2, 4), (4, 4), (16, 4)])
@pytest.mark.parametrize(
    "collective",
    [lambda x: lax.psum(x, "i"), lambda x: lax.all_gather(lax.psum_scatter(x, "i", tiled=True), "i")],
    ids=["all-reduce", "reduce-scatter and all-gather"],
)
def test_a_host_sends_no_more_than_it_must(host_count, devices, collective):
    hosts = np.repeat(range(host_count), devices).tolist()
    x = np.zeros((len(hosts), 1 << 16), np.float32)
    program = import_per_device(lambda x: [collective(x)], [x], hosts)
    assert bytes_sent(program, hosts) == 2 * x[0].nbytes * (host_count - 1) // host_count


def test_small_all_reduces_travel_together():
    def function(x):
        first = [lax.psum(x * k, "i") + 1 for k in range(2, 8)]
        return [*first, lax.psum(first[0], "i"), lax.pmax(x, "i")]

    stacked = [integers(3)]
    assert len(nodes_of(import_per_device(function, stacked).graph, ops.Exchange)) == 3
    np.testing.assert_array_equal(run_per_device(function, stacked), vmapped(function, stacked))


def test_a_sum_that_stays_sharded_is_only_scattered():
    x, hosts = integers(4, 1 << 14, count=4), range(4)
    program = import_sharded(lambda x: [x.sum(0)], mesh_of(i=4), [P("i")], [P("i")], [x], hosts)
    assert bytes_sent(program, hosts) == x[0].nbytes * 3 // 4
    rows = [y for (y,) in run_on_each(program, [[x[device, None]] for device in range(4)])]
    np.testing.assert_array_equal(np.concatenate(rows), x.sum(0))


def test_members_follow_the_order_in_which_axes_are_named():
    def function(x):
        return [lax.all_gather(x, ("c", "a"))]

    (gathered,) = run_per_device(function, [np.arange(12, dtype=np.int32)], mesh=mesh_of(a=2, b=2, c=3))
    assert gathered[[0, 11]].tolist() == [[0, 6, 1, 7, 2, 8], [3, 9, 4, 10, 5, 11]]

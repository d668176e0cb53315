"""Windows over sharded arrays, against the same function on one device of JAX's CPU."""

from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from spmd_support import bytes_sent, import_sharded, mesh_of
from support import script_result

# Left alone, XLA's partitioner gets each of these or its gradient wrong, or aborts; two only before jaxlib 0.12.1.
# After the function come its arguments' shapes, and the mesh axes that cut each axis of the arguments and the result.
CASES = {
    "dilated image": ("conv([1], [(-1, 0)], [2], [1])", [(2, 6, 9), (1, 6, 1)], "x/y/. x/./. ././x"),
    "dilated kernel": ("conv([2], [(0, 1)], [1], [2])", [(2, 4, 2), (3, 4, 2)], "x/y/. ././yx ././y"),
    "strided": ("conv([3, 1], [(2, 0), (1, 0)])", [(2, 1, 4, 2), (3, 1, 1, 2)], "x/././. ./x/./. ././xy/."),
    "cropped": ("conv([1], [(2, -1)])", [(1, 4, 9), (2, 4, 1)], "y/x/. ./y/x ././y"),
    "cut axis of length 1": ("conv([1], [(2, 0)])", [(2, 2, 4), (2, 2, 1)], "x/y/. ./x/y ./x/."),
    "grouped": ("conv([3], [(0, 0)], feature_group_count=2)", [(4, 8, 9), (8, 4, 3)], "./xy/. xy/./. ./xy/."),
    "depthwise": ("conv([1], 'SAME', feature_group_count=4)", [(4, 4, 8), (4, 1, 3)], "x/./. ././. x/./."),
    "split group": ("conv([1], [(0, 0)], feature_group_count=2)", [(4, 2, 2), (6, 1, 2)], "./yx/. ./x/y x/y/."),
    "no room to slide": ("conv([1], 'VALID', feature_group_count=4)", [(3, 4, 2), (4, 1, 2)], "./y/. ././xy ././y"),
    "like a batch": ("conv([1], [(0, 0)], [2], feature_group_count=8)", [(2, 8, 2), (8, 1, 2)], "x/./y ./y/x ./x/y"),
    "plain": ("conv([1], [(1, 2)])", [(2, 6, 16), (3, 6, 5)], "././y x/y/. y/x/."),
    "max-pool": ("pool([1, 3], [1, 1], [(0, 0), (0, 2)])", [(2, 8)], "y/x ./y"),
    "strided pool": ("pool([1, 2, 2], [1, 2, 2], [(0, 0), (1, 0), (0, 0)], of=lax.add)", [(1, 2, 9)], "././. ./x/."),
    "dilated pool": ("pool([1, 2], [1, 1], [(0, 0), (1, 1)], [1, 2], [1, 2], of=lax.add)", [(1, 2)], "y/. y/x"),
    "in shard_map": ("by_rows(pool([1, 3], [1, 1], [(0, 0), (1, 0)]))", [(2, 16)], "y/x y/x"),
}


def conv(*window, **groups):
    return lambda image, kernel: lax.conv_general_dilated(image, kernel, *window, **groups)


def pool(*window, of=lax.max):
    return lambda x: lax.reduce_window(x, -np.inf if of is lax.max else 0.0, of, *window)


def _integers(shape):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)


def _results(text, arguments, put, by_rows):
    function = eval(text, globals() | {"by_rows": by_rows})

    def placed(*arguments):
        return put(function(*map(put, arguments, range(len(arguments)))), -1)

    def with_gradients(weights, *arguments):
        result, backwards = jax.vjp(placed, *arguments)
        return result, *backwards(weights)

    weights = _integers(jax.eval_shape(placed, *arguments).shape)
    return [x.tolist() for x in jax.jit(with_gradients)(weights, *arguments)]


def sharded_and_not(text, shapes, cuts):
    """Needs four devices."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("anygpu"), (2, 2)), ("x", "y"))
    arguments = list(map(_integers, shapes))

    def put(x, position):
        spec = P(*(tuple(names.strip(".")) for names in cuts.split()[position].split("/")))
        return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))

    by_rows = jax.shard_map(mesh=mesh, in_specs=P("y"), out_specs=P("y"), axis_names={"y"})
    sharded = _results(text, arguments, put, by_rows)
    with jax.default_device(jax.devices("cpu")[0]):
        return sharded, _results(text, arguments, lambda x, _: x, lambda function: function)


@pytest.fixture(scope="module")
def results():
    source = f"""
        import json, sys
        sys.path += {[str(folder) for folder in Path(__file__).parents[:3]]}
        from test_whole_axes import CASES, sharded_and_not
        print(json.dumps({{name: sharded_and_not(*case) for name, case in CASES.items()}}))
    """
    return script_result(source, ANYGPU_VIRTUAL_DEVICES=4)


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(results, case):
    found, expected = results[case]
    assert found == expected


@pytest.mark.parametrize(
    ("function", "kernel_shape", "image_spec", "kernel_spec", "floats_sent"),
    [
        pytest.param(conv([2], "SAME"), (8, 8, 3), P("i"), P(), 8 * 8 * 3 * 3, id="batch: the kernel's gradient"),
        pytest.param(conv([2], "SAME", feature_group_count=8), (8, 1, 3), P("i"), P(), 8 * 3 * 3, id="depthwise too"),
        pytest.param(conv([1], "SAME", feature_group_count=8), (8, 1, 3), P(None, "i"), P("i"), 0, id="channels"),
        pytest.param(conv([1], "SAME"), (8, 8, 3), P(None, None, "i"), P(), 8 * 8 * 3 * 3 + 96, id="space: edges"),
    ],
)
def test_other_axes_stay_sharded(function, kernel_shape, image_spec, kernel_spec, floats_sent):
    def gradients(*arguments):
        result, backwards = jax.vjp(function, *arguments)
        return backwards(result)

    arguments, specs = [np.zeros(shape, np.float32) for shape in ((4, 8, 256), kernel_shape)], [image_spec, kernel_spec]
    program = import_sharded(gradients, mesh_of(i=4), specs, specs, arguments, range(4))
    assert bytes_sent(program, range(4)) == 4 * floats_sent

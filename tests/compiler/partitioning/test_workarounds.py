"""XLA's partitioner gets each of these wrong or aborts, so the values to expect are written out."""

import pytest
from support import script_result

# Of `x`, which is sharded over four devices and counts from 0.
CASES = {
    "lax.dynamic_update_slice(x, jnp.int32([8, 9]), [x[7]])": [0, 1, 2, 3, 4, 5, 8, 9],
    "lax.dynamic_update_slice(x, jnp.int32([9]), [(x[7] + 200).astype('uint8')])": [0, 1, 2, 3, 4, 5, 6, 9],
    "lax.dynamic_slice(x, [x[7]], [4])": [4, 5, 6, 7],
    "lax.slice(sharded(x[:2]), [1], [2], [3])": [1],
    "lax.pad(x, -1, [(-2, 0, 1)])": [1, -1, 2, -1, 3, -1, 4, -1, 5, -1, 6, -1, 7],
    "lax.pad(sharded(x[:4]), -1, [(2, 16, 1)])": [-1, -1, 0, -1, 1, -1, 2, -1, 3, *[-1] * 16],
    "lax.pad(x, -1, [(1, -6, 0)])": [-1, 0, 1],
}


@pytest.fixture(scope="module")
def results():
    source = f"""
        import json, jax, jax.numpy as jnp
        from jax import lax

        def sharded(x):
            return lax.with_sharding_constraint(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i")))

        def run(case):
            return jax.jit(eval(f"lambda x: sharded({{case}})"))(sharded(jnp.arange(8))).tolist()

        print(json.dumps({{case: run(case) for case in {list(CASES)}}}))
    """
    return script_result(source, ANYGPU_VIRTUAL_DEVICES=4)


@pytest.mark.parametrize("case", CASES)
def test_sharded(results, case):
    assert results[case] == CASES[case]

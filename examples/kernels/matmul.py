"""A tiled matrix product in Pallas: each grid step makes one tile of the result, in a loop over the shared axis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl


def matmul_kernel(a_ref, b_ref, c_ref, *, depth):
    def add_product(k, total):
        part = pl.ds(k * depth, depth)
        return total + jnp.dot(a_ref[:, part], b_ref[part, :], preferred_element_type=jnp.float32)

    total = jax.lax.fori_loop(0, a_ref.shape[1] // depth, add_product, jnp.zeros(c_ref.shape, jnp.float32))
    c_ref[...] = total.astype(c_ref.dtype)


@functools.partial(jax.jit, static_argnames=("tile", "depth"))
def matmul(a, b, tile=64, depth=32):
    (m, k), (_, n) = a.shape, b.shape
    if k % depth:
        raise ValueError(f"The shared axis, {k}, must be a multiple of {depth}.")
    return pl.pallas_call(
        functools.partial(matmul_kernel, depth=depth),
        jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(pl.cdiv(m, tile), pl.cdiv(n, tile)),
        in_specs=[pl.BlockSpec((tile, k), lambda i, j: (i, 0)), pl.BlockSpec((k, tile), lambda i, j: (0, j))],
        out_specs=pl.BlockSpec((tile, tile), lambda i, j: (i, j)),
    )(a, b)


if __name__ == "__main__":
    a, b = np.random.default_rng(0).normal(size=(2, 512, 512)).astype(np.float32)
    print("largest difference from plain JAX:", abs(matmul(a, b) - jnp.matmul(a, b)).max())

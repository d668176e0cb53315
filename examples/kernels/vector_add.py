"""Add two vectors in Pallas: each grid step takes one block of both."""

import jax
import numpy as np
from jax.experimental import pallas as pl


def add_kernel(x_ref, y_ref, sum_ref):
    sum_ref[...] = x_ref[...] + y_ref[...]


@jax.jit
def add(x, y):
    size = 1024
    # The last block may hang over the end: what it stores there is dropped.
    block = pl.BlockSpec((size,), lambda i: (i,))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(add_kernel, shape, grid=pl.cdiv(x.size, size), in_specs=[block, block], out_specs=block)(x, y)


if __name__ == "__main__":
    x, y = np.random.default_rng(0).normal(size=(2, 100_000)).astype(np.float32)
    print("largest difference from plain JAX:", abs(add(x, y) - jax.numpy.add(x, y)).max())

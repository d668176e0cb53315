"""A fused softmax over rows and its gradient, each one Pallas kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl


def softmax_kernel(x_ref, y_ref):
    x = x_ref[...]
    weights = jnp.exp(x - x.max(axis=1, keepdims=True))
    y_ref[...] = weights / weights.sum(axis=1, keepdims=True)


def gradient_kernel(y_ref, dy_ref, dx_ref):
    y, dy = y_ref[...], dy_ref[...]
    dx_ref[...] = y * (dy - (y * dy).sum(axis=1, keepdims=True))


def by_rows(kernel, *matrices, rows=2):
    """Each grid step takes the same few rows of every matrix."""
    like = matrices[0]
    block = pl.BlockSpec((rows, like.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(like.shape, like.dtype),
        grid=pl.cdiv(like.shape[0], rows),
        in_specs=[block] * len(matrices),
        out_specs=block,
    )(*matrices)


@jax.custom_vjp
def softmax(x):
    return by_rows(softmax_kernel, x)


def forward(x):
    y = softmax(x)
    return y, y


def backward(y, dy):
    return (by_rows(gradient_kernel, y, dy),)


softmax.defvjp(forward, backward)


if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(256, 1000)).astype(np.float32)
    ours, plain = (jax.jit(jax.grad(lambda x, f=f: (f(x) ** 2).sum()))(x) for f in (softmax, jax.nn.softmax))
    print("largest difference from plain JAX:", abs(ours - plain).max())

"""Flash attention in Pallas: a block of queries walks the keys with a running softmax, and no scores are kept."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl


def attention_kernel(q_ref, k_ref, v_ref, out_ref, *, is_causal):
    block, width = q_ref.shape
    own_block = pl.program_id(2)
    queries = q_ref[...] * width**-0.5

    def attend(key_block, running):
        highest, total, mixed = running
        keys = pl.ds(key_block * block, block)
        scores = queries @ k_ref[keys, :].T
        if is_causal:
            steps = jnp.arange(block)
            is_visible = key_block * block + steps <= own_block * block + steps[:, None]
            scores = jnp.where(is_visible, scores, -jnp.inf)
        new_highest = jnp.maximum(highest, scores.max(axis=1))
        weights, shrink = jnp.exp(scores - new_highest[:, None]), jnp.exp(highest - new_highest)
        return new_highest, shrink * total + weights.sum(axis=1), shrink[:, None] * mixed + weights @ v_ref[keys, :]

    key_blocks = own_block + 1 if is_causal else k_ref.shape[0] // block
    start = jnp.full(block, -jnp.inf, queries.dtype), jnp.zeros(block, queries.dtype), jnp.zeros_like(queries)
    _, total, mixed = jax.lax.fori_loop(0, key_blocks, attend, start)
    out_ref[...] = mixed / total[:, None]


@functools.partial(jax.jit, static_argnames=("is_causal", "block"))
def attention(q, k, v, is_causal=False, block=32):
    """As `jax.nn.dot_product_attention`: all three have the shape (batch, length, heads, width)."""
    batch, length, heads, width = q.shape
    if length % block:
        raise ValueError(f"The length, {length}, must be a multiple of {block}.")
    some = pl.BlockSpec((None, block, None, width), lambda b, h, i: (b, i, h, 0))
    every = pl.BlockSpec((None, length, None, width), lambda b, h, i: (b, 0, h, 0))
    return pl.pallas_call(
        functools.partial(attention_kernel, is_causal=is_causal),
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(batch, heads, length // block),
        in_specs=[some, every, every],
        out_specs=some,
    )(q, k, v)


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 256, 4, 64)).astype(np.float32)
    plain = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    print("largest difference from plain JAX:", abs(attention(q, k, v, is_causal=True) - plain).max())

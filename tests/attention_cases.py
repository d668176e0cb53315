"""Attention as people write it. Sizes are odd, and each case is run forwards and backwards."""

import contextlib
import dataclasses
import functools

import compiling
import jax
import jax.numpy as jnp
import numpy as np
from support import on_cpu

attend = jax.nn.dot_product_attention


def scores_of(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k)


def mix(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def with_scores(change, softmax=jax.nn.softmax):
    """`change(scores, row, column)`."""

    def attention(q, k, v):
        return mix(softmax(change(scores_of(q, k), jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1]))), v)

    return attention


def by_hand(scores):
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def causal(scores, row, column):
    return jnp.where(column <= row, scores / 3, -jnp.inf)


def merged_heads(q, k, v):
    (batch, rows, heads, depth), keys = q.shape, k.shape[2]
    scores = jnp.einsum("btkgh,bskh->btkgs", q.reshape(batch, rows, keys, -1, depth), k).reshape(batch, rows, heads, -1)
    weights = jax.nn.softmax(jnp.tanh(scores / 5) * 5).reshape(batch, rows, keys, heads // keys, -1)
    return jnp.einsum("btkgs,bskh->btkgh", weights, v).reshape(q.shape)


def thinned(scores):
    keep = jax.random.bernoulli(jax.random.key(0), 0.8, scores.shape[-2:])
    return jnp.where(keep, jax.nn.softmax(scores) / 0.8, 0)


def in_layers(q, k, v):
    return jax.lax.scan(jax.checkpoint(lambda q, _: (attend(q, k, v, is_causal=True), None)), q, length=2)[0]


def masked_before_the_layers(q, k, v):
    mask = (k[:, :, 0, 0] > -1)[:, None, None] & jnp.tri(q.shape[1], dtype=bool)
    return jax.lax.scan(jax.checkpoint(lambda q, _: (attend(q, k, v, mask=mask), None)), q, length=2)[0]


def stored_mask(q, k, v):
    return attend(q, k, v, mask=(scores_of(q[..., :1, :1], k[..., :1, :1]) > 0).at[..., 64:].set(False))


def lengths_of(k):
    """Known only at run time. The first sequence is empty."""
    return jnp.arange(len(k)) * (40 + (k[0, 0, 0, 0] > 0))


# By name: a function, the type, the queries' batch, length, heads and depth, and the keys' length and heads.
CASES = {
    "plain": (with_scores(lambda s, i, j: s), "float32", (1, 70, 2, 8), (131, 2)),
    "causal": (functools.partial(attend, is_causal=True), "float32", (1, 150, 2, 16), (150, 2)),
    "grouped bf16": (functools.partial(attend, is_causal=True), "bfloat16", (1, 136, 4, 32), (136, 2)),
    "window f16": (functools.partial(attend, local_window_size=(9, 3)), "float16", (1, 200, 1, 20), (200, 1)),
    "all in bf16": (with_scores(causal), "bfloat16", (1, 130, 1, 16), (130, 1)),
    "masked rows bf16": (
        with_scores(lambda s, i, j: jnp.where(j < i - 70, s.astype("float32") / 4, -1e30)),
        *("bfloat16", (1, 140, 1, 16), (140, 1)),
    ),
    "exponential bias f16": (
        with_scores(lambda s, i, j: s.astype("float32") / 5 + jnp.exp(s.astype("float32") / 99 - abs(i - j))),
        *("float16", (1, 50, 1, 24), (133, 1)),
    ),
    "few queries f16": (attend, "float16", (1, 3, 1, 16), (300, 1)),
    "by hand": (with_scores(causal, by_hand), "float32", (1, 130, 1, 8), (130, 1)),
    "logarithms": (with_scores(causal, lambda s: jnp.exp(jax.nn.log_softmax(s))), "float32", (1, 9, 1, 8), (129, 1)),
    "added mask": (
        with_scores(lambda s, i, j: s + (j > i) * -1e9 - abs(i - j) / 9),
        "float32",
        (1, 140, 1, 8),
        (140, 1),
    ),
    "wholly masked rows": (
        with_scores(lambda s, i, j: jnp.where(j < i - 70, s, -1e30)),
        "float32",
        (1, 140, 1, 8),
        (140, 1),
    ),
    "rows of minus infinity": (
        with_scores(lambda s, i, j: s, lambda s: jax.nn.softmax(s, where=jnp.tri(*s.shape[-2:], -5, bool))),
        *("float32", (1, 40, 1, 8), (130, 1)),
    ),
    "lengths": (
        lambda q, k, v: attend(q, k, v, key_value_seq_lengths=lengths_of(k)),
        "float32",
        (2, 35, 1, 8),
        (200, 1),
    ),
    "decoding": (
        lambda q, k, v: attend(q, k, v, key_value_seq_lengths=lengths_of(k) * 9),
        "float32",
        (3, 1, 3, 16),
        (1100, 1),
    ),
    "stored mask": (stored_mask, "float32", (1, 40, 2, 8), (150, 2)),
    "merged heads and a soft cap": (merged_heads, "float32", (2, 19, 4, 8), (128, 2)),
    "dropout": (with_scores(lambda s, i, j: s, thinned), "float32", (1, 33, 2, 8), (128, 2)),
    "vmap": (jax.vmap(jax.vmap(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, 1, 1)), "float32", (2, 21, 2, 8), (128, 2)),
    "scan and checkpoint": (in_layers, "float32", (1, 129, 1, 8), (129, 1)),
    "masked before the layers": (masked_before_the_layers, "float32", (1, 129, 1, 8), (129, 1)),
}


def with_gradient(function):
    def both(*xs):
        result, pull_back = jax.vjp(function, *xs)
        return result, *pull_back(jnp.cos(result))

    return both


def shapes_of(name, times=1):
    """With sequences that are so many times as long."""
    _, dtype, (batch, rows, heads, depth), (columns, keys) = CASES[name]
    shapes = (batch, rows * times, heads, depth), *[(batch, columns * times, keys, depth)] * 2
    return [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape in shapes]


def arguments_of(name):
    random = np.random.default_rng(0)
    return [random.standard_normal(x.shape).astype(x.dtype) for x in shapes_of(name)]


def function_of(name):
    function, _, (_, rows, _, _), _ = CASES[name]
    return with_gradient(function) if rows > 1 else lambda *xs: [function(*xs)]


def short_of_memory(target):
    """Then even these small tables are never stored."""
    return dataclasses.replace(target, memory_bytes=1 << 16)


@contextlib.contextmanager
def always_fusing():
    with compiling.verifying(short_of_memory):
        yield


def assert_close(got, name):
    tolerance = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 4e-2}[CASES[name][1]]
    # The CPU of an older jax refuses attention in f16.
    arguments = [x.astype(np.float32) if x.dtype == np.float16 else x for x in arguments_of(name)]
    for a, b in zip(got, on_cpu(function_of(name), *arguments), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.nanmax(abs(b)))


def check(name):
    with always_fusing():
        assert_close(jax.jit(function_of(name))(*arguments_of(name)), name)


# Between them, these reach every part of a kernel.
FEW = ("causal", "grouped bf16", "window f16", "wholly masked rows", "decoding")

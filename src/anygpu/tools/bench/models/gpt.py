"""The GPT-2 architecture at any size: training with AdamW, and decoding with a KV cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from anygpu.tools.bench.models.layers import Seeded, Tree, attention, cross_entropy, dense, layer_norm

# From a layer's number and its queries, keys and values, each [batch, heads, length, width], to its mixed values.
Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True, slots=True)
class Size:
    layers: int
    width: int
    heads: int
    vocabulary: int
    positions: int


GPT2 = Size(layers=12, width=768, heads=12, vocabulary=50257, positions=1024)


def seeded_weights(size: Size, seeded: Seeded) -> Tree:
    width = size.width
    blocks = [
        {
            "attention_norm": seeded.affine(width),
            "qkv": seeded.dense(width, 3 * width, 0.02),
            "attention_out": seeded.dense(width, width, 0.02),
            "mlp_norm": seeded.affine(width),
            "mlp_in": seeded.dense(width, 4 * width, 0.02),
            "mlp_out": seeded.dense(4 * width, width, 0.02),
        }
        for _ in range(size.layers)
    ]
    return {
        "tokens": seeded.normal(size.vocabulary, width, scale=0.02),
        "positions": seeded.normal(size.positions, width, scale=0.02),
        "blocks": blocks,
        "final_norm": seeded.affine(width),
    }


def _hidden(size: Size, weights: Tree, tokens: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
    batch, length = tokens.shape
    x = weights["tokens"][tokens] + weights["positions"][positions]
    for layer, block in enumerate(weights["blocks"]):
        qkv = dense(layer_norm(x, block["attention_norm"]), block["qkv"])
        q, k, v = (part.reshape(batch, length, size.heads, -1).swapaxes(1, 2) for part in jnp.split(qkv, 3, -1))
        x += dense(attend(layer, q, k, v).swapaxes(1, 2).reshape(x.shape), block["attention_out"])
        x += dense(jax.nn.gelu(dense(layer_norm(x, block["mlp_norm"]), block["mlp_in"])), block["mlp_out"])
    return layer_norm(x, weights["final_norm"])


def cache_shape(size: Size, length: int) -> tuple[int, ...]:
    """A cache is a list with each layer's keys and values, all of this shape."""
    return 1, size.heads, length, size.width // size.heads


def decode(size: Size, weights: Tree, cache: Tree, tokens: jax.Array, start: jax.Array) -> tuple[Tree, jax.Array]:
    """Read `tokens` from position `start` on. Returns the cache with them in it, and the next token's logits."""
    positions = start + jnp.arange(len(tokens))
    updated = []

    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        keys = jax.lax.dynamic_update_slice_in_dim(cache[layer][0], k, start, axis=2)
        values = jax.lax.dynamic_update_slice_in_dim(cache[layer][1], v, start, axis=2)
        updated.append((keys, values))
        return attention(q, keys, values, jnp.arange(keys.shape[2]) <= positions[:, None])

    hidden = _hidden(size, weights, tokens[None], positions, attend)
    return updated, weights["tokens"] @ hidden[0, -1]


def _loss(size: Size, weights: Tree, tokens: jax.Array, targets: jax.Array) -> jax.Array:
    positions = jnp.arange(tokens.shape[1])
    visible = positions <= positions[:, None]
    hidden = _hidden(size, weights, tokens, positions, lambda _, q, k, v: attention(q, k, v, visible))
    return cross_entropy(jnp.einsum("bld,vd->blv", hidden, weights["tokens"]), targets)


def seeded_state(size: Size, seeded: Seeded) -> Tree:
    """Weights and AdamW's state in mid-training: its first step divides rounding noise by itself."""
    weights = seeded_weights(size, seeded)
    squares = jax.tree.map(lambda weight: np.full_like(weight, 1e-7), weights)
    return {"weights": weights, "means": jax.tree.map(np.zeros_like, weights), "squares": squares, "step": np.int32(99)}


def train_step(size: Size, state: Tree, tokens: jax.Array, targets: jax.Array) -> tuple[Tree, jax.Array]:
    loss, gradients = jax.value_and_grad(functools.partial(_loss, size))(state["weights"], tokens, targets)
    step = state["step"] + 1
    means = jax.tree.map(lambda old, gradient: 0.9 * old + 0.1 * gradient, state["means"], gradients)
    squares = jax.tree.map(lambda old, gradient: 0.999 * old + 0.001 * gradient**2, state["squares"], gradients)

    def update(weight: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
        direction = mean / (1 - 0.9**step) / (jnp.sqrt(square / (1 - 0.999**step)) + 1e-8)
        return jnp.subtract(weight, 1e-4 * (direction + 0.01 * weight))

    weights = jax.tree.map(update, state["weights"], means, squares)
    return {"weights": weights, "means": means, "squares": squares, "step": step}, loss

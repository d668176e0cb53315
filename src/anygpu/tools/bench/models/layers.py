"""Seeded weights, and the layers that the models share. Images are NHWC and filters HWIO."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

# Nested dicts, lists and tuples of arrays.
Tree = Any
Floats = NDArray[np.float32]

EPSILON = 1e-5


class Seeded:
    """Random f32 arrays, made on the host so that every runtime gets the same bits."""

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> Floats:
        values = self.rng.standard_normal(shape, np.float32)
        values *= scale
        values += mean
        return values

    def indices(self, limit: int, *shape: int) -> NDArray[np.int32]:
        return self.rng.integers(0, limit, shape, np.int32)

    def filter(self, size: int, inputs: int, outputs: int) -> Floats:
        return self.normal(size, size, inputs, outputs, scale=(2 / (size * size * inputs)) ** 0.5)

    def dense(self, inputs: int, outputs: int, scale: float | None = None) -> Tree:
        return {
            "weight": self.normal(inputs, outputs, scale=scale or inputs**-0.5),
            "bias": self.normal(outputs, scale=0.02),
        }

    def affine(self, width: int) -> Tree:
        return {"scale": self.normal(width, scale=0.05, mean=1), "offset": self.normal(width, scale=0.05)}

    def statistics(self, width: int) -> Tree:
        return {"mean": self.normal(width, scale=0.05), "variance": self.normal(width, scale=0.05, mean=1)}


def convolve(x: jax.Array, filters: jax.Array, stride: int = 1, groups: int = 1) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x, filters, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=groups
    )


def dense(x: jax.Array, layer: Tree) -> jax.Array:
    return jnp.add(x @ layer["weight"], layer["bias"])


def normalise(x: jax.Array, mean: jax.Array, variance: jax.Array, affine: Tree) -> jax.Array:
    return jnp.add((x - mean) * jax.lax.rsqrt(variance + EPSILON) * affine["scale"], affine["offset"])


def layer_norm(x: jax.Array, affine: Tree) -> jax.Array:
    return normalise(x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True), affine)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array | None = None) -> jax.Array:
    """Softmax attention as a textbook writes it, over arrays of shape [..., length, width]."""
    scores = jnp.einsum("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5
    if visible is not None:
        scores = jnp.where(visible, scores, -1e30)
    return jnp.einsum("...qk,...kd->...qd", jax.nn.softmax(scores), v)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1).mean()

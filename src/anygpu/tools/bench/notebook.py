"""A script that explores weather readings as a notebook would: many small eager operations, each run once.

It prints its results as JSON, and uses nothing but JAX, so that any back end can run it.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np


def look_around(readings: jax.Array) -> list[jax.Array]:
    """`readings` is [days, stations]."""
    anomalies = readings - readings.mean(axis=0)
    frosty = readings[:, 0] < 0
    weekly = readings[:364].reshape(52, 7, -1)
    return [
        readings[:5],
        readings.min(axis=0),
        readings.argmax(axis=0),
        jnp.median(readings, axis=0),
        anomalies.std(axis=0),
        frosty.sum(),
        readings[frosty][:, 1:3],
        weekly.max(axis=1) - weekly.min(axis=1),
        jnp.abs(jnp.diff(readings, axis=0)).mean(),
        jnp.cumsum(jnp.maximum(18 - readings[:, 2], 0)),
        jnp.sort(readings[:, 1])[-10:],
        jnp.cov(anomalies, rowvar=False),
        jnp.bincount((jnp.clip(readings[:, 3], 0, 29) // 5).astype(jnp.int32), length=6),
        jnp.convolve(readings[:, 0], jnp.ones(7) / 7, mode="valid"),
    ]


def mend_gaps(readings: jax.Array) -> list[jax.Array]:
    gappy = readings.at[10:20, 4].set(jnp.nan)
    mended = jnp.where(jnp.isnan(gappy), jnp.nanmean(gappy, axis=0), gappy)
    return [jnp.isnan(gappy).any(axis=0), jnp.concatenate([mended[8:12], readings[8:12]], axis=1)]


def fit_seasons(series: jax.Array) -> list[jax.Array]:
    angle = jnp.linspace(0, 2 * jnp.pi, len(series))
    features = jnp.stack([jnp.ones_like(angle), jnp.sin(angle), jnp.cos(angle)], axis=1)

    def loss(weights: jax.Array) -> jax.Array:
        return jnp.mean((features @ weights - series) ** 2)

    weights = jax.random.normal(jax.random.key(0), (3,))
    gradient = jax.jit(jax.grad(loss))
    for _ in range(50):
        weights -= 0.3 * gradient(weights)
    exact = jnp.linalg.solve(features.T @ features, features.T @ series)
    return [weights, loss(weights), exact, jnp.abs(jnp.fft.rfft(series))[:8]]


def main() -> None:
    seasons = 9 - 11 * np.cos(np.linspace(0, 2 * np.pi, 365))[:, None]
    readings = jnp.asarray(seasons + np.random.default_rng(0).normal(0, 3, (365, 5)), jnp.float32)
    results = [*look_around(readings), *mend_gaps(readings), *fit_seasons(readings[:, 0])]
    print(json.dumps([result.tolist() for result in results]))


if __name__ == "__main__":
    main()

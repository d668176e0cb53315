"""The suite's ordinary programs: a sampler, a solver, and those whose cost one missing optimisation multiplies."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.ode import odeint

from anygpu.tools.bench.checking import Tolerance
from anygpu.tools.bench.models.layers import Seeded, Tree
from anygpu.tools.bench.program import Program


def sampler(draws: int) -> Program:
    """Elliptical slice sampling of a logistic regression: each draw shrinks its bracket until a point is accepted."""

    def posterior_mean(rows: jax.Array) -> jax.Array:
        def likelihood(weights: jax.Array) -> jax.Array:
            return jax.nn.log_sigmoid(rows @ weights).sum()

        def draw(weights: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            keys = jax.random.split(key, 3)
            other = jax.random.normal(keys[0], weights.shape)
            level = likelihood(weights) - jax.random.exponential(keys[1])

            def point(angle: jax.Array) -> jax.Array:
                return weights * jnp.cos(angle) + other * jnp.sin(angle)

            def shrink(bracket: Tree) -> Tree:
                angle, low, high, count = bracket
                low, high = jnp.where(angle < 0, angle, low), jnp.where(angle < 0, high, angle)
                return jax.random.uniform(jax.random.fold_in(key, count), (), float, low, high), low, high, count + 1

            first = jax.random.uniform(keys[2], maxval=2 * np.pi)
            start = first, first - 2 * np.pi, first, 3
            angle = lax.while_loop(lambda bracket: likelihood(point(bracket[0])) < level, shrink, start)[0]
            return point(angle), point(angle)

        return lax.scan(draw, jnp.zeros(rows.shape[1]), jax.random.split(jax.random.key(0), draws))[1].mean(0)

    # One rounding can turn a decision, after which the two chains differ until they meet again.
    return Program(posterior_mean, (Seeded().normal(100, 10, mean=0.2, scale=0.5),), tolerance=Tolerance(5e-2))


def oscillator(outputs: int) -> Program:
    def slope(y: jax.Array, _: jax.Array, damping: jax.Array) -> jax.Array:
        return jnp.stack([y[1], damping * (1 - y[0] ** 2) * y[1] - y[0]])

    def solve(start: jax.Array, times: jax.Array, damping: jax.Array) -> Any:
        return odeint(slope, start, times, damping, rtol=1e-6, atol=1e-6)

    # Rounding changes the steps' sizes, and the error in the phase adds up over the periods.
    arguments = np.array([2, 0], np.float32), np.linspace(0, 100, outputs, dtype=np.float32), np.float32(2)
    return Program(solve, arguments, tolerance=Tolerance(1e-2))


def lookup_gradient(steps: int) -> Program:
    def loss(table: jax.Array, tokens: jax.Array) -> jax.Array:
        return lax.scan(lambda h, token: (jnp.tanh(h / 2 + table[token]), None), table[0], tokens)[0].sum()

    seeded = Seeded()
    return Program(jax.grad(loss), (seeded.normal(10 * steps, 128), seeded.indices(10 * steps, steps)))


def implicit_steps(steps: int) -> Program:
    def diffuse(matrix: jax.Array, x: jax.Array) -> Any:
        return lax.fori_loop(0, steps, lambda _, x: jnp.linalg.solve(matrix, x) + 1, x)

    return Program(diffuse, (_positive_definite(256), Seeded().normal(256)))


def patch_gradient(batch: int) -> Program:
    def loss(images: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.tanh(lax.conv(images, weights, (16, 16), "VALID")).sum()

    seeded = Seeded()
    arguments = seeded.normal(batch, 3, 224, 224), seeded.normal(128, 3, 16, 16, scale=0.03)
    return Program(jax.grad(loss, (0, 1)), arguments)


def forces(bodies: int) -> Program:
    def energy(places: jax.Array) -> jax.Array:
        return lax.rsqrt(((places[:, None] - places) ** 2).sum(-1) + 0.1).sum()

    return Program(jax.grad(energy), (Seeded().normal(bodies, 3),))


def small_eigenvalues(count: int) -> Program:
    return Program(jnp.linalg.eigvalsh, (_positive_definite(4, (count,)),))


def small_singular_values(count: int) -> Program:
    return Program(jnp.linalg.svdvals, (Seeded().normal(count, 3, 3),))


def spectrogram(frames: int) -> Program:
    return Program(jnp.fft.rfft, (Seeded().normal(frames, 400),))


def likeliest_tokens(vocabulary: int) -> Program:
    return Program(lambda logits: lax.top_k(logits, 50), (Seeded().normal(8, vocabulary),), tolerance=Tolerance(0))


def _positive_definite(order: int, batch: tuple[int, ...] = ()) -> Any:
    root = Seeded().normal(*batch, order, order, scale=order**-0.5)
    return root @ root.swapaxes(-1, -2) + np.eye(order, dtype=np.float32)

"""A CPU's kernels take their outer sizes as arguments where they will serve other shapes, and are still right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import plan_of
from hypothesis import given
from hypothesis import strategies as st
from support import on_cpu

from anygpu.compiler.planning.outer_sizes import reciprocal
from anygpu.ir.plan.steps import Launch
from anygpu.ir.target import Target
from anygpu.tools.bench.models import gpt, layers, mobilenet

CPU = Target(family="cpu", vector_lanes=16, compute_units=2, has_f64=True, max_kernel_arguments=256)


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_reciprocal_divides_exactly(divisor, x):
    factor, shift = reciprocal(divisor)
    last = (2**31 // divisor) * divisor - 1  # the largest number that is one short of a multiple
    assert 2**31 <= factor < 2**32
    assert [each * factor >> shift for each in (x, last, 2**31 - 1)] == [
        each // divisor for each in (x, last, 2**31 - 1)
    ]


def kernel_names(function, *arguments):
    return {kernel.name for kernel in plan_of(function, *arguments, target=CPU).kernels}


@pytest.mark.slow
@pytest.mark.parametrize("batch", [8, 80])
def test_a_second_sequence_length_needs_a_third_of_the_kernels_at_most(batch):
    size = gpt.Size(layers=2, width=256, heads=4, vocabulary=2048, positions=512)
    state, step = gpt.seeded_state(size, layers.Seeded()), functools.partial(gpt.train_step, size)
    first, second = (kernel_names(step, state, *[np.zeros((batch, length), np.int32)] * 2) for length in (256, 384))
    assert 3 * len(second - first) <= len(second)


@pytest.mark.slow
def test_layers_that_differ_only_in_size_share_kernels():
    weights, image = mobilenet.seeded_weights(layers.Seeded()), np.zeros((1, *mobilenet.IMAGE_SHAPE), np.float32)
    assert len(kernel_names(mobilenet.logits, weights, image)) <= 10


def test_a_kernel_that_will_serve_one_shape_keeps_its_constants():
    def network(x, w):
        return jnp.sort(jnp.cumsum(jnp.tanh(x @ w), 0), 1).max(0)

    plan = plan_of(network, np.zeros((300, 200), np.float32), np.zeros((200, 100), np.float32), target=CPU)
    (product,) = (x for x in plan.steps if isinstance(x, Launch) and plan.kernels[x.kernel].name.startswith("matmul"))
    assert product.scalars == ()


@pytest.mark.slow
@pytest.mark.parametrize("length", [7, 64, 100, 203])
def test_kernels_for_any_length_are_right(length):
    def loss(w, x):
        q, k, v = ((x @ each).reshape(3, length, 2, 24).swapaxes(1, 2) for each in w)
        mixed = layers.attention(q, k, v, jnp.tri(length, dtype=bool)).swapaxes(1, 2).reshape(x.shape)
        return (jax.nn.standardize(mixed + x)[:, ::2] ** 3).mean()

    seeded, gradient = layers.Seeded(), jax.grad(loss, (0, 1))
    arguments = seeded.normal(3, 48, 48, scale=0.2), seeded.normal(3, length, 48)
    for got, expected in zip(jax.jit(gradient)(*arguments), on_cpu(gradient, *arguments), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())

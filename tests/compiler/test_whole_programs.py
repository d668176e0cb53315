"""Whole programs give JAX's results, and on a large card take the launches and the memory that they should."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import program_cases as cases
import pytest
from compiling import kernels_of, picking, plan_of
from jax import lax
from kernel_support import run_interpreted
from tables import quick_among

from anygpu.ir.dtypes import DType
from anygpu.ir.kernel.builder import KernelBuilder
from anygpu.ir.plan import steps as ir
from anygpu.ir.plan.walk import walk
from anygpu.ir.target import MatrixUnit, Target

UNITS = (MatrixUnit("mma.sync", DType.BF16, DType.F32, 16, 8, 16),)
LIMITS = {"local_memory_bytes": 47 << 10, "max_kernel_arguments": 128, "memory_bytes": 24 << 30}
CARD = Target(
    vendor="nvidia", compute_units=128, subgroup_size=32, matrix_units=UNITS, max_buffer_bytes=4 << 30, **LIMITS
)
QUICK = "decoding", "cross-entropy", "selective scan, ragged", "stencil", "blur", "forces", "transforms"


def shapes(*sizes, dtype=np.float32):
    return [jax.ShapeDtypeStruct(size, dtype) for size in sizes]


def launches(plan):
    return sum(times for step, times in walk(plan.steps) if isinstance(step, ir.Launch))


@pytest.mark.parametrize("name", quick_among(cases.CASES, *QUICK))
def test_case(name, configure):
    configure(schedule="gpu")
    cases.check(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.CASES)
def test_case_on_a_cpu(name, configure):
    configure(schedule="cpu")
    cases.check(name)


@pytest.mark.parametrize("name", [name for name, case in cases.CASES.items() if case.kernels])
def test_a_case_reaches_its_schedule(name):
    named = mock.patch.object(KernelBuilder, "kernel", autospec=True, side_effect=KernelBuilder.kernel)
    with cases.small_tables(), named as kernel:
        plan_of(cases.CASES[name].function, *cases.arguments_of(name), target=Target(compute_units=2))
    assert set(cases.CASES[name].kernels) <= {call.args[1] for call in kernel.call_args_list}


@pytest.mark.slow
@pytest.mark.parametrize("number", range(0, 40, 7))
@pytest.mark.parametrize("name", ["blur", "depthwise, strided", "long filter", "forces", "nearest neighbours"])
def test_any_configuration(name, number):
    def choose(schedule):
        configs = list(schedule.configs())
        return configs[number % len(configs)]

    with picking(choose), cases.small_tables():
        got = run_interpreted(cases.CASES[name].function, *cases.arguments_of(name), target=Target(compute_units=8))
    cases.assert_matches(got, name)


@pytest.mark.parametrize(
    ("function", "sizes", "most_launches", "most_bytes"),
    [
        (jax.value_and_grad(cases.cross_entropy), [(4, 512, 5003), (4, 512)], 4, 1 << 20),
        (cases.selective_scan, [(512, 4, 1536), (1536, 16), (512, 4, 16)], 2, 1 << 12),
        (cases.environments, [(4096, 4), (4, 64), (64, 2)], 4, 1 << 12),
        (jnp.searchsorted, [(1 << 20,), (10**6,)], 2, 1 << 12),
        (cases.lstm, [(100, 64, 512), (512, 2048), (512, 2048)], 2 * 100 + 3, 60 << 20),
        (cases.stencil, [(2048, 2048)], 2 * 3, 2 * 4 << 22),
        (cases.forces, [(30_000, 3)], 8, 8 << 20),
        (cases.nearest, [(1 << 18, 64), (256, 64)], 5, 130 << 20),
        (jax.nn.dot_product_attention, [(8, 1024, 12, 64)] * 3, 1, 2 << 20),
        (lambda x: jnp.fft.fft2(x + 1j), [(4096, 4096)], 2, 129 << 20),
    ],
)
def test_launches_and_memory(function, sizes, most_launches, most_bytes):
    plan = plan_of(function, *shapes(*sizes), target=CARD)
    assert launches(plan) <= most_launches and plan.temporary_bytes <= most_bytes


def test_weights_are_dequantised_as_they_are_staged():
    def times(x, weights, scales):
        return x @ (weights.astype(x.dtype) * scales).reshape(2048, -1)

    x, scales = shapes((16, 2048), (32, 1, 8192), dtype=jnp.bfloat16)
    plan = plan_of(times, x, *shapes((32, 64, 8192), dtype=jnp.int4), scales, target=CARD)
    assert plan.temporary_bytes < 2048 * 8192 / 2


def test_a_narrow_network_keeps_only_narrow_activations():
    def loss(w, x):
        for _ in range(4):
            x = jax.nn.relu(((x @ w).astype(float) * 3).astype(x.dtype))
        return x.astype(float).sum()

    plan = plan_of(jax.grad(loss), *shapes((256, 256), (1 << 16, 256), dtype=jnp.bfloat16), target=CARD)
    assert plan.temporary_bytes < 6.5 * (2 << 24)


def test_a_wide_recurrence_is_not_split_into_lanes():
    """Each work-group would read all of the weights at every step."""

    def run(h, w):
        return lax.fori_loop(0, 10, lambda _, h: jnp.tanh(h @ w), h)

    kernels = kernels_of(run, *shapes((8192, 256), (256, 256)), target=CARD)
    assert not [kernel.name for kernel in kernels if kernel.name.startswith("grid")]


@pytest.mark.slow
def test_a_core_does_not_take_a_strip_of_many_short_rows():
    def run(x, at):
        return lax.fori_loop(0, 5, lambda _, x: jnp.tanh(jax.ops.segment_sum(x, at, 17)[at] + x), x)

    core = Target(family="cpu", vector_lanes=16, compute_units=2)
    kernels = kernels_of(run, *shapes((1536, 128)), *shapes((1536,), dtype=np.int32), target=core)
    assert not [kernel.name for kernel in kernels if kernel.name.startswith("grid")]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, jnp.int4, bool])
def test_a_copy_has_its_own_memory_and_an_argument_that_passes_through_does_not(dtype):
    x = jnp.arange(5).astype(dtype)
    copy, (_, passed) = jax.jit(jnp.copy)(x), jax.jit(lambda x: (x[::-1], x))(x)
    assert copy.tolist() == passed.tolist() == x.tolist()
    assert copy.unsafe_buffer_pointer() != x.unsafe_buffer_pointer() == passed.unsafe_buffer_pointer()


def test_a_sum_is_split_if_one_wave_would_outlast_a_launch():
    with jax.enable_x64():
        plan = plan_of(jnp.matmul, *shapes((512, 60_000), (60_000, 512), dtype=float), target=Target(has_f64=True))
    assert max(step.origin.seconds for step, _ in walk(plan.steps) if isinstance(step, ir.Launch)) <= 0.04


@pytest.mark.parametrize("rows", [np.arange(80), np.arange(80)[::-1], np.arange(80) // 2, np.arange(80) + 1])
@pytest.mark.parametrize("method", ["add", "set", "max"])
def test_only_one_update_for_each_row_in_order_becomes_a_select(rows, method):
    def scatter(columns, updates):
        return getattr(jnp.full((80, 64), -0.5).at[rows, columns], method)(updates)

    columns, updates = np.arange(80, dtype=np.int32) - 5, np.linspace(-1, 1, 80, dtype=np.float32)
    np.testing.assert_array_equal(jax.jit(scatter)(columns, updates), cases.on_cpu(scatter, columns, updates))
    is_one_map = launches(plan_of(scatter, columns, updates, target=CARD)) == 1
    assert is_one_map == np.array_equal(rows, np.arange(80))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_gradient_of_a_relu_at_its_edges(dtype):
    x = np.array([-np.inf, -1, -0.0, 0, 1e-30, 2, np.inf, np.nan]).astype(dtype)
    y, gradient = jax.jit(lambda x: (jax.nn.relu(x), jax.grad(lambda x: jax.nn.relu(x).sum())(x)))(x)
    np.testing.assert_array_equal(np.float32(y), np.maximum(np.float32(x), 0))
    assert gradient.tolist() == [0, 0, 0, 0, 1, 1, 1, 0]


def test_on_nvidia_operands_are_fetched_in_order_and_loaded_by_ldmatrix():
    a, b, bias = shapes((1024, 1024), (1024, 1024), (1024,), dtype=jnp.bfloat16)
    (kernel,) = plan_of(lambda a, b, bias: a @ b + bias, a, b, bias, target=CARD).kernels
    header, _, body = kernel.parts[-1].partition(") {")
    assert (header.count("__global"), header.count("restrict")) == (4, 2)
    assert "x4.shared.b16" in body and "x2.trans.shared.b16" in body

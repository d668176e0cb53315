"""Generated Metal source, run through the real driver."""

import pytest

PRELUDE = """
import jax, numpy as np, pytest
from anygpu.runtime.devices.survey import list_devices
assert jax.devices()[0].device_kind == "Test double"
"""


def test_every_schedule(on_metal, tmp_path):
    source = """
import example_cases, kernel_cases, tile_cases, algorithm_cases
for cases in (kernel_cases, tile_cases, example_cases):
    for name in cases.CASES:
        cases.check(name)
for kind in (algorithm_cases.scans, algorithm_cases.sorts, algorithm_cases.scatters):
    algorithm_cases.check(kind())
"""
    assert on_metal(PRELUDE + source, ANYGPU_DUMP=tmp_path).stderr == ""
    kernels = "".join(path.read_text() for path in tmp_path.glob("*/*.metal"))
    assert all(
        word in kernels
        for word in ("simdgroup_half8x8", "simdgroup_bfloat8x8", "simd_shuffle_xor", "threadgroup_barrier")
    )


def test_attention(on_metal):
    assert on_metal(PRELUDE + "import attention_cases as cases\nfor name in cases.FEW: cases.check(name)").stderr == ""


def test_loops(on_metal):
    assert on_metal(PRELUDE + "import loop_cases as cases\nfor name in cases.CASES: cases.check(name)").stderr == ""


def test_limits_and_work_in_flight(on_metal):
    source = """
with jax.enable_x64(), pytest.raises(jax.errors.JaxRuntimeError, match="f64|float64"):
    jax.numpy.ones(3) / 3
assert jax.jit(sum)([np.full(999, n, np.int32) for n in range(70)])[0] == 69 * 35
step, x = jax.jit(lambda x: x + 1), np.zeros(4, np.float16)
for _ in range(2000):
    x = step(x)
assert x.tolist() == [2000] * 4
"""
    assert on_metal(PRELUDE + source).stderr == ""


@pytest.mark.parametrize(("fault", "message"), [("timeout", "GPU Timeout"), ("full", "RESOURCE_EXHAUSTED")])
def test_metals_errors_are_exceptions(on_metal, fault, message):
    source = f"""
import os
os.environ["METAL_DOUBLE"] = {fault!r}
with pytest.raises(jax.errors.JaxRuntimeError, match={message!r}):
    np.asarray(jax.numpy.arange(100_000) + 1)
"""
    on_metal(PRELUDE + source)


def test_an_older_macos(on_metal):
    on_metal(PRELUDE + "assert (jax.numpy.arange(3) * 2).tolist() == [0, 2, 4]", METAL_DOUBLE="old")

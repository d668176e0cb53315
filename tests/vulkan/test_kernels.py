"""Generated SPIR-V and users' GLSL, on lavapipe."""

import subprocess
from pathlib import Path

import pytest
import tables
from support import vulkan_folder

TESTS = Path(__file__).parents[1]

ROWS = tables.rows("kernel", "tile", "example", "loop", "attention", "algorithm", "program")
# What some rows are there to reach.
SPELLINGS = {
    "kernel: softmax": "ControlBarrier",
    "tile: aligned float16": "CooperativeMatrixKHR<f16",
    "tile: aligned int8": "CooperativeMatrixKHR<i8",
    "attention: window f16": "CooperativeMatrixKHR<f16",
}
assert set(SPELLINGS) <= set(ROWS)


@pytest.mark.parametrize("row", ROWS)
def test_a_case_is_right_and_valid(worker, dump, row):
    worker("vulkan", ANYGPU_DUMP=dump).check(row)
    for module in dump.glob("*/*.spv"):
        subprocess.run([vulkan_folder() / "bin/spirv-val", "--target-env", "vulkan1.2", module], check=True)
    assert SPELLINGS.get(row, "EntryPoint") in "".join(path.read_text() for path in dump.glob("*/5-kernels.spvasm"))


def test_raw_kernels_and_pallas(on_vulkan):
    files = [str(TESTS / "kernels" / name) for name in ("test_raw_source.py", "test_pallas.py")]
    on_vulkan(
        f"import pytest; assert pytest.main(['-qs', '--all', '-p', 'no:cacheprovider', '-k', 'not cpu', *{files}]) == 0"
    )


def test_without_a_body_or_a_compiler_a_raw_kernel_falls_back_or_says_what_to_do(on_vulkan):
    on_vulkan("""
        import os, anygpu, numpy as np, pytest

        def doubled(language, **more):
            sizes = {"inputs": ["x"], "outputs": lambda x: {"y": x}, "grid": 1, "group_size": 1}
            return anygpu.kernel("twice", source={language: "y[0] = 2 * x[0];"}, **sizes, **more)(np.float32([4]))

        assert doubled("glsl") == 8
        os.environ["PATH"] = ""
        for language, advice in (("opencl", "has no glsl source"), ("glsl", "`glslang` or `glslc` on the PATH")):
            with pytest.warns(UserWarning, match=advice):
                assert doubled(language, fallback=lambda x: x + x) == 8
            with pytest.raises(Exception, match=f"{advice}.*fallback"):
                doubled(language)
    """)


def test_an_array_beyond_the_storage_range(on_vulkan):
    on_vulkan("""
        import jax, jax.numpy as jnp, numpy as np
        size = 1 << 27
        x = jax.jit(lambda x: x.at[size - 5].set(-1) * 2, donate_argnums=0)(jnp.arange(size))
        assert x.nbytes == 512 << 20 and x.argmin() == size - 5
        assert x[np.array([3, size // 2, size - 1])].tolist() == [6, size, 2 * size - 2]
        assert np.asarray(x)[-2] == 2 * size - 4
    """)


@pytest.mark.slow
def test_a_conversion_and_its_inverse_still_round(on_vulkan):
    on_vulkan("""
        import jax, numpy as np
        jax.config.update("jax_enable_x64", True)
        numbers = np.array([70000, -2049, 16777217, 5])
        chains = "f4 f2 f4", "i4 f2 f4", "f8 f4 f8", "i4 f4 f8", "i4 f4 i4", "i8 f4 i8"
        for first, second, third in map(str.split, chains):
            there_and_back = lambda x: abs(x.astype(second)).astype(third)
            with np.errstate(over="ignore"):
                x = numbers.astype(first)
                np.testing.assert_array_equal(jax.jit(there_and_back)(x), there_and_back(x))
    """)


@pytest.mark.slow
def test_a_dropped_update_reads_nothing_in_a_replayed_plan(on_vulkan):
    on_vulkan("""
        import jax, numpy as np

        @jax.jit
        def lowered_often(x, places):
            for step in range(20):
                x = jax.lax.optimization_barrier(x.at[places].min(places - step))
            return x

        places = np.int32([2**31 - 1, 3, -(2**30), 2**29] * 4)
        assert lowered_often(np.zeros(8, np.int32), places).tolist() == [0, 0, 0, -16, 0, 0, 0, 0]
    """)

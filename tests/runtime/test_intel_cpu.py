import os

import pytest
from support import run_script

from anygpu.runtime import intel_cpu


@pytest.mark.parametrize(
    ("contents", "expected"),
    [(b"an older driver", "-own"), (b"\0disable-x86-scalar-to-vector\0", "-own -disable-x86-scalar-to-vector")],
)
def test_only_a_driver_that_knows_the_option_is_given_it(contents, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("CL_CONFIG_LLVM_OPTIONS", "-own")
    (tmp_path / "libintelocl.so").write_bytes(contents)
    for _ in range(2):
        intel_cpu.prepare(str(tmp_path / "libintelocl.so"))
    assert os.environ["CL_CONFIG_LLVM_OPTIONS"] == expected


def test_the_program_that_it_got_wrong():
    source = """
        import jax, numpy as np
        from fuzz.comparison import Setup

        def program(a, b):
            least = jax.numpy.minimum(a, ~a)
            return jax.numpy.concatenate([b, ~a, least]), jax.numpy.where(a != 0, ~a, a) - least

        a = np.arange(-12, 12, dtype=np.int32)
        with Setup("cpu", limits=(("compute_units", 1),)).applied():
            assert jax.jit(program)(a, a)[0][48:].tolist() == np.minimum(a, ~a).tolist()
    """
    run_script(source, "intel", CL_CONFIG_LLVM_OPTIONS=None)


def test_a_loop_whose_state_it_took_for_constant():
    source = """
        import jax, jax.numpy as jnp, numpy as np
        from jax import lax
        from support import on_cpu

        def program(x, row):
            def inner(_, block):
                return jnp.resize(jnp.concatenate([block.max(1), row]).T, (1, 3, 3))

            return lax.fori_loop(0, 3, lambda i, x: x.at[i % 2].add(lax.fori_loop(0, 2, inner, x[i % 2][None])[0]), x)

        arguments = np.arange(18, dtype=np.float16).reshape(2, 3, 3), np.float16([[20, -1, 30]])
        np.testing.assert_array_equal(jax.jit(program)(*arguments), on_cpu(program, *arguments))
    """
    run_script(source, "intel", CL_CONFIG_LLVM_OPTIONS=None, ANYGPU_SCHEDULE="cpu")

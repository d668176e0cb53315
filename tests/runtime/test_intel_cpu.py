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

import functools
import operator

import pytest

from anygpu.runtime.isolation import IsolatedError, describe_exit, isolated
from anygpu.tools.diagnosis import software
from anygpu.tools.diagnosis.hardware import System

LINUX = System("linux", "x86_64")


@pytest.mark.parametrize(
    ("system", "jax", "jaxlib", "status", "fix"),
    [
        (LINUX, "0.10.2", "0.10.2", "ok", ""),
        (LINUX, "0.9.2", "0.9.2", "error", "jax>=0.10.2"),
        (LINUX, "0.10.2", "0.11.2", "error", "jax==0.11.2"),
        (LINUX, "9.0.0.dev1", "9.0.0", "warning", "upgrade jax-anygpu"),
        (System("darwin", "x86_64"), "0.10.2", None, "error", "Intel Macs have no current jaxlib"),
    ],
)
def test_versions(system, jax, jaxlib, status, fix):
    finding = software.check_versions(system, jax, jaxlib)
    assert finding.status == status
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("environment", "statuses"),
    [
        ({"JAX_PLATFORMS": "anygpu,cpu", "ANYGPU_DEVICE": "opencl", "PATH": "/bin"}, []),
        ({"JAX_PLATFORMS": "cpu"}, ["error"]),
        ({"JAX_PLATFORMS": "cpu,anygpu"}, ["warning"]),
        ({"JAX_PLATFORM_NAME": "gpu"}, ["error"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, ["warning"]),
    ],
)
def test_variables_that_hide_us(environment, statuses):
    assert [finding.status for finding in software.check_variables(environment)] == statuses


def test_a_call_in_another_process_gives_its_result_or_its_error():
    assert isolated(functools.partial(operator.add, 2, 3), 60) == 5
    with pytest.raises(IsolatedError, match=r"failed: .*division by zero"):
        isolated(functools.partial(operator.truediv, 2, 0), 60)


@pytest.mark.parametrize(
    ("status", "words"),
    [(-11, "crashed with SIGSEGV"), (0xC0000005, "crashed with 0xC0000005"), (3, "ended with status 3")],
)
def test_how_a_process_ended_on_each_system(status, words):
    assert describe_exit(status) == words

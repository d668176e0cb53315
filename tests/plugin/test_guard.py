"""What is made of a self-test's failures. tests/metal and tests/opencl_vendors have real ones."""

import dataclasses

import pytest
from fake_devices import device

from anygpu import settings
from anygpu.ir.dtypes import DType
from anygpu.ir.target import MatrixUnit, Target
from anygpu.plugin.guard import checks, choosing, comparison, features, trial, verdicts
from anygpu.runtime.devices.choice import NoDeviceError
from anygpu.runtime.isolation import IsolatedError, TimedOutError

ON_OPENCL, ON_VULKAN = (device(id, id, location="0000:03:00.0") for id in ("opencl:0", "vulkan:0"))
BOTH = [dataclasses.replace(x, target=dataclasses.replace(x.target, dialect=x.api)) for x in (ON_VULKAN, ON_OPENCL)]


@pytest.fixture
def failing(configure, tmp_path, monkeypatch):
    configure(cache_dir=tmp_path, device="")
    return lambda **by_api: monkeypatch.setattr(trial, "failures_of", lambda device: by_api.get(device.api, {}).items())


def test_a_card_stays_on_opencl_unless_that_is_broken(failing, caplog):
    failing()
    assert [each.id for each in choosing.trusted_devices(BOTH, settings.load())] == ["opencl:0"]
    failing(opencl={trial.BASICS: IsolatedError("crashed with SIGSEGV")})
    verdicts.examine(BOTH[1])
    assert [each.id for each in choosing.trusted_devices(BOTH, settings.load())] == ["vulkan:0"]
    assert "crashed with SIGSEGV" in caplog.text and "through Vulkan" in caplog.text
    with pytest.raises(NoDeviceError, match="asks for opencl:0"):
        choosing.trusted_devices(BOTH, dataclasses.replace(settings.load(), device=("opencl",)))


def test_a_feature_goes_off_alone(failing, caplog):
    failing(opencl={features.WIDE_LOADS: IsolatedError("failed: wrong")})
    (chosen,) = choosing.trusted_devices(BOTH, settings.load())
    assert chosen.target == dataclasses.replace(BOTH[1].target, widest_access_bytes=0)
    assert len(caplog.records) == 1


@pytest.mark.parametrize("check", [trial.BASICS, features.F16])
def test_a_timeout_is_not_remembered(failing, check):
    failing(opencl={check: TimedOutError("hung")})
    assert not choosing.trusted_devices(BOTH, settings.load())[0].target.converts_f16
    failing()
    assert choosing.trusted_devices(BOTH, settings.load())[0].target.converts_f16


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_the_cpu_of_this_jax_can_judge_matrices(dtype, monkeypatch):
    judged = []
    monkeypatch.setattr(comparison, "require_equal", lambda name, *_: judged.append(name))
    checks.check_feature("", Target(matrix_units=(MatrixUnit("mma.sync", dtype, DType.F32, 16, 8, 16),)))
    assert set(judged) == {"matmul", "attention"}

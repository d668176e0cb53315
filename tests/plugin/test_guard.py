"""What is made of a self-test's failures. tests/metal and tests/opencl_vendors have real ones."""

import dataclasses

import numpy as np
import pytest
from fake_devices import device
from support import run_script

from anygpu import settings
from anygpu.errors import AnygpuError
from anygpu.ir.dtypes import DType
from anygpu.plugin.guard import checks, choosing, features, trial, verdicts
from anygpu.plugin.guard.cases import Case
from anygpu.runtime.devices.choice import NoDeviceError
from anygpu.runtime.isolation import IsolatedError, TimedOutError
from anygpu.tools.check.judging import chosen_judge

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


@pytest.mark.parametrize("error", [TimedOutError("hung"), IsolatedError("failed: RESOURCE_EXHAUSTED: Out of memory")])
@pytest.mark.parametrize("check", [trial.BASICS, features.F16])
def test_what_may_pass_is_not_remembered(failing, check, error):
    failing(opencl={check: error})
    assert not choosing.trusted_devices(BOTH[1:], settings.load())[0].target.converts_f16
    failing()
    assert choosing.trusted_devices(BOTH[1:], settings.load())[0].target.converts_f16


def test_after_a_hang_the_other_api_is_used_and_after_two_nobody_waits(failing):
    failing(opencl={trial.BASICS: TimedOutError("hung")})
    for is_remembered in (False, True):
        assert [each.id for each in choosing.trusted_devices(BOTH, settings.load())] == ["vulkan:0"]
        assert bool(verdicts.remembered(BOTH[1])) == is_remembered


@pytest.mark.parametrize(
    ("passes", "blamed"),
    [
        (lambda off: features.WIDE_LOADS in off, [features.WIDE_LOADS]),
        (lambda off: len(off) > 1, [features.WIDE_LOADS, features.F16, features.FMA]),
        (lambda off: False, [trial.BASICS]),
    ],
    ids=["one feature", "several", "the device"],
)
def test_a_failure_of_the_last_stage_is_traced_to_its_cause(passes, blamed, monkeypatch):
    failure = "shipped", "FFT", IsolatedError("failed")
    monkeypatch.setattr(trial, "_first_failure", lambda device, stages, off: None if passes(off) else failure)
    assert [name for name, _ in trial.failures_of(ON_OPENCL)] == blamed


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["llvm.x86", "no.such"])
def test_a_cpus_dot_products_are_used_only_if_its_driver_builds_them(tmp_path, prefix):
    (tmp_path / "sitecustomize.py").write_text(
        "from anygpu.runtime.devices import card\n"
        "joined = card.joined_source\n"
        f"card.joined_source = lambda kernels: joined(kernels).replace('llvm.x86', '{prefix}')"
    )
    source = f"""
        import jax.numpy as jnp, numpy as np
        from anygpu.plugin.guard import features, verdicts
        from anygpu.runtime.devices.survey import list_devices

        for x in (np.ones((64, 64), dtype) for dtype in (np.int8, jnp.bfloat16)):
            assert (jnp.matmul(x, x, preferred_element_type=jnp.promote_types(x.dtype, np.int32)) == 64).all()
        (device,) = list_devices()
        offered = {{features.BYTE_DOTS, features.BF16_DOTS}} & set(features.features_of(device.target))
        assert set(verdicts.remembered(device).absent) == (offered if {prefix == "no.such"} else set())
    """
    run_script(source, "intel", PYTHONPATH=tmp_path, ANYGPU_CACHE_DIR=tmp_path)


def test_a_cpu_drivers_fma_is_tested(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from anygpu.runtime.devices import card\n"
        "joined = card.joined_source\n"
        "card.joined_source = lambda kernels: joined(kernels).replace('fma(', 'no_such_function(')"
    )
    source = "import jax, numpy as np; print(jax.numpy.matmul(np.ones((40, 40)), np.ones((40, 40)))[0, 0])"
    process = run_script(source, "intel", hides_announcement=False, PYTHONPATH=tmp_path, ANYGPU_CACHE_DIR=tmp_path)
    assert (process.stdout, "Testing" in process.stderr) == ("40.0\n", False)


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_the_cpu_of_this_jax_can_judge_matrices(dtype):
    judge = chosen_judge()
    for case in (checks.product_case(dtype, 20, 24, 16), checks.attention_case(dtype, 1, 3, 136, 32)):
        assert judge.faults(case, [dtype.value]) == [""]


def test_a_wrong_result_names_its_case_and_its_place():
    case = Case(lambda xp, x: x + (xp.arange(3) == 1) * (xp is np), (np.float32([5, 6, 7]),))
    with pytest.raises(AnygpuError, match=r"`planted` gave 6.0 for 7.0 at \[1\], and 1 of 3 values"):
        chosen_judge().require("planted", case)

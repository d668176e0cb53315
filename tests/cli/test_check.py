import re
from pathlib import Path

import pytest
from cli_support import anygpu, anygpu_json

# Run by every process: the driver is given a changed source.
SABOTAGE = """
from dataclasses import replace
from anygpu.runtime.devices.card import Card

build = Card.build
changed = lambda kernel: replace(kernel, parts=tuple({change} for s in kernel.parts))
Card.build = lambda card, kernels, cache: build(card, [x if x.name == "check" else changed(x) for x in kernels], cache)
"""
WITHOUT_F64 = """
from dataclasses import replace
from anygpu.runtime.devices import survey

with_features = survey.with_features
survey.with_features = lambda target, features: with_features(replace(target, has_f64=False), features)
"""


@pytest.mark.slow
def test_every_schedule_passes_and_the_speed_is_measured():
    report = anygpu_json("check")
    assert (report["ok"], report["failures"]) == (True, [])
    assert sum(each["cases"] for each in report["schedules"]) > 200
    assert set(report["speed"]) == {"launch_us", "launch_and_wait_us", "gb_per_s"} | {
        f"tflops_{name}" for name in ("f32", "f16", "bf16")
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "problem"),
    [('s.replace("FMA(", "-FMA(")', "values are wrong"), ('s + "@" * ("FMA(" in s)', "could not build")],
)
def test_a_failure_comes_with_its_kernel(tmp_path, change, problem):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE.format(change=change))
    report = anygpu(
        "check", "--only", "convolution", status=1, driver="intel", PYTHONPATH=tmp_path, TMPDIR=tmp_path
    ).stdout
    assert "FAILED convolution, 3 by 3, float32" in report
    assert problem in report and len(report.splitlines()) < 20
    details = Path(report.splitlines()[-1].partition("attach ")[2]).read_text()
    (kernel, *_) = re.findall(r"void (matmul\w*)\(", details)
    assert re.search(f"Kernels: .*{kernel}", details) if problem == "values are wrong" else "wrong" not in details


@pytest.mark.slow
def test_a_device_without_f64_passes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_F64)
    assert anygpu("check", "--only", "attention", PYTHONPATH=tmp_path).stdout.endswith("PASS\n")


def test_an_unknown_schedule_lists_the_known():
    assert "Choose from: map, " in anygpu("check", "--only", "maps", status=1).stderr

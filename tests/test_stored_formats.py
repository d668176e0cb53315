"""What users stored with a release still opens. Commit 7acfcf1 wrote the files in stored/version_1: never edit them."""

import dataclasses
from pathlib import Path

import jax
import pytest
from compiling import plan_of

from anygpu import settings
from anygpu.compiler.choices import Choices
from anygpu.ir.dtypes import DType
from anygpu.ir.target import MatrixUnit, Target
from anygpu.pod import definition
from anygpu.pod.hostfile import Host
from anygpu.runtime.cache.tuning_store import TuningStore

STORED = Path(__file__).with_name("stored") / "version_1"
GPU = Target(name="Example Card", driver_version="Example 1.0")
CPU = Target(name="Example CPU", driver_version="Example 1.0", family="cpu", vector_lanes=16, compute_units=2)


def stored_settings():
    return settings.read({"ANYGPU_CONFIG": str(STORED / "settings.toml")})


def test_settings():
    read = stored_settings()
    assert read.device == ("opencl:example card #0000:01:00.0",)
    assert (read.memory_limit, read.cache_limit) == (2 << 30, 10**8)
    assert (read.schedule, read.virtual_devices, read.host_ops) == ("gpu", 2, "forbid")


def test_a_pod(monkeypatch):
    monkeypatch.setattr(settings, "load", stored_settings)
    hosts = Host("node-a"), Host("node-b", "ops", 2222)
    assert definition.load("lab") == definition.Pod("lab", "3f9a1c07", hosts, False, ("python3.12", "python3"), 2)


def picked(target, tuning, monkeypatch):
    """By each decision's key, in compiling the program that was tuned."""
    picks, pick = {}, Choices.pick
    monkeypatch.setattr(Choices, "pick", lambda self, key, *rest: picks.setdefault(key, pick(self, key, *rest)))
    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(256, 128), (128, 512), (300, 2000)])
    plan_of(lambda a, b, c: (a @ b, c.sum(1), c.sum(0)), *shapes, target=target, tuning=tuning.items())
    monkeypatch.undo()
    return picks


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_a_winner_still_picks_its_tile(target, monkeypatch):
    winners = TuningStore(STORED).read(target)
    assert winners and winners.items() <= picked(target, winners, monkeypatch).items()
    assert not winners.items() <= picked(target, {}, monkeypatch).items()


def test_a_tile_that_no_longer_fits_becomes_the_nearest(monkeypatch):
    key = "gpu matmul f32 1x256x512x128 NN"
    assert picked(GPU, {key: (16, 16, 8, 8, 8)}, monkeypatch)[key] in [(16, 16, 4, 8, 8), (16, 16, 8, 4, 8)]


def test_a_winner_that_is_no_longer_offered_still_picks_its_tile(monkeypatch):
    winners = TuningStore(STORED).read(CPU)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("anygpu.compiler.schedules.cpu.matmul.worth_timing", lambda ranked: ranked[:1])
        assert winners.items() <= picked(CPU, winners, monkeypatch).items()


def test_an_old_winner_keeps_no_product_off_the_matrix_units():
    unit = MatrixUnit("cooperative", DType.F16, DType.F32, 16, 16, 16)
    target = dataclasses.replace(GPU, dialect="vulkan", subgroup_size=32, matrix_units=(unit,))
    shapes = [jax.ShapeDtypeStruct(shape, "float16") for shape in [(256, 128), (128, 512)]]
    tuning = TuningStore(STORED).read(GPU).items()
    (kernel,) = plan_of(lambda a, b: a @ b, *shapes, target=target, tuning=tuning).kernels
    assert b"SPV_KHR_cooperative_matrix" in kernel.words

"""Equal groups are scheduled once, and a kernel is built once."""

import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import plan_of, stablehlo_of
from support import on_cpu, script_result

import anygpu
from anygpu.compiler import pipeline
from anygpu.compiler.options import Options
from anygpu.compiler.pipeline import compile_program
from anygpu.compiler.schedules import choosing
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.plan.steps import Launch
from anygpu.ir.target import Target

MODEL = """
import json, sys, jax, jax.numpy as jnp, numpy as np, support

def model(x, weights):
    for number, (up, down) in enumerate(weights, 1):
        activation = ACTIVATION if number == len(weights) else jax.nn.gelu
        x = x + activation(jax.nn.standardize(x) @ up) @ down
    return jax.nn.softmax(x)

weights = [(np.full((64, 256), 0.01, "f"), np.full((256, 64), 0.01, "f"))] * 24
jax.devices()
with support.counting() as counts:
    jax.jit(model)(np.ones((32, 64), "f"), weights)
print(counts.kernels_built)
"""


def test_equal_layers_are_scheduled_once_and_keep_their_own_lines():
    def model(x, weights):
        for w in weights[1:]:
            x = jax.nn.softmax(jnp.tanh(x @ w))
        return jax.nn.softmax(jnp.tanh(x @ weights[0]))

    x = jax.ShapeDtypeStruct((512, 512), np.float32)
    with mock.patch.object(choosing, "picks_for", side_effect=choosing.picks_for) as schedule:
        plan = plan_of(model, x, [x] * 24, target=Target())
    assert schedule.call_count == len(plan.kernels) == 2
    lines = [step.origin.location for step in plan.steps if isinstance(step, Launch)]
    assert (len(lines), len(set(lines[:-2])), len(set(lines))) == (48, 1, 2)


@pytest.mark.slow
def test_an_edit_rebuilds_only_the_kernels_that_it_changed(tmp_path):
    first, edited, again = (
        script_result(MODEL.replace("ACTIVATION", name), "intel", ANYGPU_CACHE_DIR=tmp_path)
        for name in ("jax.nn.gelu", "jax.nn.relu", "(lambda x: jax.nn.gelu(x))")
    )
    assert (first >= 4, edited, again) == (True, 1, 0)


@pytest.mark.parametrize("pattern", [r"target\.family\b", r"compute_units == 1"])
def test_only_the_schedules_and_the_choice_of_target_ask_for_the_family(pattern):
    root = Path(anygpu.__file__).parent
    asking = [file for file in root.rglob("*.py") if re.search(pattern, file.read_text(encoding="utf-8"))]
    assert asking
    assert {file.relative_to(root).as_posix() for file in asking} <= {
        "compiler/schedules/families.py",
        "compiler/cost/families.py",
        "compiler/cost/cpu.py",
        "runtime/cache/tuning_migration.py",
        "runtime/devices/survey.py",
    }


def test_a_later_program_takes_the_tasks_and_the_code_of_an_equal_group():
    def compiled(function):
        with (
            mock.patch.object(Emitter, "task", autospec=True, side_effect=Emitter.task) as task,
            mock.patch.object(pipeline, "legalize", side_effect=pipeline.legalize) as legalize,
        ):
            plan = compile_program(stablehlo_of(function, x), Target(name="one that only this test has"), Options())
        return plan.kernels[0], task.call_count, legalize.call_count

    x = jax.ShapeDtypeStruct((300, 300), np.float32)
    first, *counts = compiled(lambda x: jnp.tanh(x @ x))
    assert counts == [1, 1]
    assert compiled(lambda x: jnp.tanh(x @ x) @ x) == (first, 1, 1)


def spectral_loss(field, weights):
    modes = jnp.einsum("bixy,ioxy->boxy", jnp.fft.rfft2(field)[..., :12, :12], weights)
    return (jnp.fft.irfft2(modes, field.shape[-2:]) ** 2).sum()


@pytest.mark.slow
@pytest.mark.parametrize("target", [Target(), Target(family="cpu", vector_lanes=8)], ids=["gpu", "cpu"])
@pytest.mark.parametrize("batch", [8, 80])
def test_the_gradient_of_a_spectral_layer_has_few_kernels(batch, target):
    field, weights = np.zeros((batch, 32, 64, 64), np.float32), np.zeros((32, 32, 12, 12), np.complex64)
    names = [kernel.name for kernel in plan_of(jax.grad(spectral_loss, (0, 1)), field, weights, target=target).kernels]
    assert sum(name.startswith("matmul") for name in names) == 3
    assert len(names) <= 16


@pytest.mark.slow
def test_the_gradient_of_a_spectral_layer_is_right(schedule):
    normal, gradient = np.random.default_rng(0).standard_normal, jax.grad(spectral_loss, (0, 1))
    arguments = normal((8, 9, 16, 32), np.float32), normal((9, 10, 12, 24), np.float32).view(np.complex64)
    for got, expected in zip(jax.jit(gradient)(*arguments), on_cpu(gradient, *arguments), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())

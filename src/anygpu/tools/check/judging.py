"""Runs cases on JAX's default device, and compares with NumPy. Drivers may crash, so this has a process of its own."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anygpu.runtime import timing
from anygpu.tools.check.cases import CASES, Case, Indices

# Of the largest result, where a case rounds many times.
_TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 1e-2, "bfloat16": 5e-2}

Variant = tuple[str, str]  # a case's name, and a type


def wrong_variants(schedule: str, variants: Sequence[Variant]) -> list[Variant]:
    """A case's types run as one program, which the driver builds sooner than many."""
    wrong = []
    for name in dict.fromkeys(name for name, _ in variants):
        dtypes = [dtype for each, dtype in variants if each == name]
        try:
            faults = _faults(CASES[schedule][name], dtypes)
        except jax.errors.JaxRuntimeError as error:
            faults = [str(error)] * len(dtypes)
        wrong += [(name, dtype) for dtype, fault in zip(dtypes, faults, strict=True) if fault]
    return wrong


def fault_and_kernels(schedule: str, name: str, dtype: str) -> tuple[str, list[str]]:
    with timing.recording() as records:
        (fault,) = _faults(CASES[schedule][name], [dtype])
    plans = [record.plan for record in records if isinstance(record, timing.CompileTime)]
    return fault, [kernel.name for plan in plans for kernel in plan.kernels]


def _faults(case: Case, dtypes: Sequence[str]) -> list[str]:
    """For each type, what is wrong, or nothing."""
    arguments = [[_argument(case, number, dtype) for number in range(len(case.arguments))] for dtype in dtypes]
    with jax.enable_x64():
        results = jax.device_get(jax.jit(lambda all: [case.function(jnp, *each) for each in all])(arguments))
    faults = []
    for dtype, inputs, got in zip(dtypes, arguments, results, strict=True):
        expected = case.function(np, *map(_widened, inputs))
        tolerance = 0 if case.is_exact else _TOLERANCES[dtype]
        pairs = zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)
        faults.append(next(filter(None, (_difference(*pair, tolerance) for pair in pairs)), ""))
    return faults


def _argument(case: Case, number: int, dtype: str) -> Any:
    shape, random = case.arguments[number], np.random.default_rng(number)
    if isinstance(shape, Indices):
        return random.integers(0, shape.limit, shape.count, np.int32)
    lowest = 0 if dtype.startswith(("u", "bool")) else -3
    return (random.integers(lowest, 4, shape) if case.is_exact else random.uniform(-1, 1, shape)).astype(
        jnp.dtype(dtype)
    )


def _widened(x: Any) -> Any:
    return x.astype(np.float64 if jnp.issubdtype(x.dtype, jnp.floating) else np.int64)


def _difference(got: Any, expected: Any, tolerance: float) -> str:
    # As the device does it: integers wrap, and floats round once.
    got, expected = _widened(got), _widened(np.asarray(expected).astype(got.dtype))
    is_wrong = ~(np.abs(got - expected) <= tolerance * np.abs(expected).max())
    if not is_wrong.any():
        return ""
    place = tuple(np.argwhere(is_wrong)[0].tolist())
    return (
        f"{is_wrong.sum()} of {got.size} values are wrong; at {list(place)}, {got[place]} should be {expected[place]}"
    )

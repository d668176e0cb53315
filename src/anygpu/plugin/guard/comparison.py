"""Runs a check on us, and says how its results differ from the right ones."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from anygpu.errors import AnygpuError
from anygpu.plugin import PLATFORM


def compare(name: str, function: Callable[..., Any], *arguments: Any, tolerance: float = 0) -> None:
    """With JAX's CPU."""
    try:
        ours, theirs = (_run_on(platform, function, arguments) for platform in (PLATFORM, "cpu"))
    except RuntimeError as error:
        raise AnygpuError(f"the check `{name}` could not run: {error}") from None
    for number, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
        require_equal(name, got, expected, tolerance, f" in its result {number}")


def require_equal(name: str, got: Any, expected: Any, tolerance: float = 0, where: str = "") -> None:
    if jax.numpy.issubdtype(got.dtype, np.floating):  # NumPy does not count bf16 among them
        right = np.isclose(got.astype(float), expected.astype(float), tolerance, tolerance, equal_nan=True)
    else:
        right = got == expected
    if not right.all():
        place = np.argmin(right)
        raise AnygpuError(f"the check `{name}` gave {got.flat[place]} for {expected.flat[place]}{where}")


def _run_on(platform: str, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
    results = jax.jit(function)(*jax.device_put(arguments, jax.devices(platform)[0]))
    return [np.asarray(result) for result in jax.tree.leaves(results)]

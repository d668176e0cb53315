"""Prove a device: compile and run a program on it, check the result, and time a matmul."""

import math
import tempfile
import time
from typing import Any, NamedTuple

from anygpu import features
from anygpu.errors import AnygpuError
from anygpu.plugin.guard import verdicts
from anygpu.runtime.devices.survey import DeviceInfo
from anygpu.runtime.isolation import IsolatedError, isolated

_ORDER = 1024


class JaxMisfitError(IsolatedError):
    """The device was never reached, because this jax is not what we expect."""


class Speed(NamedTuple):
    """Of a matmul, in GFLOP/s."""

    f32: float
    f16: float

    def __str__(self) -> str:
        return f"{self.f32:.0f} GFLOP/s in f32 and {self.f16:.0f} in f16"


def try_device(device: DeviceInfo, timeout_s: float = 600) -> Speed:
    """Raises IsolatedError if it does not work."""
    # With an empty cache, the driver has to build the kernels.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        if verdicts.needs_test(device) and (verdict := verdicts.remembered_or_new(device)).failure:
            raise IsolatedError(verdict.failure)
        verdicts.share(device, cache)
        variables = {"ANYGPU_DEVICE": device.id, "ANYGPU_VIRTUAL_DEVICES": "1", "ANYGPU_CACHE_DIR": cache}
        variables |= {"JAX_PLATFORMS": "anygpu", "JAX_PLATFORM_NAME": ""}
        outcome = isolated(_speed_or_misfit, timeout_s, variables)
    if isinstance(outcome, str):
        raise JaxMisfitError(f"failed: {outcome}")
    return outcome


def _speed_or_misfit() -> Speed | str:
    try:
        return _check_and_time()
    except features.MISFITS as error:  # drivers raise none of these
        return features.describe_misfit("its devices", error)
    except RuntimeError as error:
        if features.ADVICE in str(error):
            return str(error)
        raise


def _check_and_time() -> Speed:
    import jax
    import numpy as np

    a, b = np.random.default_rng(0).standard_normal((2, _ORDER, _ORDER), np.float32)
    matmul, operands = jax.jit(jax.numpy.matmul), jax.device_put((a, b))
    product = a.astype(np.float64) @ b
    sums = jax.jit(lambda x: jax.numpy.exp(x).sum(1))(operands[0])
    for name, result, expected in ("matmul", matmul(*operands), product), ("reduction", sums, np.exp(a).sum(1)):
        error = np.abs(np.asarray(result) - expected).max() / np.abs(expected).max()
        if not error < 1e-4:
            raise AnygpuError(f"a {name} gave a wrong result, with a relative error of {error:.1e}")
    return Speed(_rate(matmul, operands), _rate(matmul, jax.device_put((a.astype(np.float16), b.astype(np.float16)))))


def _rate(matmul: Any, operands: Any) -> float:
    matmul(*operands).block_until_ready()
    best, deadline = math.inf, time.perf_counter() + 0.3
    while (start := time.perf_counter()) < deadline:
        matmul(*operands).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * _ORDER**3 / best / 1e9

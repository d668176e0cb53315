"""Prove a device: compile and run a program on it, check the result, and time a matmul."""

import math
import tempfile
import time

from anygpu import features
from anygpu.errors import AnygpuError
from anygpu.runtime.isolation import IsolatedError, isolated

_ORDER = 1024


class JaxMisfitError(IsolatedError):
    """The device was never reached, because this jax is not what we expect."""


def try_device(device_id: str, timeout_s: float = 180) -> float:
    """The device's speed in GFLOP/s. Raises IsolatedError if it does not work."""
    # With an empty cache, the driver has to build the kernels.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        variables = {"ANYGPU_DEVICE": device_id, "ANYGPU_VIRTUAL_DEVICES": "1", "ANYGPU_CACHE_DIR": cache}
        variables |= {"JAX_PLATFORMS": "anygpu", "JAX_PLATFORM_NAME": ""}
        outcome = isolated(_speed_or_misfit, timeout_s, variables)
    if isinstance(outcome, str):
        raise JaxMisfitError(f"failed: {outcome}")
    return outcome


def _speed_or_misfit() -> float | str:
    try:
        return _check_and_time()
    except features.MISFITS as error:  # drivers raise none of these
        return features.describe_misfit("its devices", error)
    except RuntimeError as error:
        if features.ADVICE in str(error):
            return str(error)
        raise


def _check_and_time() -> float:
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
    best, deadline = math.inf, time.perf_counter() + 0.3
    while (start := time.perf_counter()) < deadline:
        matmul(*operands).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * _ORDER**3 / best / 1e9

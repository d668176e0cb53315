"""What the device reaches with our kernels: launches, memory and products."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_SECONDS_PER_FIGURE = 0.5
_LAUNCHES = 200
# A larger product is tried while the last took less than this.
_BRIEF_SECONDS = 0.02


def measure() -> dict[str, float]:
    step, x = jax.jit(lambda x: x + 1), jnp.zeros(8)

    def chain() -> Any:
        y = x
        for _ in range(_LAUNCHES):
            y = step(y)
        return y

    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 1 << 30)
    a, b = (jnp.full(min(1 << 25, limit // 32), fill, jnp.float32) for fill in (1, 2))
    return {
        "launch_us": 1e6 * _best(chain) / _LAUNCHES,
        "launch_and_wait_us": 1e6 * _best(lambda: step(x)),
        "gb_per_s": 3 * a.nbytes / _best(lambda: jnp.add(a, b)) / 1e9,
        "tflops_f32": _product_rate("float32"),
        "tflops_f16": _product_rate("float16"),
        "tflops_bf16": _product_rate("bfloat16"),
    }


def _product_rate(dtype: str) -> float:
    rate = 0.0
    for order in (512, 1024, 2048, 4096):
        a, b = (jax.random.normal(jax.random.key(seed), (order, order), dtype) for seed in range(2))
        seconds = _best(lambda a=a, b=b: a @ b)  # type: ignore[misc]
        rate = max(rate, 2 * order**3 / seconds / 1e12)
        if seconds > _BRIEF_SECONDS:
            break
    return rate


def _best(work: Callable[[], Any]) -> float:
    work().block_until_ready()
    best, deadline = math.inf, time.perf_counter() + _SECONDS_PER_FIGURE
    while (start := time.perf_counter()) < deadline:
        work().block_until_ready()
        best = min(best, time.perf_counter() - start)
    return best

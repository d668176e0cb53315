"""PYTHONPATH=tests python -m soak: threads that share a device, and memory over long runs. The tests run it briefly."""

import argparse
import ctypes
import faulthandler
import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anygpu.runtime.core.counters import read_counters


def threads(seconds):
    """Eight threads compile, run, transfer and drop arrays, one another's too. Gives the number of results checked."""
    shelf, lock, deadline = {}, threading.Lock(), time.monotonic() + seconds
    programs = [
        (jax.jit(lambda x: x[::-1] + 1), lambda x: x[::-1] + 1),
        (jax.jit(jnp.cumsum), lambda x: x.cumsum(dtype=np.int32)),
        (jax.jit(lambda x: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, -s[1]), (0, x))[1]), np.negative),
        (jax.jit(lambda x: jax.pure_callback(np.sort, x, x + 1)), lambda x: np.sort(x + 1)),
        (lambda x: jax.jit(jnp.invert, donate_argnums=0)(x + 0), np.invert),
        (lambda x: jax.device_put(jax.device_put(x, jax.devices("cpu")[0]), x.device), np.copy),
    ]

    def work(seed):
        choose, checked = random.Random(seed), 0
        while not checked or time.monotonic() < deadline:
            fresh = np.arange(choose.choice([5, 1000, 100_003]), dtype=np.int32) + choose.randrange(99)
            with lock:
                found = shelf.get(choose.randrange(24))
            x, expected = found or (jnp.asarray(fresh), fresh)
            if choose.random() < 0.01:
                factor = choose.randrange(1 << 20)
                x, expected = jax.jit(lambda x, factor=factor: x * factor)(x), expected * np.int32(factor)
            for ours, theirs in choose.choices(programs, k=3):
                x, expected = ours(x), theirs(expected)
            with lock:
                shelf[choose.randrange(16)] = x, expected
            if choose.random() < 0.7:
                np.testing.assert_array_equal(x, expected)
                checked += 1
        return checked

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(work, range(8)))


def training(steps):
    """Gives `memory()` at five even points."""

    def step(weights, x):
        gradients = jax.grad(lambda w: jnp.mean((jnp.tanh(x @ w[0]) @ w[1] - x) ** 2))(weights)
        return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)

    jitted, batch = jax.jit(step, donate_argnums=0), np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)
    weights, readings = [jnp.eye(32), jnp.eye(32)], []
    for _ in range(5):
        for _ in range(steps // 5):
            weights = jitted(weights, batch)
        assert np.isfinite(weights[0]).all()
        readings.append(memory())
    return readings


def compilations(count):
    """Gives `memory()` at five even points. Every program has a kernel and a constant of its own."""
    x, readings = jnp.ones(1000, jnp.int32), []
    for number in range(1, count + 1):
        assert np.asarray(jax.jit(lambda x, n=number: x * n + np.arange(1000))(x))[7] == number + 7
        if number % (count // 5) == 0:
            readings.append(memory())
    return readings


def memory():
    jax.clear_caches()
    gc.collect()
    executables = read_counters().live_executables
    resident = None
    if Path("/proc/self/statm").exists():
        ctypes.CDLL(None).malloc_trim(0)
        resident = int(Path("/proc/self/statm").read_text().split()[1]) // 256
    return {
        "host MiB": resident,
        "device bytes": jax.devices()[0].memory_stats()["pool_bytes"],
        "executables": executables,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--compilations", type=int, default=2000)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "anygpu,cpu")
    print("Training:", *training(options.steps), sep="\n  ", flush=True)
    print("Compilations:", *compilations(options.compilations), sep="\n  ", flush=True)
    faulthandler.dump_traceback_later(options.seconds + 600, exit=True)
    print(f"Threads: {threads(options.seconds)} results were right")

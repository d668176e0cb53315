"""Runs programs on us and on JAX's CPU. Several share a compilation, since each one has a fixed cost."""

import contextlib
import dataclasses
import os
import warnings
import zlib
from dataclasses import dataclass
from unittest import mock

import compiling
import jax
import jax.numpy as jnp
import loop_cases
import numpy as np
from jax import lax
from support import KEEPING_NAN

from anygpu import settings
from fuzz.arrays import array
from fuzz.shardings import sharded, some_sharding

QUICK_REFERENCE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    # With it, XLA may skip a rounding that the program asks for.
    "xla_allow_excess_precision": False,
    **KEEPING_NAN,
}


@dataclass(frozen=True)
class Setup:
    """All that decides how a program is compiled."""

    schedule: str
    x64: bool = False
    # Fields of the Target that are set to what another device would report.
    limits: tuple[tuple[str, int], ...] = ()
    # If not 0, it seeds a choice among the tuner's candidates in place of each default.
    tuning: int = 0
    # If not 0, the work after which a loop's kernel stops and is launched again.
    loop_budget: int = 0

    @contextlib.contextmanager
    def applied(self):
        # Plans that were made for other limits must not be found in the cache.
        variables = {"ANYGPU_SCHEDULE": self.schedule, "ANYGPU_CACHE_LIMIT": "1"}
        with contextlib.ExitStack() as stack:
            stack.callback(settings.load.cache_clear)
            stack.enter_context(mock.patch.dict(os.environ, variables))
            stack.enter_context(compiling.picking_at_random(self.tuning))
            stack.enter_context(compiling.verifying(self._limited))
            if self.loop_budget:
                stack.enter_context(loop_cases.budget(self.loop_budget))
            stack.enter_context(jax.enable_x64(self.x64))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Some donated buffers")
            settings.load.cache_clear()
            yield

    def _limited(self, target):
        limited = dataclasses.replace(target, **dict(self.limits))
        # Only OpenCL's kernels have vectors.
        return limited if target.dialect == "opencl" else dataclasses.replace(limited, vector_lanes=1)


def check(sources, setup):
    """Raises unless every program gives the CPU's results and leaves the arguments that it does not own intact."""
    programs = [_load(source) for source in sources]
    arguments, donated = [], []
    for program in programs:
        donated += [len(arguments) + position for position in program["donated"]]
        arguments += program["arguments"]

    with setup.applied():
        theirs = _placed(arguments, lambda x: jax.devices("cpu")[0])
        ours = _placed(arguments, lambda x: some_sharding(x.shape, zlib.crc32(x.tobytes()), evenly=True))
        try:
            expected = jax.device_get(jax.jit(_together(programs), compiler_options=QUICK_REFERENCE)(*theirs))
        except jax.errors.JaxRuntimeError:
            expected = list(map(_one_operation_at_a_time, programs))
        together = _together([_load(source, sharded) for source in sources])
        found = jax.device_get(jax.jit(together, donate_argnums=donated)(*ours))
        for program, results, reference in zip(programs, found, expected, strict=True):
            try:
                _assert_match(results, reference)
            except AssertionError:
                _assert_match(results, _one_operation_at_a_time(program))
                print("# XLA's optimised program differs from its own operations, and we agree with those.")
    for position in set(range(len(arguments))).difference(donated):
        _assert_equal(np.asarray(ours[position]), arguments[position], f"argument {position} afterwards")


def _together(programs):
    def together(*flat):
        rest = iter(flat)
        return [program["program"](*(next(rest) for _ in program["arguments"])) for program in programs]

    return together


def _one_operation_at_a_time(program):
    """XLA has faults too, and rewrites that change a result, such as `x / x` to 1 for integers."""
    with jax.default_device(jax.devices("cpu")[0]), jax.disable_jit():
        return jax.device_get(program["program"](*map(jnp.asarray, program["arguments"])))


def _assert_match(results, reference):
    (exact, inexact), (exact_expected, inexact_expected) = results, reference
    for number, pair in enumerate(zip(exact, exact_expected, strict=True)):
        _assert_equal(*pair, f"result {number}")
    for x, y in zip(inexact, inexact_expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5, err_msg="an inexact result")


def _load(source, sharded=lambda x, number: x):
    names = {"array": array, "jax": jax, "jnp": jnp, "lax": lax, "np": np, "sharded": sharded}
    exec(source, names)
    return names


def _placed(arrays, place):
    """An array that is passed twice is one buffer."""
    distinct = {id(x): x.copy() for x in arrays}
    placed = {key: jax.device_put(x, place(x)) for key, x in distinct.items()}
    return [placed[id(x)] for x in arrays]


def _assert_equal(found, expected, what):
    """As numbers: NaN equals NaN, and -0 equals 0."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
    if found.tobytes() != expected.tobytes():
        wide = found.dtype if found.dtype.kind in "biuc" else np.float64
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(found.astype(wide), expected.astype(wide), what)

"""What every GPU must get right: a small program for each schedule, and for what we assume of the language."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anygpu.plugin.guard.comparison import compare

_SPECIAL = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, 50, -50, np.inf, -np.inf, np.nan], np.float32)
_WHOLE = np.arange(1, 101, dtype=np.float32)


def _functions(x: Array) -> list[Array]:
    of_any = (jnp.exp, jnp.exp2, jnp.expm1, jnp.sin, jnp.cos, jnp.tan, jnp.tanh, jnp.cbrt, lax.erf)
    of_positive = (jnp.log, jnp.log2, jnp.log1p, jnp.sqrt, lax.rsqrt)
    return [f(x) for f in of_any] + [f(abs(x) + 0.1) for f in of_positive]


def _special_values(x: Array, y: Array) -> list[Array]:
    pairs = (jnp.divide, jnp.maximum, jnp.not_equal, lax.rem, lax.pow, lax.atan2)
    singles = (jnp.exp, jnp.log, jnp.sqrt, lax.rsqrt, jnp.tanh, jnp.rint, lax.round, jnp.floor, jnp.int32)
    return [f(x, y) for f in pairs] + [f(x) for f in singles]


def _exact_rounding(x: Array, y: Array) -> list[Array]:
    """Fast-math would cancel `y` in the first, and estimate the others."""
    return [lax.bitcast_convert_type(result, jnp.int32) for result in ((x + y) - y, x * y / y, jnp.sqrt(y * y))]


def _reductions(x: Array) -> list[Array]:
    whole = jnp.rint(x * 8)  # so that sums are exact in any order
    return [whole.sum(0), whole.sum(), x.argmax(1), (x > 0.99).any(1)]


def _integers(x: Array) -> list[Array]:
    results = []
    for dtype in (jnp.int8, jnp.uint16, jnp.int32, jnp.int64, jnp.uint64):
        a = (x * 1e9).astype(jnp.int32).astype(dtype) ** 3
        b = a[::-1] >> 4
        results += [lax.div(a, b), lax.clz(a), lax.population_count(a), jnp.maximum(a, b), a << (b & 7), a.sum()]
    return results


def _recurrent(w: Array, xs: Array) -> Any:
    return lax.scan(lambda h, x: (jnp.tanh(w @ h / 8 + x),) * 2, jnp.zeros_like(xs[0]), xs)


def _halving(x: Array) -> Array:
    return lax.while_loop(lambda x: abs(x).max() > 0.1, lambda x: x / 2, x)


def _places(x: Array, count: int) -> Array:
    return (abs(x) * count).astype(jnp.int32)


# By name: a function, and its f32 arguments or their shapes.
CHECKS: dict[str, tuple[Any, ...]] = {
    "map": (lambda x, y: (x.T * y + 1, y < x.T), (53, 37), (53,)),
    "functions": (lambda x: _functions(x * 1.5), (1000,)),
    "special values": (_special_values, *np.meshgrid(_SPECIAL, _SPECIAL)),
    "exact rounding": (_exact_rounding, _WHOLE[::-1] / 1024, _WHOLE * 101),
    "integers": (_integers, (600,)),
    "gather and update": (lambda x, y: lax.dynamic_update_slice(x, x[_places(y, 20)], (3, 0)), (20, 35), (5,)),
    "reductions": (_reductions, (301, 151)),
    "softmax": (jax.nn.softmax, (9, 703)),
    "matmul": (lambda a, b: jax.nn.relu(a @ b), (167, 35), (35, 171)),
    "integer matmul": (lambda a, b: _places(a, 9) @ _places(b, 9), (38, 20), (20, 33)),
    "convolution": (lambda x, w: lax.conv(x, w, (2, 2), "SAME"), (2, 3, 9, 10), (20, 3, 3, 3)),
    "scan": (lambda x: jnp.cumsum(_places(x, 9)), (20_011,)),
    "sort": (lambda x, y: (jnp.argsort(x), jnp.sort(y)), (3, 301), (20_011,)),
    "scatter": (lambda x, y: jnp.zeros(301, jnp.int32).at[_places(x, 301)].add(_places(y, 9)), (4001,), (4001,)),
    "loop in one kernel": (_recurrent, (24, 24), (5, 24)),
    "loop of launches": (_halving, (100_003,)),
}


def check_basics() -> None:
    """Raises an error that names the first check to differ from JAX's CPU."""
    random = np.random.default_rng(0)
    for name, (function, *inputs) in CHECKS.items():
        arguments = [random.uniform(-1, 1, x).astype(np.float32) if isinstance(x, tuple) else x for x in inputs]
        with jax.enable_x64(function is _integers):
            compare(name, function, *arguments, tolerance=2e-5)

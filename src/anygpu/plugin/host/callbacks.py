"""JAX's callbacks, as host steps.

A program names a callback by its place in a list that JAX keeps beside it. So equal programs share a plan, whatever
they call, and each executable is bound to its own functions while it loads.
"""

import contextlib
import json
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from anygpu import compat
from anygpu.errors import AnygpuError
from anygpu.runtime.core.library import CoreError
from anygpu.runtime.executable import Array, HostFunction

TARGET = "callback"


@dataclass(frozen=True, eq=False)
class Callback:
    function: Callable[..., Sequence[Any]]
    result_avals: tuple[Any, ...]
    token_count: int  # an ordered callback takes a token first, and gives one first

    def __call__(self, inputs: list[Array]) -> list[Array]:
        tokens, arguments = inputs[: self.token_count], inputs[self.token_count :]
        with reporting_exceptions():
            results = [np.asarray(result) for result in self.function(*arguments)]
        if len(results) != len(self.result_avals):
            expected, actual = len(self.result_avals), len(results)
            raise AnygpuError(f"Mismatched number of outputs from callback. Expected: {expected}, Actual: {actual}")
        return [*tokens, *map(_checked, range(len(results)), results, self.result_avals)]


def _checked(number: int, result: Array, aval: Any) -> Array:
    """The messages are JAX's own, which programs may match."""
    if result.dtype != aval.dtype:
        result = result.astype(jax.dtypes.canonicalize_dtype(result.dtype))
    for what, expected, actual in (("shape", aval.shape, result.shape), ("dtype", aval.dtype, result.dtype)):
        if expected != actual:
            raise AnygpuError(
                f"Incorrect output {what} for return value #{number}: Expected: {expected}, Actual: {actual}"
            )
    return result


# Not a thread's own, since jaxlib 0.10 compiles on one of its own threads for the one that asks.
_loans: list[tuple[threading.Thread | None, Sequence[HostFunction]]] = [(None, ())]
_lender = threading.RLock()


@contextlib.contextmanager
def lending(callbacks: Sequence[HostFunction]) -> Iterator[None]:
    """What is compiled or loaded meanwhile calls these. Programs that have callbacks take turns."""
    with _lender:
        _loans.append((threading.current_thread(), callbacks))
        try:
            yield
        finally:
            _loans.pop()


def find(config: Mapping[str, Any]) -> HostFunction:
    index: int = config["index"]
    (lender, lent), thread = _loans[-1], threading.current_thread()
    if index >= len(lent) or not (thread is lender or isinstance(thread, threading._DummyThread)):
        raise AnygpuError("This program calls a Python callback that no longer exists. Trace and compile it again.")
    return lent[index]


def emit_call(
    context: Any,
    function: HostFunction,
    operands: Sequence[Any],
    result_avals: Sequence[Any],
    has_side_effect: bool,
    sharding: Any = None,
    per_shard: bool = False,
) -> list[Any]:
    context.module_context.add_host_callback(function)
    config = json.dumps({"target": TARGET, "config": {"index": len(context.module_context.host_callbacks) - 1}})
    name = "anygpu_host_per_shard" if per_shard else "anygpu_host"
    return compat.emit_host_call(context, name, config, operands, result_avals, has_side_effect, sharding)


@contextlib.contextmanager
def reporting_exceptions() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        raise CoreError("A callback raised an exception:\n" + "".join(traceback.format_exception(error))) from None


def emit_callback(
    context: Any,
    function: Callable[..., Sequence[Any]],
    token: Any,
    operands: Sequence[Any],
    operand_avals: Sequence[Any],
    result_avals: Sequence[Any],
    *,
    has_side_effect: bool,
    sharding: Any = None,
    partitioned: bool = False,
    **_: Any,
) -> tuple[Sequence[Any], Any, Callback]:
    """Has the signature of JAX's `emit_python_callback`."""
    if partitioned and result_avals:
        raise ValueError("Partitioned callback not supported with return values.")
    tokens = [token] if token else []
    callback = Callback(function, tuple(result_avals), len(tokens))
    avals = [*(None for _ in tokens), *result_avals]
    results = emit_call(context, callback, [*tokens, *operands], avals, has_side_effect, sharding, partitioned)
    return results[len(tokens) :], results[0] if tokens else None, callback

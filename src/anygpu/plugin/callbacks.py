"""JAX's callbacks, as host steps.

A program names a callback by an id that is never used again, so no cached or saved plan can bind another one. The
lowered program and the executable keep the callback alive; the table here does not.
"""

import json
import traceback
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from anygpu import compat
from anygpu.errors import AnygpuError, UnsupportedError
from anygpu.ir.plan import HostCall, Plan
from anygpu.ir.plan_walk import walk
from anygpu.runtime.executable import Array
from anygpu.runtime.library import CoreError

TARGET = "callback"


@dataclass(frozen=True, eq=False)
class Callback:
    function: Callable[..., Sequence[Any]]
    result_avals: tuple[Any, ...]
    token_count: int  # an ordered callback takes a token first, and gives one first

    def __call__(self, inputs: list[Array]) -> list[Array]:
        tokens, arguments = inputs[: self.token_count], inputs[self.token_count :]
        try:
            results = [np.asarray(result) for result in self.function(*arguments)]
        except BaseException as error:
            raise CoreError("A callback raised an exception:\n" + "".join(traceback.format_exception(error))) from None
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


_callbacks: weakref.WeakValueDictionary[str, Callback] = weakref.WeakValueDictionary()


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
    if partitioned and getattr(context.module_context.axis_context, "num_devices", 1) > 1:
        raise UnsupportedError("partitioned=True is not supported on anygpu. Call the callback inside jax.shard_map.")
    tokens = [token] if token else []
    id = uuid.uuid4().hex
    callback = _callbacks[id] = Callback(function, tuple(result_avals), len(tokens))
    context.module_context.add_keepalive(callback)
    config = json.dumps({"target": TARGET, "config": {"id": id}})
    avals = [*(None for _ in tokens), *result_avals]
    results = compat.emit_custom_call(
        context, "anygpu_host", config, [*tokens, *operands], avals, has_side_effect, sharding
    )
    return results[len(tokens) :], results[0] if tokens else None, callback


def find(config: Mapping[str, Any]) -> Callback:
    callback = _callbacks.get(config["id"])
    if callback is None:
        raise AnygpuError("This program calls a Python callback that no longer exists. Trace and compile it again.")
    return callback


def are_called_by(plan: Plan) -> bool:
    return any(isinstance(step, HostCall) and step.target == TARGET for step, _ in walk(plan.steps))

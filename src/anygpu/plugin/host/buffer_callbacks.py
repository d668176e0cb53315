"""`jax.experimental.buffer_callback`: the function is given copies on the host, and fills its results in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from anygpu import features
from anygpu.plugin.host import callbacks
from anygpu.runtime.executable import Array


class Buffer(np.ndarray[Any, Any]):
    """An array has all that JAX's buffers have, but for this."""

    @property
    def writeable(self) -> bool:
        return self.flags.writeable


class ExecutionContext:
    @property
    def stage(self) -> Any:
        from jax.experimental.buffer_callback import ExecutionStage

        return ExecutionStage.EXECUTE

    @property
    def stream(self) -> int:
        raise jax.errors.JaxRuntimeError("XLA FFI GPU context is not available: anygpu's callbacks run on the host.")


@dataclass(frozen=True, eq=False)
class _BufferCallback:
    function: Callable[..., Any]
    argument_tree: Any
    result_tree: Any
    result_avals: Sequence[Any]
    aliases: dict[int, int]  # by result, the argument whose memory it takes

    def __call__(self, inputs: list[Array]) -> list[Array]:
        results = [
            inputs[self.aliases[number]] if number in self.aliases else np.zeros(aval.shape, aval.dtype)
            for number, aval in enumerate(self.result_avals)
        ]
        read_only = [x.view(Buffer) for x in inputs]
        for buffer in read_only:
            buffer.flags.writeable = False
        arguments, keywords = self.argument_tree.unflatten(read_only)
        with callbacks.reporting_exceptions():
            filled = self.result_tree.unflatten([x.view(Buffer) for x in results])
            if self.function(ExecutionContext(), filled, *arguments, **keywords) is not None:
                raise ValueError("buffer_callback callback must not return any values.")
        return results


@features.required(features.Feature.BUFFER_CALLBACKS)
def lower(context: Any, *operands: Any, **parameters: Any) -> list[Any]:
    aliases = {result: argument for argument, result in parameters["input_output_aliases"]}
    trees = parameters["in_tree"], parameters["out_tree"]
    function = _BufferCallback(parameters["callback"], *trees, context.avals_out, aliases)
    return callbacks.emit_call(context, function, operands, context.avals_out, parameters["has_side_effect"])

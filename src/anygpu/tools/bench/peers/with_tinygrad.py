"""tinygrad under its JIT, on its default device."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tinygrad import Device, Tensor, TinyJit

from anygpu.tools.bench.models.layers import EPSILON, Tree
from anygpu.tools.bench.models.mobilenet import CONVOLUTIONS
from anygpu.tools.bench.peers import channels_first
from anygpu.tools.bench.program import Program
from anygpu.tools.bench.timing import Runner


def _mobilenet(weights: Tree, x: Any) -> Any:
    for layer, own in zip(CONVOLUTIONS, weights["layers"], strict=True):
        padding = channels_first.same_padding(layer) * 2
        x = x.conv2d(own["filters"], groups=layer.groups, stride=layer.stride, padding=padding)
        x = x.batchnorm(own["scale"], own["offset"], own["mean"], (own["variance"] + EPSILON).rsqrt()).relu6()
    return x.mean((2, 3)).linear(weights["classifier"]["weight"], weights["classifier"]["bias"])


def _chain(x: Any, y: Any) -> Any:
    return (x * 1.5 + y).tanh() * x - y.relu()


_PROGRAMS: dict[str, Callable[..., Any]] = {
    "mobilenet": _mobilenet,
    "attention": lambda q, k, v: q.scaled_dot_product_attention(k, v),
    "matmul": lambda a, b: a @ b,
    "transposed_matmul": lambda a, b: a.T @ b.T,
    "chain": _chain,
    "chain_softmax": lambda x, y: _chain(x, y).softmax(-1),
}


class _OnDevice:
    """A result that is copied to the host only for the check, as JAX's are."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        return np.asarray(self._tensor.numpy())


def load(program: Program) -> Runner | None:
    if program.peer_program not in _PROGRAMS:
        return None
    leaves, structure = jax.tree.flatten(channels_first.arguments(program))
    tensors = [Tensor(leaf).realize() for leaf in leaves]
    jitted = TinyJit(lambda *flat: _PROGRAMS[program.peer_program](*jax.tree.unflatten(structure, flat)).realize())

    def run() -> _OnDevice:
        result = jitted(*tensors)
        Device[Device.DEFAULT].synchronize()
        return _OnDevice(result)

    for _ in range(2):  # the JIT records its second call
        run()
    return run

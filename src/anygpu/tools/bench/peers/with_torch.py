"""PyTorch in eager mode, on the CPU."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.nn import functional

from anygpu.tools.bench.models.layers import EPSILON, Tree
from anygpu.tools.bench.models.mobilenet import CONVOLUTIONS
from anygpu.tools.bench.peers import channels_first
from anygpu.tools.bench.program import Program
from anygpu.tools.bench.timing import Runner


def _mobilenet(weights: Tree, x: Any) -> Any:
    x = x.contiguous(memory_format=torch.channels_last)
    for layer, own in zip(CONVOLUTIONS, weights["layers"], strict=True):
        before, after = channels_first.same_padding(layer)
        if before != after:
            x = functional.pad(x, (0, after - before) * 2)
        x = functional.conv2d(x, own["filters"], stride=layer.stride, padding=before, groups=layer.groups)
        x = functional.batch_norm(x, own["mean"], own["variance"], own["scale"], own["offset"], eps=EPSILON)
        x = functional.relu6(x, inplace=True)
    return torch.addmm(weights["classifier"]["bias"], x.mean((2, 3)), weights["classifier"]["weight"])


def _chain(x: Any, y: Any) -> Any:
    return (x * 1.5 + y).tanh() * x - y.relu()


_PROGRAMS: dict[str, Callable[..., Any]] = {
    "mobilenet": _mobilenet,
    "attention": lambda q, k, v: functional.scaled_dot_product_attention(q[None], k[None], v[None])[0],
    "matmul": torch.matmul,
    "transposed_matmul": lambda a, b: a.T @ b.T,
    "chain": _chain,
    "chain_softmax": lambda x, y: _chain(x, y).softmax(-1),
}


def load(program: Program) -> Runner | None:
    if program.peer_program not in _PROGRAMS:
        return None
    function = torch.inference_mode()(_PROGRAMS[program.peer_program])
    arguments = jax.tree.map(torch.from_numpy, channels_first.arguments(program))
    return lambda: function(*arguments).numpy()

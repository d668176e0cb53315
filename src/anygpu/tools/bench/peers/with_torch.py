"""PyTorch in eager mode, on the CPU."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.nn import functional

from anygpu.tools.bench.models import llama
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


def _llama(cache: Tree, weights: Tree, tokens: Any, start: Any) -> Tree:
    size, first, end = llama.SMOL_135M, int(start), int(start) + tokens.shape[1]
    angles = torch.arange(first, end)[:, None, None] * weights["frequencies"]
    x, cos, sin = weights["tokens"]["weight"][tokens], angles.cos(), angles.sin()

    def rotated(x: Any) -> Any:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def norm(x: Any, scale: Any) -> Any:
        return functional.rms_norm(x, scale.shape, scale, size.epsilon)

    for block, (keys, values) in zip(weights["blocks"], cache, strict=True):
        normed = norm(x, block["attention_norm"])
        q, k, v = (functional.linear(normed, block[name]["weight"]).unflatten(2, (-1, size.depth)) for name in "qkv")
        keys[:, first:end], values[:, first:end] = rotated(k), v
        by_heads = (each.transpose(1, 2) for each in (rotated(q), keys[:, :end], values[:, :end]))
        mixed = functional.scaled_dot_product_attention(*by_heads, is_causal=first == 0, enable_gqa=True)
        x = x + functional.linear(mixed.transpose(1, 2).flatten(2), block["o"]["weight"])
        gate, up = (functional.linear(norm(x, block["mlp_norm"]), block[name]["weight"]) for name in ("gate", "up"))
        x = x + functional.linear(functional.silu(gate) * up, block["down"]["weight"])
    return cache, functional.linear(norm(x[:, -1], weights["final_norm"]), weights["tokens"]["weight"])


def _chain(x: Any, y: Any) -> Any:
    return (x * 1.5 + y).tanh() * x - y.relu()


_PROGRAMS: dict[str, Callable[..., Any]] = {
    "mobilenet": _mobilenet,
    "attention": lambda q, k, v: functional.scaled_dot_product_attention(q[None], k[None], v[None])[0],
    "llama": _llama,
    "matmul": torch.matmul,
    "transposed_matmul": lambda a, b: a.T @ b.T,
    "chain": _chain,
    "chain_softmax": lambda x, y: _chain(x, y).softmax(-1),
}


def load(program: Program) -> Runner | None:
    if program.peer_program not in _PROGRAMS:
        return None
    function = torch.inference_mode()(_PROGRAMS[program.peer_program])
    arguments = jax.tree.map(torch.tensor, channels_first.arguments(program))
    return lambda: jax.tree.map(torch.Tensor.numpy, [function(*arguments) for _ in range(program.calls)][-1])

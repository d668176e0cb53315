"""Other runtimes to race against. Each has its own version of a program, written as its users would write it."""

import importlib
import importlib.util
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anygpu.tools.bench.program import Program
    from anygpu.tools.bench.timing import Runner

# Gives None for a program that the peer has no version of.
Peer = Callable[["Program"], "Runner | None"]

# Each peer's module here, and the packages that it needs.
PEERS = {
    "jax-cuda": ("with_cuda", ()),
    "onnxruntime": ("with_onnxruntime", ("onnx", "onnxruntime")),
    "torch": ("with_torch", ("torch",)),
    "tinygrad": ("with_tinygrad", ("tinygrad",)),
}


def installed(names: Iterable[str]) -> dict[str, Peer]:
    def lazily(module: str) -> Peer:
        return lambda program: importlib.import_module(f"{__name__}.{module}").load(program)

    return {name: lazily(PEERS[name][0]) for name in names if all(map(importlib.util.find_spec, PEERS[name][1]))}

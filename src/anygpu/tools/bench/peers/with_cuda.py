"""JAX's CUDA plug-in, which runs every program as it is."""

import jax

from anygpu.tools.bench.program import Loaded, Program
from anygpu.tools.bench.timing import Runner


def load(program: Program) -> Runner | None:
    try:
        device = jax.devices("cuda")[0]
    except RuntimeError:
        return None
    return Loaded(program, device)

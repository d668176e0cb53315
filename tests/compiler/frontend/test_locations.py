import jax.numpy as jnp
import numpy as np
from compiling import plan_of

from anygpu.compiler.frontend import locations
from anygpu.ir.target import Target


def test_a_stack_that_many_operations_share_is_walked_once(monkeypatch):
    def layers(x):
        for _ in range(50):
            x = jnp.sin(x)
        return x

    walked, walk = [], locations._walk
    monkeypatch.setattr(locations, "_walk", lambda location: walked.append(str(location)) or walk(location))
    plan_of(layers, np.ones(8, np.float32), target=Target())
    assert 0 < len(walked) == len(set(walked))

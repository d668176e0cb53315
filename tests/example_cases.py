"""The kernels in examples/, each beside plain JAX, at sizes that their blocks do not divide."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from kernel_cases import arguments_of, assert_close
from support import counting, on_cpu

FOLDER = Path(__file__).parents[1] / "examples" / "kernels"


@functools.cache
def example(file, name):
    return runpy.run_path(str(FOLDER / f"{file}.py"))[name]


def pulled_back(softmax, y, dy):
    return jax.vjp(softmax, y)[1](dy)


def bytes_of(x):
    return (x * 127).astype(jnp.int8).view(jnp.uint8)


# By name: the example, what to do with it, the same in plain JAX, the launches that it takes, and argument shapes.
CASES = {
    "vector add": (("vector_add", "add"), None, jnp.add, 1, [(2500,)] * 2),
    "softmax": (("softmax", "softmax"), None, jax.nn.softmax, 1, [(9, 70)]),
    "softmax gradient": (("softmax", "softmax"), pulled_back, jax.nn.softmax, 2, [(9, 70)] * 2),
    "matmul": (("matmul", "matmul"), None, jnp.matmul, 1, [(70, 64), (64, 50)]),
    "flash attention": (("flash_attention", "attention"), None, jax.nn.dot_product_attention, 1, [(1, 64, 1, 8)] * 3),
    "causal flash attention": (
        ("flash_attention", "attention"),
        lambda attention, *xs: attention(*xs, is_causal=True),
        jax.nn.dot_product_attention,
        1,
        [(1, 64, 2, 8)] * 3,
    ),
    "stencil": (("stencil", "laplacian"), None, lambda x: example("stencil", "plain_laplacian")(x), 1, [(19, 45)]),
    "histogram": (
        ("histogram", "histogram"),
        lambda histogram, x: histogram(bytes_of(x)),
        functools.partial(jnp.bincount, length=256),
        2,
        [(9001,)],
    ),
}


def check(name):
    place, use, plain, launches, shapes = CASES[name]
    ours, plain = (functools.partial(use, each) if use else each for each in (example(*place), plain))
    arguments = arguments_of(shapes)
    with counting() as counted:
        got = jax.tree.map(np.asarray, jax.jit(ours)(*arguments))
    assert_close(got, on_cpu(plain, *arguments))
    assert counted.launches == launches

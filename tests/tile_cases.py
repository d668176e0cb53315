"""Programs for the GPU family's tiles, wide loads and subgroups. Their numbers are whole, so results are exact."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from support import on_cpu


def _product(a, b):
    wide = a.dtype if a.dtype.itemsize >= 4 else jnp.float32 if jnp.issubdtype(a.dtype, jnp.floating) else jnp.int32
    return jnp.matmul(a, b, preferred_element_type=wide)


def _layouts(m, k, n):
    def function(a, b, turned_a, turned_b):
        return [_product(x, y) for x, y in itertools.product((a, turned_a.T), (b, turned_b.T))]

    return function, (m, k), (k, n), (k, m), (n, k)


def _fused(a, b, bias):
    return jnp.maximum(_product(jnp.abs(a), b[:, ::-1]).astype(a.dtype), 0) + bias


def _convolve(x, w):
    wide = _product(x[0, 0, :1], w[0, 0]).dtype
    return lax.conv_general_dilated(
        x, w, (2, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), preferred_element_type=wide
    )


def _convolution_gradients(x, w):
    return jax.grad(lambda *xs: (lax.conv(*xs, (1, 1), "SAME") * (jnp.arange(6) % 2).astype(x.dtype)).sum(), (0, 1))(
        x, w
    )


def _in_pallas(a, b):
    def kernel(a, b, out):
        out[...] = _product(a[...], b[...])

    result = jax.eval_shape(_product, a, b)
    rows, out = pl.BlockSpec((64, a.shape[1]), lambda i: (i, 0)), pl.BlockSpec((64, b.shape[1]), lambda i: (i, 0))
    specs = {"in_specs": (rows, pl.BlockSpec(b.shape, lambda i: (0, 0))), "out_specs": out}
    return pl.pallas_call(kernel, result, grid=(len(a) // 64,), **specs)(a, b)


PRODUCTS = {
    "aligned": _layouts(48, 80, 96),
    "odd": _layouts(35, 37, 19),
    "fused": (_fused, (2, 21, 40), (2, 40, 24), (24,)),
    "convolution": (_convolve, (2, 7, 5, 16), (3, 3, 16, 24)),
    "odd convolution": (_convolve, (1, 6, 7, 3), (3, 3, 3, 13)),
}
FLOATS = ("float32", "float16", "bfloat16")
_WIDE = (136, 192)


def _places(x, count):
    return (jnp.arange(len(x)) * 7919 + x.astype(jnp.int32) ** 2) % count


def _scatters(x):
    at, zeros = _places(x, 40), jnp.zeros(37, x.dtype)
    in_order = jax.ops.segment_sum(x, jnp.arange(len(x)) // 13 - 2, 37, indices_are_sorted=True)
    return zeros.at[at].add(x), zeros.at[at].subtract(x), zeros.at[at].max(x), in_order


# By name: the function, the arguments' type, and their shapes.
CASES = {
    **{
        f"{name} {dtype}": (f, dtype, *shapes) for name, (f, *shapes) in PRODUCTS.items() for dtype in (*FLOATS, "int8")
    },
    **{f"aligned {dtype}": (_product, dtype, (24, 48), (48, 40)) for dtype in ("uint8", "int16", "float8_e4m3fn")},
    **{f"gradients {dtype}": (_convolution_gradients, dtype, (2, 9, 5, 6), (10, 9, 3, 3)) for dtype in FLOATS[:2]},
    **{f"Pallas {dtype}": (_in_pallas, dtype, (128, 32), (32, 64)) for dtype in FLOATS[:2]},
    "split k": (_product, "float16", (9, 4099), (4099, 11)),
    "vector products": (lambda a, x, y: (_product(a, x), _product(y, a)), "bfloat16", _WIDE, (192,), (136,)),
    "wide sums": (lambda x: (x.sum(0), x.sum(1), x.sum(), x.argmax(0), x.argmin(1)), "float32", _WIDE),
    "wide rows": (lambda x: x - x.max(1, keepdims=True) + (x > 0).sum(1, keepdims=True, dtype=x.dtype), "int16", _WIDE),
    "wide transposes": (lambda x: (x.T, x.astype(jnp.float32).T), "float16", _WIDE),
    "wide scans": (lambda x: (x.cumsum(1), lax.cummax(x.ravel())), "int32", _WIDE),
    "sort by digits": (lambda x: (jnp.sort(x * 31), jnp.argsort(x, descending=True)), "int8", (2, 7001)),
    **{f"scatters {dtype}": (_scatters, dtype, (601,)) for dtype in ("int32", "float32")},
}


def arguments_of(name):
    _, dtype, *shapes = CASES[name]
    random, lowest = np.random.default_rng(0), 0 if dtype.startswith("u") else -3
    return [random.integers(lowest, 4, shape).astype(jnp.dtype(dtype)) for shape in shapes]


def expected(name):
    function = _product if CASES[name][0] is _in_pallas else CASES[name][0]
    return jax.tree.leaves(on_cpu(function, *arguments_of(name)))


def assert_equal(got, name):
    for a, b in zip(jax.tree.leaves(got), expected(name), strict=True):
        np.testing.assert_array_equal(a, b, name, strict=True)


def check(name):
    assert_equal(jax.device_get(jax.jit(CASES[name][0])(*arguments_of(name))), name)

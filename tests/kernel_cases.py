"""Small programs that reach every map, reduce, matmul and loop schedule, at sizes that no tile divides."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import on_cpu


def convolve(x, w, stride=1, groups=1, layout=("NHWC", "HWIO", "NHWC")):
    return lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", dimension_numbers=layout, feature_group_count=groups)


def convolve_channels_first(x, w):
    return convolve(x, w, layout=("NCHW", "OIHW", "NCHW"))


def layer_norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale


def recurrent(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(w @ h + x),) * 2, jnp.zeros(len(w)), xs)


def halve_until_small(x):
    return lax.while_loop(lambda s: jnp.abs(s[1]).max() > 1e-2, lambda s: (s[0] + 1, s[1] / 2), (0, x))


def swap_and_branch(x, y):
    def step(i, state):
        a, b = state
        return lax.switch(i % 3, [lambda: (b, a), lambda: (a + b.sum(), a), lambda: (a[::-1], b * 0.5)])

    return lax.fori_loop(0, 7, step, (x, y))


def nested_loops(x):
    return lax.fori_loop(0, 3, lambda i, a: lax.fori_loop(0, 4, lambda j, b: b.at[i, j].add(b[j, i]), a), x)


def pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def wave_packet(height):
    x = jnp.linspace(-15, 15, 250)
    kick, drift = jnp.exp(-0.05j * height / jnp.cosh(x) ** 2), jnp.exp(-0.01j * jnp.fft.fftfreq(250, 0.02) ** 2)
    start = jnp.exp(-0.25 * (x + 1) ** 2 + 3j * x)
    wave = lax.fori_loop(0, 9, lambda _, wave: kick * jnp.fft.ifft(drift * jnp.fft.fft(kick * wave)), start)
    return jnp.sum(jnp.abs(wave[125:]) ** 2)


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT * 3) @ v


def gradient(function, count=1):
    return jax.grad(lambda *xs: jnp.sin(function(*xs)).sum(), range(count))


# By name: a function, and the shapes of its f32 arguments.
CASES = {
    "map": (lambda x, y: (jnp.tanh(x) * y + 1, x > y), (37, 53), (53,)),
    "map of scalars": (lambda x, y: x / y, (), ()),
    "transpose": (lambda x: x.transpose(0, 2, 1) + 1, (2, 45, 67)),
    "views": (lambda x: jnp.pad(x[::-1, 1::2].reshape(-1, 6), ((1, 2), (3, 0))).T, (30, 37)),
    "concatenate": (lambda x, y: jnp.concatenate([x, y * 2, x], 1), (33, 19), (33, 32)),
    "stack of many": (lambda x: jnp.stack([jnp.roll(x, i).sum(0) for i in range(40)]), (9, 5)),
    "gather": (lambda x, y: x[(y * 9).astype(int)], (20, 35), (41,)),
    "update": (lambda x, y: lax.dynamic_update_slice(x, x[:5, :17] + y, (y[0].astype(int), 3)), (20, 35), (17,)),
    "row sums": (lambda x: x.sum(1), (19, 301)),
    "column sums": (lambda x: jnp.sqrt((x * x).sum(0)), (301, 51)),
    "whole sum": (lambda x: x.sum(), (9001,)),
    "outer axes": (lambda x: (x.max((0, 2)), x.min((0, 2))), (11, 5, 49)),
    "argmax": (lambda x: (x.argmax(0), x.argmin(1)), (45, 77)),
    "softmax": (lambda x: jax.nn.softmax(x * 2), (9, 203)),
    "layer norm gradient": (gradient(layer_norm, 2), (3, 7, 48), (48,)),
    "matmul": (lambda a, b, c: jax.nn.relu(a @ b + c), (67, 35), (35, 71), (71,)),
    "matmul, left transposed": (lambda a, b: a.T @ b, (35, 67), (35, 21)),
    "matmul, right transposed": (lambda a, b: a @ b.T, (19, 50), (37, 50)),
    "matmul, result transposed": (lambda a, b: (a @ b).T, (19, 20), (20, 37)),
    "batched matmul": (lambda a, b: jnp.einsum("bqhd,bkhd->bhqk", a, b), (2, 17, 2, 8), (2, 19, 2, 8)),
    "integer matmul": (lambda a, b: (a * 9).astype(int) @ (b * 9).astype(int), (18, 20), (20, 33)),
    "long contraction": (lambda a, b: a @ b / 90, (3, 8209), (8209, 5)),
    "matrix by vector": (lambda a, x, y: (a @ x, y @ a), (70, 45), (45,), (70,)),
    "convolution": (lambda x, w: convolve(x, w, 2), (2, 9, 10, 3), (3, 3, 3, 20)),
    "channels first": (convolve_channels_first, (1, 3, 6, 18), (5, 3, 3, 3)),
    "many channels first": (gradient(convolve_channels_first, 2), (2, 17, 5, 6), (18, 17, 3, 3)),
    "few colours last": (lambda x, w: jnp.einsum("hwc,wv->hvc", x, w), (5, 21, 3), (21, 35)),
    "depthwise": (lambda x, w: jnp.clip(convolve(x, w, groups=20), 0, 6), (1, 7, 9, 20), (3, 3, 1, 20)),
    "convolution gradient": (gradient(lambda x, w: convolve(x, w, 2), 2), (2, 6, 6, 17), (3, 3, 17, 4)),
    "pooling gradient": (gradient(pool), (1, 9, 8, 17)),
    # Intel's loop vectoriser got this wrong, and the loop of FFTs below.
    "running sum of infinity": (lambda x: jnp.isnan(jnp.cumsum(jnp.full(8, x * jnp.inf))), ()),
    # Intel's compiler crashed on these.
    "sines of sines": (lambda x, y: [jax.jvp(lambda x: jnp.cos(jnp.sin(x)), [z], [z]) for z in (x, y)], (2,), (4096,)),
    # Intel's compiler gave every work-item the same negated value after a barrier.
    "negations across a barrier": (lambda x: [jax.nn.softmax(y) for y in (-x, x * -1, x / -1, -0.0 - x)], (256,)),
    "FFT": (lambda x: (jnp.fft.rfft(x), jnp.fft.ifft(x[:1, :131])), (3, 150)),
    "top k": (lambda x: lax.top_k(x, 3), (5, 300)),
    "top k of a long row": (lambda x: lax.top_k(jnp.round(x * 300) + 0.5, 9), (2, 1201)),
    "Cholesky": (lambda a: jnp.linalg.cholesky(a @ a.T + 9 * jnp.eye(37)), (37, 37)),
    "batched solve": (lambda a, b: jnp.linalg.solve(a + 4 * jnp.eye(3), b), (300, 3, 3), (300, 3, 1)),
    "QR": (jnp.linalg.qr, (9, 5)),
    "counted loop": (recurrent, (24, 24), (5, 24)),
    "open loop": (halve_until_small, (40,)),
    "branches in a loop": (swap_and_branch, (21,), (21,)),
    "nested loops": (nested_loops, (5, 5)),
}

# Large enough for several CPU work-items, several blocks of k, or a loop of launches: too slow for a simulator.
LARGE_CASES = {
    "long map": (lambda x: x * 2 + 1, (1_000_003,)),
    "long joined rows": (lambda x, y: jnp.pad(jnp.hstack([x, y[:, ::-1], x]), ((1, 0), (3, 70))), (9, 101), (9, 57)),
    "few rows by a large matrix": (lambda a, b: a @ b / 30, (5, 1003), (1003, 301)),
    "vector by a large matrix": (lambda a, b: a @ b / 30, (1003,), (1003, 301)),
    "long sums": (lambda x: (x.sum(), x.sum(0), x.max(1)), (70_001, 19)),
    "ten million terms": (lambda x: ((x * x).sum(), x.argmax()), (10**7 + 19,)),
    "long rows": (lambda x: jax.nn.softmax(x) * 1e4, (2, 150_001)),
    "large matmul": (lambda a, b: a @ b.T / 30, (301, 1203), (259, 1203)),
    "large transposed matmul": (lambda a, b: a.T @ b / 30, (1203, 301), (1203, 259)),
    "gradient of a loop of FFTs": (jax.grad(wave_packet), ()),
    "attention": (attention, (2, 1031, 16), (2, 1100, 16), (2, 1100, 24)),
    "causal attention": (lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=True), *[(1, 1040, 2, 8)] * 3),
    "loop of launches": (recurrent, (700, 700), (3, 700)),
    "open loop of launches": (halve_until_small, (300, 300)),
    "branches of launches": (swap_and_branch, (50_000,), (50_000,)),
}


def arguments_of(shapes):
    random = np.random.default_rng(0)
    return [random.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5 * max(1, np.abs(b * 1.0).max()))


def check(name):
    function, *shapes = (CASES | LARGE_CASES)[name]
    arguments = arguments_of(shapes)
    assert_close(jax.jit(function)(*arguments), on_cpu(function, *arguments))

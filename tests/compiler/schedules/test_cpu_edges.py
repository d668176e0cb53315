"""The CPU's kernels are exact where vectors overlap or are shuffled, terms go in words, or weights are prefetched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import kernels_of

from anygpu.ir.functions import Fn
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.target import Target

pytestmark = pytest.mark.slow

CPU = Target(
    family="cpu",
    vector_lanes=16,
    compute_units=2,
    multiplies_pairs=True,
    multiplies_bytes=True,
    multiplies_bfloats=True,
)


def whole(shape, dtype=np.float32, limit=4):
    return np.random.default_rng(sum(shape)).integers(-limit, limit, shape).astype(dtype)


def values_in(function, *arguments):
    statements = (each for kernel in kernels_of(function, *arguments, target=CPU) for each in kn.walk(kernel.body))
    return [each.value if isinstance(each, kn.Let) else each for each in statements]


@pytest.mark.parametrize(
    ("dtype", "spec", "left", "right", "instruction"),
    [
        ("int8", "mk,kn->mn", (37, 72), (72, 45), Fn.DOT_BYTES),
        ("int8", "mk,nk->mn", (37, 36), (45, 36), Fn.DOT_BYTES),
        ("uint8", "mk,nk->mn", (37, 200), (45, 200), Fn.DOT_BYTES),
        ("uint8", "km,nk->mn", (76, 37), (45, 76), Fn.DOT_BYTES),
        ("int8", "mk,kn->mn", (12, 9004), (9004, 17), Fn.DOT_BYTES),
        ("int8", "mk,kn->mn", (37, 70), (70, 45), Fn.DOT_I16),
        ("uint8", "km,nk->mn", (70, 37), (45, 70), Fn.DOT_I16),
        ("int16", "mk,nk->mn", (20, 1300), (33, 1300), Fn.DOT_I16),
        ("int8", "mk,kn->mn", (37, 71), (71, 45), None),
        ("uint16", "mk,kn->mn", (37, 70), (70, 45), None),
        ("bfloat16", "mk,kn->mn", (37, 70), (70, 45), Fn.DOT_BF16),
        ("bfloat16", "km,nk->mn", (1302, 20), (33, 1302), Fn.DOT_BF16),
        ("bfloat16", "mk,kn->mn", (37, 71), (71, 45), None),
    ],
)
def test_narrow_numbers_are_multiplied_a_word_at_a_time_if_they_fit(dtype, spec, left, right, instruction):
    sums = np.float32 if dtype == "bfloat16" else np.int32

    def product(a, b):
        return jnp.einsum(spec, a, b, preferred_element_type=sums)

    a, b = (whole(shape, jnp.dtype(dtype), 2**15 if sums is np.int32 else 9) for shape in (left, right))
    if sums is np.int32:
        a[:2, :2] = b[:2, :2] = np.iinfo(dtype).min  # two such products of int16 overflow together
    np.testing.assert_array_equal(jax.jit(product)(a, b), np.einsum(spec, a.astype(sums), b.astype(sums)))
    used = {x.fn for x in values_in(product, a, b) if isinstance(x, kn.Apply)}
    assert used & {Fn.DOT_BYTES, Fn.DOT_I16, Fn.DOT_BF16} == {instruction} - {None}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(("spec", "shape"), [("mk,kn->mn", (700, 803)), ("mk,nk->mn", (803, 700))])
def test_the_weights_of_few_rows_are_prefetched(spec, shape, dtype):
    def product(x, w):
        return jnp.einsum(spec, x, w, preferred_element_type=np.float32)

    x, w = whole((19, 700), dtype), whole(shape, dtype)
    np.testing.assert_array_equal(jax.jit(product)(x, w), np.einsum(spec, x.astype("f"), w.astype("f")))
    assert sum(isinstance(each, kn.Prefetch) for each in values_in(product, x, w)) == 1


@pytest.mark.parametrize("shape", [(170, 170), (1700, 17), (3, 1003), (40, 9, 21)])
def test_the_rest_of_a_row_counts_once(shape):
    def statistics(x, np=jnp):
        rows = x.reshape(len(x), -1) if x.ndim == 2 else x[:, :, 1:].reshape(len(x), -1)
        total = rows.sum(1)
        return np.maximum((total * 3 + 1) * total, 7) % 5 + np.abs(total), rows.argmax(1), rows - total[:, None]

    x = whole(shape)
    for number, expected in enumerate(statistics(x, np)):
        np.testing.assert_array_equal(jax.jit(lambda x, n=number: statistics(x)[n])(x), expected)


@pytest.mark.parametrize("order", [170, 1700])
def test_a_small_product_has_no_scalar_rest(order):
    values = values_in(lambda a, x: jax.nn.sigmoid(a @ x), whole((order, 170)), whole((170,)))
    loads = [x for x in values if isinstance(x, kn.Load) and x.buffer.size == order * 170]
    assert len(loads) == 2  # the whole vectors, and the one that overlaps them
    assert sum(isinstance(x, kn.Store) and x.buffer.size == order and x.lanes == 16 for x in values) == 1


SPACED = {
    "reversed": lambda xp, x: x[:, ::-1],
    "every other": lambda xp, x: x[:, 1::2],
    "every third, backwards": lambda xp, x: x[:, ::-3],
    "every fourth": lambda xp, x: x[:, 2::4],
    "in pairs": lambda xp, x: xp.stack([x, x[::-1]], -1),
    "in threes": lambda xp, x: xp.stack([x[:7], x[7:14], x[14:21]], -1),
}


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_, jnp.bfloat16])
@pytest.mark.parametrize("name", SPACED)
def test_evenly_spaced_elements_move_in_whole_vectors(name, dtype):
    def moved(x):
        return SPACED[name](jnp, x)

    x = whole((23, 211), np.int8).clip(0).astype(dtype)
    np.testing.assert_array_equal(jax.jit(moved)(x), SPACED[name](np, x))
    loads = [each for each in values_in(moved, x) if isinstance(each, kn.Load)]
    assert loads
    assert all(load.offset.lanes == 1 for load in loads)
    assert any(isinstance(each, kn.Shuffle) for each in values_in(moved, x))


def test_a_look_up_along_rows_is_no_transpose():
    def rolled(x, by):
        return jnp.take_along_axis(x, (by[:, None] + jnp.arange(64)) % 64, 1)

    x, by = whole((300, 64)), whole((300,), np.int32)
    np.testing.assert_array_equal(jax.jit(rolled)(x, by), [np.roll(row, -n) for row, n in zip(x, by, strict=True)])
    assert [kernel.name.split("_")[0] for kernel in kernels_of(rolled, x, by, target=CPU)] == ["map"]


@pytest.mark.parametrize("count", [5000, 50_000])
def test_costly_updates_of_single_elements_are_computed_in_vectors(count):
    def placed(x, at):
        return jnp.zeros(count).at[at].set(jnp.cos(x))

    x, at = whole((count,)), np.random.default_rng(0).permutation(count).astype(np.int32)
    np.testing.assert_allclose(np.asarray(jax.jit(placed)(x, at))[at], np.cos(x), rtol=1e-6)
    scatters = [kernel for kernel in kernels_of(placed, x, at, target=CPU) if kernel.name.startswith("scatter")]
    values = [each.value for kernel in scatters for each in kn.walk(kernel.body) if isinstance(each, kn.Let)]
    assert scatters
    assert Fn.COS not in {each.fn for each in values if isinstance(each, kn.Apply)}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "bfloat16"])
@pytest.mark.parametrize(("channels", "stride"), [(4, 1), (6, 2), (8, 1), (20, 2)])
def test_a_padded_convolution_in_words_is_exact(dtype, channels, stride):
    def convolved(x, w, sums=np.float32 if dtype == "bfloat16" else np.int32):
        axes = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, w, (stride, 1), "SAME", None, None, axes, preferred_element_type=sums)

    x, w = (whole(shape, jnp.dtype(dtype), 100) for shape in ((2, 11, 9, channels), (3, 3, channels, 40)))
    on_cpu = jax.device_put([each.astype(np.float32) for each in (x, w)], jax.devices("cpu")[0])
    np.testing.assert_array_equal(jax.jit(convolved)(x, w), convolved(*on_cpu, np.float32))

"""Pallas kernels, each with its arguments and its result by NumPy. One case for each feature and each awkward edge."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from frontend_support import assert_same, random_array
from jax import lax
from jax._src.pallas import primitives  # masked access: jax before 0.12.2 offers it as pallas.triton
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

CASES = {}


def case(function):
    """`function()` gives a JAX function, its arguments, and what it must return."""
    CASES[function.__name__] = function
    return function


def check(name, run=lambda function, *arguments: jax.jit(function)(*arguments)):
    function, arguments, expected = CASES[name]()
    got = [np.asarray(x) for x in jax.tree.leaves(run(function, *arguments))]
    expected = [np.asarray(x, jax.dtypes.canonicalize_dtype(np.asarray(x).dtype)) for x in jax.tree.leaves(expected)]
    assert_same(got, expected, rtol=1e-5, atol=1e-5)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def blocks(*shape):
    """Axis `i` of the grid counts blocks along axis `i` of the array."""
    return pl.BlockSpec(shape, lambda *position: position + (0,) * (len(shape) - len(position)))


def blockwise(kernel, x, grid, spec, **keywords):
    return pl.pallas_call(kernel, like(x), grid=grid, in_specs=[spec], out_specs=spec, **keywords)


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


# Grids and blocks


@case
def no_grid():
    def kernel(x_ref, scale_ref, out_ref, sum_ref):
        out_ref[...] = x_ref[...].T * scale_ref[...]
        sum_ref[...] = x_ref[...].sum()

    x = random_array((5, 7))
    return pl.pallas_call(kernel, (f32(7, 5), f32())), [x, np.float32(3)], (3 * x.T, x.sum())


@case
def edge_blocks():
    x = random_array((13, 37))
    return blockwise(double, x, (4, 3), blocks(4, 16)), [x], 2 * x


@case
def block_larger_than_its_array():
    x = random_array((3, 5))
    return blockwise(double, x, (1, 1), blocks(4, 8)), [x], 2 * x


@case
def slices_within_edge_blocks():
    def kernel(x_ref, out_ref):
        @pl.loop(0, 4)
        def _(row):
            out_ref[row, :] = x_ref[row, :] + row

    x = random_array((10, 6))
    return blockwise(kernel, x, 3, blocks(4, 6)), [x], x + np.arange(10)[:, None] % 4


@case
def squeezed_axes_and_program_ids():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + pl.program_id(0) * pl.num_programs(1) + pl.program_id(1)

    x, out = random_array((2, 5, 3), np.int32), jax.ShapeDtypeStruct((3, 2, 5), np.int32)
    source, target = (
        pl.BlockSpec((None, 5, None), lambda i, j: (i, 0, j)),
        pl.BlockSpec((None, None, 5), lambda i, j: (j, 1 - i, 0)),
    )
    call = pl.pallas_call(kernel, out, grid=(2, 3), in_specs=[source], out_specs=target)
    return call, [x], (x + np.arange(6).reshape(2, 1, 3)).transpose(2, 0, 1)[:, ::-1]


@case
def overlapping_windows():
    def kernel(x_ref, out_ref):
        at = pl.program_id(0) * 4 - 1 + jnp.arange(6)
        x = jnp.where((at >= 0) & (at < 10), x_ref[...], 0)
        out_ref[...] = x[:-2] + x[1:-1] + x[2:]

    x, window = random_array((10,)), pl.BlockSpec((pl.Element(6, (1, 3)),), lambda i: (4 * i,))
    call = pl.pallas_call(kernel, like(x), grid=3, in_specs=[window], out_specs=blocks(4))
    return call, [x], np.convolve(x, np.ones(3), "same")


@case
def blocks_chosen_by_prefetched_scalars():
    x, picks = random_array((6, 8)), np.array([4, 0, 4], np.int32)
    row = pl.BlockSpec((None, 8), lambda i, picks_ref: (picks_ref[i], 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (3,), [row], pl.BlockSpec((None, 8), lambda i, _: (i, 0)))
    return pl.pallas_call(lambda _, *refs: double(*refs), f32(3, 8), grid_spec=spec), [picks, x], 2 * x[picks]


@case
def batches_of_batches():
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] * y_ref[...] + pl.program_id(0)

    call = pl.pallas_call(kernel, f32(10), grid=3, in_specs=[blocks(4)] * 2, out_specs=blocks(4))
    x, y = random_array((10, 2)), random_array((3, 10))
    return jax.vmap(jax.vmap(call, (1, None)), (None, 0)), [x, y], x.T * y[:, None] + np.arange(10) // 4


# Loads and stores


@case
def steps_share_a_whole_output():
    def kernel(x_ref, out_ref):
        i = pl.program_id(0)
        out_ref[pl.ds(pl.multiple_of(i * 4, 4), 4)] = x_ref[pl.ds(12 - i * 4, 4)]

    x = random_array((16,))
    return pl.pallas_call(kernel, like(x), grid=4), [x], x.reshape(4, 4)[::-1].ravel()


@case
def interleaved_steps():
    def kernel(x_ref, out_ref):
        i = pl.program_id(0)
        out_ref[pl.ds(i, 4, 3), -1] = x_ref[i, 1::2]

    x = random_array((3, 8))
    return pl.pallas_call(kernel, f32(12, 1), grid=3), [x], x[:, 1::2].T.reshape(12, 1)


@case
def masks_past_both_ends():
    def kernel(x_ref, out_ref):
        start = pl.program_id(0) * 8
        at = start + jnp.arange(8)
        before = primitives.load(x_ref.at[pl.ds(start - 1, 8)], None, mask=(at >= 1) & (at < 21), other=5.0)
        primitives.store(out_ref.at[pl.ds(start, 8)], None, before, mask=at < 20)

    x = random_array((20,))
    return pl.pallas_call(kernel, like(x), grid=3), [x], np.concatenate([[5], x[:-1]])


@case
def steps_store_under_opposite_masks():
    def kernel(x_ref, out_ref):
        i, part = pl.program_id(0), pl.ds(pl.program_id(0) // 2, 4)
        primitives.store(out_ref.at[part, :], None, x_ref[...] + i, mask=jnp.arange(6) % 2 == i)

    x = random_array((4, 6))
    return pl.pallas_call(kernel, like(x), grid=2), [x], x + np.arange(6) % 2


@case
def one_flag_masks_a_store():
    def kernel(x_ref, out_ref):
        primitives.store(out_ref, None, -x_ref[...], mask=pl.program_id(0) == 1)

    x = random_array((3, 4))
    return blockwise(kernel, x, 3, blocks(1, 4), input_output_aliases={0: 0}), [x], x * [[1], [-1], [1]]


@case
def arrays_as_indices():
    def kernel(x_ref, picks_ref, rows_ref, apart_ref, moved_ref):
        picks = picks_ref[...]
        rows_ref[...] = x_ref[1, picks, :]
        apart_ref[...] = x_ref[picks[:, None] % 2, :, picks[None, :2]]
        moved_ref[:, picks] = x_ref.at[0, picks][:, 1:3].T

    x, picks = random_array((2, 3, 4)), np.array([2, 0, -2], np.int32)
    moved = np.zeros((2, 3))
    moved[:, picks] = x[0, picks][:, 1:3].T
    expected = x[1, picks], x[picks[:, None] % 2, :, picks[None, :2]], moved
    return pl.pallas_call(kernel, (f32(3, 4), f32(3, 2, 3), f32(2, 3))), [x, picks], expected


@case
def views_of_references():
    def kernel(x_ref, turned_ref, flat_ref):
        turned_ref.transpose((1, 2, 0))[...] = x_ref.at[1:, :, ::2].at[:2][...]
        flat_ref.reshape(3, 4)[...] = x_ref.reshape(12, 4)[2:5]

    x = random_array((4, 3, 4))
    expected = x[1:3, :, ::2].transpose(2, 0, 1), x.ravel()[8:20]
    return pl.pallas_call(kernel, (f32(2, 2, 3), f32(12))), [x], expected


@case
def swap_and_add_at_repeated_places():
    def kernel(x_ref, at_ref, out_ref, old_ref):
        out_ref[...] = x_ref[...]
        jax.ref.addupdate(out_ref, at_ref[...], jnp.ones(4))
        jax.ref.addupdate(out_ref, pl.ds(1, 2), jnp.full(2, 10.0))
        old_ref[...] = jax.ref.swap(out_ref, pl.ds(2, 2), jnp.zeros(2))

    x, at = np.arange(6, dtype=np.float32), np.array([2, 5, 2, 2], np.int32)
    return pl.pallas_call(kernel, (like(x), f32(2))), [x, at], (np.float32([0, 11, 0, 0, 4, 6]), np.float32([15, 3]))


@case
def reversal_in_place():
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.flip(x_ref[...], 1)

    x = random_array((6, 300))
    call = blockwise(kernel, x, 2, blocks(2, 300), input_output_aliases={0: 0})
    return lambda x: (call(x), x), [x], (np.concatenate([x[:4, ::-1], x[4:]]), x)


@case
def exchange_of_rows():
    def kernel(_, out_ref):
        first, second = out_ref[0], out_ref[1]
        out_ref[0], out_ref[1] = second, first

    x = random_array((4, 40))
    return blockwise(kernel, x, 2, blocks(2, 40), input_output_aliases={0: 0}), [x], x[[1, 0, 3, 2]]


@case
def a_store_to_an_input_stays_in_the_kernel():
    def kernel(x_ref, out_ref):
        x_ref[0] = 7.0
        out_ref[...] = x_ref[...]

    x = random_array((8,))
    call = blockwise(kernel, x, 2, blocks(4))
    return lambda x: (call(x), x), [x], (np.where(np.arange(8) % 4, x, 7), x)


@case
def narrow_and_complex_types():
    def kernel(half_ref, complex_ref, doubled_ref, flags_ref, turned_ref):
        double(half_ref, doubled_ref)
        flags_ref[...] = half_ref[...] > 0
        turned_ref[...] = complex_ref[...] * 1j

    x, z = random_array((10,), jnp.bfloat16), random_array((10,), np.complex64)
    shapes = like(x), like(x > 0), like(z)
    call = pl.pallas_call(kernel, shapes, grid=3, in_specs=[blocks(4)] * 2, out_specs=[blocks(4)] * 3)
    return call, [x, z], (x + x, x > 0, z * 1j)


# Scratch memory, branches and loops


@case
def scratch_memory():
    def kernel(x_ref, out_ref, sums_ref):
        sums_ref[0] = x_ref[0]

        @pl.loop(1, 4)
        def _(row):
            sums_ref[row] = sums_ref[row - 1] + x_ref[row]

        def through(turned_ref):
            turned_ref[...] = sums_ref[...].T
            out_ref[...] = turned_ref[...].T

        pl.run_scoped(through, pl.MemorySpace.ANY((20, 4), np.float32))

    x = random_array((12, 20))
    call = blockwise(kernel, x, 3, blocks(4, 20), scratch_shapes=[pl.MemorySpace.ANY((4, 20), np.float32)])
    return call, [x], x.reshape(3, 4, 20).cumsum(1).reshape(12, 20)


@case
def references_made_in_the_kernel():
    def kernel(x_ref, out_ref):
        own_ref = jax.new_ref(x_ref[...])
        own_ref[1] = 0.0
        out_ref[...] = pl.run_state(lambda ref: ref.set(ref[...] + x_ref[0]))(jax.freeze(own_ref))

    x = random_array((3,))
    return pl.pallas_call(kernel, like(x)), [x], x * [1, 0, 1] + x[0]


@case
def branches():
    def kernel(x_ref, out_ref):
        out_ref[...] = lax.switch(pl.program_id(0), [jax.nn.relu, jax.checkpoint(jnp.sin), jnp.abs], x_ref[...])

        @pl.when(x_ref[0, 0] > 0)
        def _():
            out_ref[...] += pl.program_id(0) + 1

    x = random_array((3, 9))
    x[:, 0] = 1, -1, 1
    return blockwise(kernel, x, 3, blocks(1, 9)), [x], np.stack([np.maximum(x[0], 0) + 1, np.sin(x[1]), abs(x[2]) + 3])


@case
def loops_of_varying_length():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        lax.while_loop(lambda _: out_ref[...].sum() < 100, lambda _: double(out_ref, out_ref), None)
        lax.fori_loop(0, pl.program_id(0), lambda i, _: out_ref.set(out_ref[...] + i + 1), None)

    x = np.array([[1, 2], [50, 60], [20, 10]], np.int32)
    return blockwise(kernel, x, 3, blocks(1, 2)), [x], np.array([[64, 128], [51, 61], [83, 43]])


@case
def reductions_and_scans():
    def kernel(x_ref, largest_ref, running_ref, backward_ref):
        x = x_ref[...]
        largest_ref[...] = jnp.argmax(x, 1)
        running_ref[...] = jnp.cumsum(x, 1) - x.mean(0)
        backward_ref[...] = lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(40), x, reverse=True)[1]

    x = random_array((8, 40))
    shapes, specs = (like(np.int32(x[:, 0])), like(x), like(x)), [blocks(4), blocks(4, 40), blocks(4, 40)]
    call, halves = (
        pl.pallas_call(kernel, shapes, grid=2, in_specs=[blocks(4, 40)], out_specs=specs),
        x.reshape(2, 4, 40),
    )
    running, backward = halves.cumsum(2) - halves.mean(1, keepdims=True), halves[:, ::-1].cumsum(1)[:, ::-1]
    return call, [x], (x.argmax(1), running.reshape(8, 40), backward.reshape(8, 40))


# Steps that meet at one output block


def product_over_three_axes(kernel, **keywords):
    a, b = random_array((16, 24)), random_array((24, 16))
    inputs = [pl.BlockSpec((8, 8), lambda i, j, k: (i, k)), pl.BlockSpec((8, 8), lambda i, j, k: (k, j))]
    output = pl.BlockSpec((8, 8), lambda i, j, k: (i, j))
    call = pl.pallas_call(kernel, f32(16, 16), grid=(2, 2, 3), in_specs=inputs, out_specs=output, **keywords)
    return call, [a, b], a @ b


def accumulate(a_ref, b_ref, total_ref):
    pl.when(pl.program_id(2) == 0)(lambda: total_ref.set(jnp.zeros((8, 8))))
    total_ref[...] += a_ref[...] @ b_ref[...]


@case
def sum_in_an_output_block():
    return product_over_three_axes(accumulate)


@case
def sum_in_scratch():
    def kernel(a_ref, b_ref, out_ref, total_ref):
        accumulate(a_ref, b_ref, total_ref)
        pl.when(pl.program_id(2) == pl.num_programs(2) - 1)(lambda: out_ref.set(total_ref[...]))

    return product_over_three_axes(kernel, scratch_shapes=[pltpu.VMEM((8, 8), np.float32)])


@case
def axis_declared_to_be_in_order():
    def kernel(x_ref, out_ref, total_ref):
        total_ref[...] = jnp.where(pl.program_id(0) > 0, total_ref[...], 0) + x_ref[...]
        out_ref[...] = total_ref[...]

    x, in_order = random_array((5, 8)), pltpu.CompilerParams(dimension_semantics=("arbitrary",))
    scratch = [pltpu.VMEM((1, 8), np.float32)]
    return blockwise(kernel, x, 5, blocks(1, 8), scratch_shapes=scratch, compiler_params=in_order), [x], x.cumsum(0)


@case
def forward_derivative():
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.sin(x_ref[...])

    x = random_array((8,))
    call = blockwise(kernel, x, 2, blocks(4))
    return functools.partial(jax.jvp, call), [(x,), (x,)], (np.sin(x), x * np.cos(x))

"""Steps that move elements. Each takes the writer and a value, and gives a new one, or None if it does not apply."""

import math

from fuzz.arrays import ONLY_MOVED
from fuzz.writer import MOST_ELEMENTS, Value, merged

LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 129, 256, 515, 1031)


def replaced(shape, axis, *lengths):
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def some_axis(w, x):
    return w.random.randrange(x.rank)


def some_length(w, beside, most=MOST_ELEMENTS // 16):
    """The length of a new axis that keeps an array with `beside` elements in its other axes affordable."""
    return w.pick(*(n for n in LENGTHS if n * beside <= most or n == 1))


def reshape(w, x):
    shape = list(x.shape) if w.chance(0.6) else [x.size]
    for _ in range(w.random.randint(1, 3)):
        axis = w.random.randint(0, max(len(shape) - 1, 0))
        size = math.prod(shape[axis : axis + 2])
        if len(shape) > 1 and (len(shape) > 4 or w.chance(0.5)):
            shape[axis : axis + 2] = [size]
        else:
            size = math.prod(shape[axis : axis + 1])
            first = w.pick(1, *(n for n in range(2, min(size, 70)) if size % n == 0))
            shape[axis : axis + 1] = w.pick([first, size // first], [size // first, first])
    return w.let(f"{x}.reshape({tuple(shape)})", x, shape=shape)


def transpose(w, x):
    order = w.random.sample(range(x.rank), x.rank)
    order = order[::-1] if order == sorted(order) else order
    return w.let(f"lax.transpose({x}, {tuple(order)})", x, shape=[x.shape[axis] for axis in order])


def broadcast(w, x):
    axis = w.random.randint(0, x.rank)
    shape = (*x.shape[:axis], some_length(w, x.size), *x.shape[axis:])
    kept = tuple(each for each in range(len(shape)) if each != axis)
    return w.let(f"lax.broadcast_in_dim({x}, {shape}, {kept})", x, shape=shape) if x.rank < 5 else None


def some_slices(w, shape):
    """As text, and the shape that they select."""
    slices = []
    for n in shape:
        start, stop = w.random.randint(0, n // 2), n - w.random.randint(0, max(n - 1, 0) // 2)
        slices.append(slice(start, stop, w.pick(1, 1, 1, 2, 3)) if w.chance(0.6) else slice(0, n, 1))
    text = ", ".join(f"{each.start}:{each.stop}:{each.step}".removesuffix(":1") for each in slices)
    return text, [len(range(n)[each]) for n, each in zip(shape, slices, strict=True)]


def cut(w, x):
    text, shape = some_slices(w, x.shape)
    return w.let(f"{x}[{text}]", x, shape=shape)


def reverse(w, x):
    return w.let(f"lax.rev({x}, {sorted(w.random.sample(range(x.rank), w.random.randint(1, x.rank)))})", x)


def pad(w, x):
    def amounts(n):
        low, high = (w.pick(0, 1, 2, 3, 16, -1 if n > 4 else 0, -2 if n > 4 else 0) for _ in range(2))
        return (low, high, w.pick(0, 0, 0, 1, 2)) if x.rank == 1 or w.chance(0.7) else (0, 0, 0)

    padding = [amounts(n) for n in x.shape]
    shape = [low + n + max(n - 1, 0) * gap + high for n, (low, high, gap) in zip(x.shape, padding, strict=True)]
    if math.prod(shape) > MOST_ELEMENTS:
        return None
    fill = w.partner((), x.dtype)
    return w.let(f"lax.pad({x}, {fill}, {padding})", merged(x, fill), shape=shape)


def concatenate(w, x):
    axis, count = some_axis(w, x), w.pick(1, 1, 1, 2, 2, 3, 14)
    if x.size * (count + 1) > MOST_ELEMENTS:
        return None
    lengths = [w.pick(x.shape[axis], w.random.randint(0, x.shape[axis] + 1)) for _ in range(count)]
    parts = [x, *(w.partner(replaced(x.shape, axis, n), x.dtype) for n in lengths)]
    w.random.shuffle(parts)
    shape = replaced(x.shape, axis, x.shape[axis] + sum(lengths))
    return w.let(f"lax.concatenate([{', '.join(map(str, parts))}], {axis})", merged(*parts), shape=shape)


def roll(w, x):
    return w.let(f"jnp.roll({x}, {w.pick(1, -1, 3, 16)}, {w.pick(some_axis(w, x), None)})", x)


def iota(w, x):
    axis = some_axis(w, x)
    return w.let(f"lax.broadcasted_iota('int32', {x.shape}, {axis})", Value("", x.shape, "int32", x.shape[axis]))


def keep_in_memory(w, x):
    return w.let(f"lax.optimization_barrier({x})", x)


def reshard(w, x):
    return w.let(f"sharded({x}, {w.random.randint(1, 99)})", x)


def some_block(w, x):
    """A shape that fits in `x`, and run-time starts for it."""
    shape = tuple(w.pick(n, min(n, 1), w.random.randint(min(n, 1), n)) for n in x.shape)
    starts = [
        w.indices((), n) if m < n and w.chance(0.8) else "np.int32(1)" for n, m in zip(x.shape, shape, strict=True)
    ]
    return shape, f"[{', '.join(map(str, starts))}]"


def dynamic_slice(w, x):
    shape, starts = some_block(w, x)
    return w.let(f"lax.dynamic_slice({x}, {starts}, {shape})", x, shape=shape)


def take(w, x):
    axis = some_axis(w, x)
    beside = x.size // x.shape[axis]
    shape = w.pick((some_length(w, beside),), (some_length(w, 2 * beside), 2), (x.shape[axis],))
    at = w.indices(shape, x.shape[axis])
    mode = w.pick("mode='clip'", "mode='wrap'", *["fill_value=1"] * (x.dtype not in (*ONLY_MOVED, "bool")))
    like = x._replace(bound=max(x.bound, 1))
    return w.let(f"jnp.take({x}, {at}, {axis}, {mode})", like, shape=replaced(x.shape, axis, *shape))


def take_along(w, x):
    axis = some_axis(w, x)
    at = w.indices(replaced(x.shape, axis, w.pick(1, 3, x.shape[axis])), x.shape[axis])
    return w.let(f"jnp.take_along_axis({x}, {at}, {axis}, mode='clip')", x, shape=at.shape)


def update(w, x):
    shape, starts = some_block(w, x)
    block = w.partner(shape, x.dtype)
    if w.chance(0.3):
        block = w.let(f"lax.dynamic_slice({x}, [np.int32({w.pick(0, 1)})] * {x.rank}, {shape})", x, shape=shape)
    return w.let(f"lax.dynamic_update_slice({x}, {block}, {starts})", merged(x, block))


def assign_to_slice(w, x):
    text, shape = some_slices(w, x.shape)
    block = w.partner(shape, x.dtype, broadcasts=True)
    return w.let(f"{x}.at[{text}].set({block})", merged(x, block))

"""Steps that compute: element-wise operations, reductions, products and scatters."""

import math
import operator
import string

from fuzz.arrays import FLOATS, INTEGERS, SMALL
from fuzz.views import replaced, some_axis, some_length
from fuzz.writer import MOST_ELEMENTS, Value, merged

# On whole numbers up to SMALL, none of these comes within 0.001 of a tie, and none passes 64.
_ROUNDED_FUNCTIONS = (
    "jnp.tanh({} / 4) * 9",
    "jnp.exp({} / 2)",
    "jnp.sqrt(abs({}) * 7)",
    "jnp.log1p(abs({})) * 5",
    "jnp.sin({}) * 6",
    "lax.erf_inv({} / 8) * 7",
    "{} * 5 / 3",
)


def add(w, x):
    x = w.number(x)
    x, y, bound = w.exact(operator.add, x, w.partner(x.shape, x.dtype, broadcasts=True))
    return w.let(w.pick(f"{x} + {y}", f"{x} - {y}", f"{y} - {x}"), merged(x, y), bound=bound)


def multiply(w, x):
    x = w.number(x)
    x, y, bound = w.exact(operator.mul, x, w.partner(x.shape, x.dtype, broadcasts=True))
    return w.let(f"{x} * {y}", merged(x, y), bound=bound)


def extreme(w, x):
    x = w.number(x)
    y = w.partner(x.shape, x.dtype, broadcasts=True)
    return w.let(f"jnp.{w.pick('maximum', 'minimum')}({x}, {y})", merged(x, y))


def unary(w, x):
    x = w.number(x)
    if x.dtype in FLOATS:
        return w.let(f"{w.pick('-', 'abs', 'jnp.sign', 'jnp.ceil', 'jnp.round', 'lax.round')}({x})", x)
    return w.let(f"{w.pick('-', 'abs', '~', 'lax.population_count', 'lax.clz')}({x})", x, bound=math.inf)


def costly(w, x):
    x = w.within(w.finite(w.convert(x, "float32")), SMALL)
    return w.let(f"jnp.round({w.pick(*_ROUNDED_FUNCTIONS).format(x)})", x, bound=64)


def integer_operation(w, x):
    x = w.convert(x, x.dtype if x.dtype in INTEGERS else "int32")
    y = w.partner(w.pick(x.shape, ()), x.dtype)
    shifts = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
    name = w.pick("div", "rem", "bitwise_and", "bitwise_or", "bitwise_xor", *shifts)
    return w.let(f"lax.{name}({x}, {y})", x, bound=math.inf)


def split_into_bytes(w, x):
    if x.dtype not in ("int32", "uint32") or x.rank > 4 or x.size > MOST_ELEMENTS // 4:
        return None
    dtype, count = w.pick(("uint8", 4), ("int16", 2))
    return w.let(f"lax.bitcast_convert_type({x}, {dtype!r})", Value("", (*x.shape, count), dtype))


def compare(w, x):
    x = x if x.dtype == "bool" else w.number(x)
    y = w.partner(x.shape, x.dtype, broadcasts=True)
    sign = w.pick("<", "<=", ">", "==", "!=", *("&|^" if x.dtype == "bool" else ""))
    return w.let(f"{x} {sign} {y}", Value("", x.shape, "bool", 1))


def select(w, x):
    condition = compare(w, x) if w.chance(0.6) else w.partner(x.shape, "bool", broadcasts=True)
    y = w.partner(x.shape, x.dtype, broadcasts=True)
    return w.let(f"jnp.where({condition}, {x}, {y})", merged(x, y))


def convert(w, x):
    return w.convert(x, w.pick(*(dtype for dtype in w.dtypes if dtype != x.dtype)))


def some_axes(w, x):
    if w.chance(0.4):
        return (x.rank - 1,)
    return tuple(sorted(w.random.sample(range(x.rank), w.random.randint(1, x.rank))))


def reduce(w, x, axes=None, keep=None):
    axes, keep = axes or some_axes(w, x), keep or w.chance(0.3)
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keep or axis not in axes]
    length, how = math.prod(x.shape[axis] for axis in axes), f"{axes}, keepdims={keep}"
    if x.dtype == "bool" and w.chance(0.5):
        return w.let(f"{x}.{w.pick('any', 'all')}({how})", x, shape=shape, bound=1)
    x = w.number(x)
    # Ties would share a gradient in fractions, whose rounding errors outlast a cancellation.
    if length and w.chance(0.3) and not w.is_differentiated:
        return w.let(f"{x}.{w.pick('max', 'min')}({how})", x, shape=shape)
    x, bound = w.exact(lambda bound: bound * length, x)
    name = "prod" if x.dtype in INTEGERS and length < 10 and w.chance(0.3) else "sum"
    return w.let(f"{x}.{name}({how}, dtype={x.dtype!r})", x, shape=shape, bound=bound)


def centre(w, x):
    """Reductions that are read again beside what they reduced, as in softmax and layer norm."""
    axes = some_axes(w, x)
    for _ in range(w.pick(1, 1, 2, 3)):
        total = reduce(w, w.number(x), axes, keep=True)
        w.pool.append(w.read(total))
        x, total, bound = w.exact(operator.add, w.convert(x, total.dtype), total)
        x = w.let(f"{x} - {total}", merged(x, total), bound=bound)
    return x


def position_of_extreme(w, x):
    x, axis = w.finite(w.number(x)), some_axis(w, x)
    like = Value("", replaced(x.shape, axis), "int32", x.shape[axis])
    return w.let(f"lax.{w.pick('argmax', 'argmin')}({x}, {axis}, 'int32')", like)


def _window_count(length, window, stride, padding, dilation=1, spread=1):
    return max(((length - 1) * spread + 1 + sum(padding) - (window - 1) * dilation - 1) // stride + 1, 0)


def pool(w, x):
    x = w.convert(x, x.dtype if x.dtype in ("float32", "int32") else "float32")
    axes = w.random.sample(range(x.rank), min(x.rank, w.pick(1, 2)))
    window = tuple(min(n, w.pick(2, 3, 5)) if axis in axes else 1 for axis, n in enumerate(x.shape))
    strides = tuple(w.random.randint(1, n) for n in window)
    padding = [(w.random.randrange(n), w.random.randrange(n)) for n in window]
    shape = list(map(_window_count, x.shape, window, strides, padding))
    x, bound = w.exact(lambda bound: bound * math.prod(window), x)
    lowest = "-np.inf" if x.dtype in FLOATS else "np.int32(-2**31)"
    how = w.pick(f"np.{x.dtype}(0), lax.add", f"{lowest}, lax.max")
    return w.let(f"lax.reduce_window({x}, {how}, {window}, {strides}, {padding})", x, shape=shape, bound=bound)


def running(w, x):
    axis = some_axis(w, x)
    x, bound = w.exact(lambda bound: bound * x.shape[axis], w.number(x))
    return w.let(f"lax.{w.pick('cumsum', 'cumsum', 'cummax')}({x}, {axis}, {w.chance(0.3)})", x, bound=bound)


def sort(w, x):
    x, axis = w.number(x), some_axis(w, x)
    if w.chance(0.5):
        return w.let(f"lax.sort({x}, {axis})", x)
    carried = w.partner(x.shape, w.pick("int32", "float32"))
    return w.let(f"lax.sort(({x}, {carried}), {axis})[1]", carried)


def largest(w, x):
    x = w.finite(w.number(x))
    k = min(w.pick(1, 2, 5, 8, 17, 50), x.shape[-1])
    shape = (*x.shape[:-1], k)
    if w.chance(0.5):
        return w.let(f"lax.top_k({x}, {k})[0]", x, shape=shape)
    # Adding nought would not do: compilers differ on whether it turns -0 into 0, which comes later.
    return w.let(f"lax.top_k(jnp.where({x} == 0, 0, {x}), {k})[1]", Value("", shape, "int32", x.shape[-1]))


def einsum(w, x):
    x = w.number(x)
    sizes = dict(zip(string.ascii_lowercase, x.shape, strict=False))
    left = list(sizes)
    shared = w.random.sample(left, w.random.randint(min(x.rank, 1), min(x.rank, 3)))
    summed = shared[: w.pick(1, 1, 1, 2, 3, 0)]
    result = [label for label in left if label not in summed]
    for label in "yz"[: w.pick(1, 1, 1, 0, 2)]:
        beside = max(math.prod(sizes[each] for each in labels) for labels in (result, shared))
        sizes[label] = some_length(w, beside, MOST_ELEMENTS // 4)
        shared, result = [*shared, label], [*result, label]
    for labels in (shared, result):
        if w.chance(0.5):
            w.random.shuffle(labels)
    y = w.partner([sizes[label] for label in shared], x.dtype)
    x, y, bound = w.exact(lambda a, b: a * b * math.prod(sizes[label] for label in summed), x, y)
    formula = f"{''.join(left)},{''.join(shared)}->{''.join(result)}"
    text = f"jnp.einsum({formula!r}, {x}, {y})"
    return w.let(text, merged(x, y), shape=[sizes[label] for label in result], bound=bound)


def convolve(w, x):
    x = w.convert(x, "float32")
    x = x if x.rank in (3, 4) else w.fit(x, (1, w.pick(5, 8, 17), w.pick(4, 9, 16), w.pick(1, 3, 16)), x.dtype)
    space = "HW"[: x.rank - 2]
    layout, kernel_layout = w.pick((f"N{space}C", f"{space}IO"), (f"NC{space}", f"OI{space}"))
    sizes = dict(zip(layout, x.shape, strict=True))
    groups = w.pick(1, 1, sizes["C"], 2 - sizes["C"] % 2)
    features = groups * min(some_length(w, x.size // sizes["C"] * groups, MOST_ELEMENTS // 8), 33)
    # XLA aborts on some kernels that are larger than their input.
    kernel = {label: min(w.pick(1, 2, 3, 3), sizes[label]) for label in space} | {
        "I": sizes["C"] // groups,
        "O": features,
    }
    strides, dilations, spreads = ([w.pick(1, 1, 1, 2) for _ in space] for _ in range(3))
    padding = [(w.pick(0, 1, 2), w.pick(0, 1, 2)) for _ in space]
    extents = ([each[label] for label in space] for each in (sizes, kernel))
    sizes |= zip(space, map(_window_count, *extents, strides, padding, dilations, spreads), strict=True)
    shape = [(sizes | {"C": features})[label] for label in layout]
    if not 0 < math.prod(shape) <= MOST_ELEMENTS:
        return None
    # Whether padding times infinity is NaN is not specified.
    y = w.finite(w.partner([kernel[label] for label in kernel_layout], x.dtype))
    x, y, bound = w.exact(lambda a, b: a * b * y.size // features, x, y)
    how = f"{strides}, {padding}, {spreads}, {dilations}, {(layout, kernel_layout, layout)}, {groups}"
    return w.let(f"lax.conv_general_dilated({x}, {y}, {how})", x, shape=shape, bound=bound)


def scatter(w, x):
    x, axis = w.number(x), some_axis(w, x)
    length, name = x.shape[axis], w.pick("add", "add", "max", "min", "set")
    count = w.pick(length, some_length(w, x.size // length))
    # Which of several updates of one element is kept is not specified.
    at = f"{w.indices((), length)} % {length} + np.arange({count}, dtype='int32')"
    at = at if name == "set" else w.indices((count,), length)
    x, y, bound = w.exact(lambda a, b: a + b * count, x, w.partner(replaced(x.shape, axis, count), x.dtype))
    return w.let(f"{x}.at[{':, ' * axis}{at}].{name}({y})", merged(x, y), bound=bound)

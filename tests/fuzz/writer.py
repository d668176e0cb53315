"""Writes a JAX program as Python source, and keeps its arithmetic exact.

Floats hold whole numbers with a known bound, and are clipped before an operation could round. So no order of
summation and no fused multiply-add changes a result, and results can be compared without a tolerance.
"""

import contextlib
import math
import random
from typing import NamedTuple

from fuzz.arrays import FLOATS, INTEGERS, NEED_X64, ONLY_MOVED, SMALL

MOST_ELEMENTS = 150_000


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    # On the finite elements. It is infinite where they may be anything, fractions too.
    bound: float = math.inf
    may_be_nan: bool = False  # or infinite

    def __str__(self):
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def rank(self):
        return len(self.shape)


class Writer:
    def __init__(self, x64):
        self.random = random.Random(0)
        self.pool = []  # the values that the next step may read, the newest last
        self.results = []
        self.inexact_results = []
        self.depth = 0
        self.next_rules = []  # for steps that are not left to chance
        self.is_differentiated = False
        dtypes = [*["float32"] * 12, *["int32"] * 4, *INTEGERS, *FLOATS, "bool", "bool", *ONLY_MOVED]
        self.dtypes = [dtype for dtype in dtypes if x64 or dtype not in NEED_X64]
        self._arguments = {}  # by name, the expression that makes it
        self._donated = []
        self._lines = []
        self._read = set()
        self._count = 0

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def source(self):
        """Defines `arguments`, `donated` and `program`, which returns exact results and inexact ones."""
        results = ", ".join(map(str, [*self.results, *self.unread()]))
        names = ", ".join(self._arguments)
        return "\n".join(
            [
                *(f"{name} = {expression}" for name, expression in self._arguments.items()),
                f"arguments, donated = [{names}], {self._donated}",
                f"def program({names}):",
                *self._lines,
                f"    return [{results}], [{', '.join(self.inexact_results)}]\n",
            ]
        )

    # Statements

    def name(self, prefix="v"):
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text):
        self._lines.append("    " * (self.depth + 1) + text)

    def let(self, expression, like, **changes):
        value = like._replace(name=self.name(), **changes)
        self.line(f"{value} = {expression}")
        return value._replace(shape=tuple(value.shape))

    @contextlib.contextmanager
    def function(self, name, parameters, visible):
        """A nested function, whose steps read `visible` first and may capture the rest."""
        outer = self.pool
        self.line(f"def {name}({parameters}):")
        self.pool, self.depth = [*outer, *visible], self.depth + 1
        yield
        self.pool, self.depth = outer, self.depth - 1

    @contextlib.contextmanager
    def differentiable(self, parameter):
        """Steps whose gradient is finite, and is summed in f32."""
        outer = self.dtypes
        self.pool, self.dtypes, self.is_differentiated = [parameter], ["float32", "float32", "int32"], True
        yield
        self.dtypes, self.is_differentiated = outer, False

    def argument(self, shape, dtype, kind=None):
        shape = tuple(shape)
        if kind is None:
            awkward = ["nan", "extreme"] if dtype in FLOATS else ["extreme"] * 2 if dtype in INTEGERS else []
            kind = "small" if self.is_differentiated else self.pick(*awkward, *["small"] * 8)
        bound = {"small": SMALL, "nan": SMALL}.get(kind, math.inf)
        value = Value(f"a{len(self._arguments)}", shape, dtype, bound, dtype in FLOATS and kind != "small")
        signature = f"{dtype!r}, {shape}, {kind!r})"
        lent = (name for number, name in enumerate(self._arguments) if number not in self._donated)
        twin = next((name for name in lent if self._arguments[name].endswith(signature)), None)
        if twin and self.chance(0.3):
            self._arguments[value.name] = twin
        else:
            self._donated += [len(self._arguments)] * self.chance(0.4)
            self._arguments[value.name] = f"array({len(self._arguments)}, {signature}"
        return value

    # Finding operands

    def read(self, value):
        self._read.add(value)
        return value

    def recent(self, back):
        return self.read(self.pool[-1 - back % len(self.pool)])

    def unread(self):
        return [x for x in self.pool if x not in self._read]

    def partner(self, shape, dtype, *, broadcasts=False):
        """Some value of this type: an earlier one where that is possible, which makes diamonds."""
        shape = tuple(shape)
        if broadcasts and self.chance(0.3):
            shape = tuple(self.pick(n, 1) for n in shape)[self.random.randint(0, len(shape)) * self.chance(0.5) :]
        same = [x for x in self.pool if x.shape == shape]
        if same and self.chance(0.3 if len(same) == 1 else 0.7):
            return self.convert(self.read(self.pick(*same)), dtype)
        if self.chance(0.3):
            return self.fit(self.read(self.pick(*self.pool)), shape, dtype)
        if self.chance(0.15):
            number = self.pick(0, 1, 2)
            return self.let(f"jnp.full({shape}, {number}, {dtype!r})", Value("", shape, dtype, number))
        return self.argument(shape, dtype)

    def indices(self, shape, length):
        """Positions along an axis, some of them out of bounds: from an argument, a loop's counter or any value."""
        counters = [x for x in self.pool if x.shape == tuple(shape) and x.dtype == "int32"]
        if counters and self.chance(0.7):
            return self.read(self.pick(*counters))
        if self.chance(0.2):
            return self.partner(shape, "int32")
        return self.argument(shape, "int32", range(-2, length + 2))

    # Adapting values

    def convert(self, x, dtype):
        if x.dtype == "complex64" != dtype:
            x = self.let(f"{x}.{self.pick('real', 'imag')}", x, dtype="float32")
        if x.dtype == dtype:
            return x
        if dtype in ONLY_MOVED:
            x = self.within(self.finite(self.number(x)), SMALL)
        is_kept = x.bound <= FLOATS.get(dtype, 0 if dtype.startswith("u") else 127)
        bound = 1 if dtype == "bool" else x.bound if is_kept and (dtype in FLOATS or not x.may_be_nan) else math.inf
        may_be_nan = dtype in FLOATS and (x.may_be_nan or not is_kept)
        return self.let(f"{x}.astype({dtype!r})", x, dtype=dtype, bound=bound, may_be_nan=may_be_nan)

    def number(self, x):
        """As a type that has arithmetic."""
        return self.convert(x, "int32" if x.dtype == "bool" else ONLY_MOVED.get(x.dtype, x.dtype))

    def finite(self, x):
        return self.let(f"jnp.where(jnp.isfinite({x}), {x}, 3)", x, may_be_nan=False) if x.may_be_nan else x

    def within(self, x, bound):
        """With no element beyond `bound`, which is at least SMALL."""
        if x.bound <= bound or x.dtype in ONLY_MOVED:
            return x
        if x.dtype in FLOATS and x.bound == math.inf:
            return self.let(f"jnp.floor(jnp.clip({x}, {-SMALL}, {SMALL}))", x, bound=SMALL)
        if x.dtype in FLOATS and self.chance(0.5):
            return self.let(f"jnp.clip({x}, {-SMALL}, {SMALL})", x, bound=SMALL)
        return self.let(f"lax.rem({x}, np.array({SMALL}, {x.dtype!r}))", x, bound=SMALL)

    def exact(self, bound_of, *xs):
        """The operands and the result's bound, where `bound_of(*bounds)` bounds an operation on one type."""
        if xs[0].dtype not in FLOATS:
            return *xs, math.inf  # integers wrap
        if not bound_of(*(x.bound for x in xs)) <= FLOATS[xs[0].dtype]:
            xs = [self.within(x, SMALL) for x in xs]
        if bound_of(*(x.bound for x in xs)) > FLOATS[xs[0].dtype]:
            xs = [self.convert(x, "float32") for x in xs]
        return *xs, bound_of(*(x.bound for x in xs))

    def fit(self, x, shape, dtype):
        """The elements of `x` in any shape."""
        shape = tuple(shape)
        size, x = math.prod(shape), self.convert(x, dtype)
        if x.shape == shape:
            return x
        if not x.size or not size:
            return self.argument(shape, dtype)
        if x.rank <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
            return self.let(f"jnp.broadcast_to({x}, {shape})", x, shape=shape)
        if x.rank == len(shape) and all(n >= m for n, m in zip(x.shape, shape, strict=True)):
            return self.let(f"lax.slice({x}, {(0,) * x.rank}, {shape})", x, shape=shape)
        return self.let(f"{x}.reshape({shape})" if x.size == size else f"jnp.resize({x}, {shape})", x, shape=shape)


def merged(*xs):
    """What is known of a value whose elements come from any of `xs`."""
    return xs[0]._replace(bound=max(x.bound for x in xs), may_be_nan=any(x.may_be_nan for x in xs))

"""Scans, sorts and scatters with NumPy's answers, at sizes that span several work-groups and that no tile divides."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Case(NamedTuple):
    function: Callable
    arguments: tuple
    expected: Any


def check(cases):
    """Runs named cases as one program. Their values are small integers, so every order of summing is exact."""
    results = jax.jit(lambda all: {name: cases[name].function(*xs) for name, xs in all.items()})(
        {name: case.arguments for name, case in cases.items()}
    )
    for name, case in cases.items():
        for got, expected in zip(jax.tree.leaves(results[name]), jax.tree.leaves(case.expected), strict=True):
            np.testing.assert_array_equal(np.asarray(got), expected, err_msg=name)


def integers(shape, high=10, low=0, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def cumsum(shape, axis=0, dtype=np.float32):
    x = integers(shape, 4, -3, dtype)
    return Case(lambda x: jnp.cumsum(x, axis), (x,), np.cumsum(x, axis, dtype))


def reversed_maximum(length):
    x = integers(length, 1000) - np.arange(length, dtype=np.float32)
    x[length // 3] = np.nan
    return Case(lambda x: lax.cummax(2 * x, reverse=True), (x,), np.maximum.accumulate(2 * x[::-1])[::-1])


def scans():
    return {
        "short": cumsum(5),
        "one block": cumsum(1000),
        "several blocks": cumsum(9001),
        "many short rows": cumsum((301, 7), 1),
        "rows that share a tile": cumsum((37, 45), 1, np.int32),
        "long rows": cumsum((2, 4100), 1, np.int8),
        "a few long columns": cumsum((4200, 3)),
        "middle axis": cumsum((2, 150, 19), 1),
        "complex": cumsum(2000, dtype=np.complex64),
        "reversed, with a NaN": reversed_maximum(5000),
    }


def sort(shape, axis=-1, dtype=np.float32):
    x = integers(shape, 10**6, -(10**6), np.int32).astype(dtype)
    return Case(lambda x: jnp.sort(x, axis), (x,), np.sort(x, axis))


def argsort(shape, axis=-1, distinct=20):
    x = integers(shape, distinct)
    return Case(lambda x: jnp.argsort(x, axis), (x,), np.argsort(x, axis, kind="stable"))


def special_floats(length):
    """Zeros of either sign are equal, and so are all NaNs: their bits show whether they kept their order."""
    choices = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 1.5, -1.5], np.float32)
    x = choices[integers(length, 8, dtype=int)]
    return Case(lambda x: jnp.sort(x).view(np.uint32), (x,), x[np.argsort(x, kind="stable")].view(np.uint32))


def sort_together(length, keys, payloads):
    xs = [integers(length, 3 if i < keys else 100, dtype=np.int32, seed=i) for i in range(keys + payloads)]
    order = np.lexsort(xs[:keys][::-1])
    return Case(lambda *xs: lax.sort(xs, num_keys=keys), tuple(xs), [x[order] for x in xs])


def sorts():
    return {
        "two": sort(2),
        "one block": sort(1500),
        "three blocks": sort(4001, dtype=np.int32),
        "short rows": sort((300, 5), dtype=np.int8),
        "booleans": sort(70, dtype=bool),
        "stable rows": argsort((23, 61)),
        "stable, along the first axis": argsort((1900, 2), 0),
        "special values": special_floats(2000),
        "few special values": special_floats(101),
        "many payloads": sort_together(333, 2, 6),
        "many keys": sort_together(1900, 6, 1),
    }


_UFUNCS = {"add": np.add, "subtract": np.subtract, "max": np.maximum}


def scatter(method, shape, count, dtype=np.float32, spread=None):
    """Some of the indices are out of range. `spread` is how many different ones there are."""
    x, updates = integers(shape, dtype=dtype), integers((count, *shape[1:]), dtype=dtype, seed=1)
    rows = integers(count, spread or shape[0] + 2, dtype=np.int32, seed=2)
    expected, kept = x.copy(), rows < shape[0]
    if method == "set":
        _, from_end = np.unique(rows[kept][::-1], return_index=True)
        expected[rows[kept][::-1][from_end]] = updates[kept][::-1][from_end]
    else:
        _UFUNCS[method].at(expected, rows[kept], updates[kept])
    return Case(lambda x, rows, updates: getattr(x.at[rows], method)(updates), (x, rows, updates), expected)


def unique_rows(height, width):
    x, updates = integers((height, width)), integers((height - 3, width), seed=1)
    rows = np.random.default_rng(0).permutation(height)[:-3].astype(np.int32)
    expected = x.copy()
    expected[rows] += updates
    return Case(lambda x, rows, updates: x.at[rows].add(updates, unique_indices=True), (x, rows, updates), expected)


def overlapping_windows(count, adds):
    """Windows of 3 by 2 by 5, which move along two axes and hang over every edge."""
    x, updates = integers((9, 6, 7)), integers((count, 3, 2, 5), seed=1)
    corners, expected = integers((count, 2), 8, -1, np.int32), x.copy()
    for (i, j), update in zip(corners, updates, strict=True):
        if 0 <= i <= 6 and 0 <= j <= 4:
            expected[i : i + 3, j : j + 2, :5] = update + adds * expected[i : i + 3, j : j + 2, :5]
    dimensions = lax.ScatterDimensionNumbers((1, 2, 3), (), (0, 1))
    function = functools.partial(lax.scatter_add if adds else lax.scatter, dimension_numbers=dimensions, mode="drop")
    return Case(function, (x, corners, updates), expected)


def applied(count):
    """A function that is not associative, applied once for each time that an element is named."""
    x, places = integers(50, dtype=np.int32), integers(count, 50, dtype=np.int32)
    expected = x.copy()
    for place in places:
        expected[place] = (3 * expected[place] + 1) % 1001
    return Case(lambda x, places: x.at[places].apply(lambda v: (3 * v + 1) % 1001), (x, places), expected)


def from_itself(length):
    x, places = integers(length), np.random.default_rng(0).permutation(length).astype(np.int32)
    expected = x.copy()
    expected[places] = x[::-1]
    return Case(lambda x, places: x.at[places].set(x[::-1], unique_indices=True), (x, places), expected)


def scatters():
    return {
        "a few": scatter("add", (7, 300), 20),
        "a few, the last wins": scatter("set", (5,), 30),
        "unique": unique_rows(40, 21),
        "many": scatter("add", (301,), 4001),
        "many to one element": scatter("subtract", (4,), 2500, spread=1),
        "sparse sums": scatter("add", (2000, 33), 150, spread=90),
        "many rows": scatter("max", (50, 19), 300, np.int32),
        "many, the last wins": scatter("set", (99, 2), 500),
        "a few that overlap": overlapping_windows(9, True),
        "many that overlap": overlapping_windows(60, True),
        "many that overlap, the last wins": overlapping_windows(60, False),
        "any function": applied(400),
        "updates that come from the operand": from_itself(700),
    }

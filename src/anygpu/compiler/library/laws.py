"""Which laws a program's own reducer obeys, and so how far its reduction may be reordered.

StableHLO lets a reducer be applied in any order, but JAX's own `argmax` counts on its operands keeping theirs. So the
reducer is tried on the values that break laws: ties, NaN, infinities, zeros and its own constants.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from anygpu.compiler.library.regions import apply_region
from anygpu.ir.dtypes import DType
from anygpu.ir.evaluate_functions import Array
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Graph, Value
from anygpu.ir.graph.builder import GraphBuilder, Values, trace
from anygpu.ir.graph.evaluate import Arrays, evaluate
from anygpu.ir.graph.patterns import constant_scalar

_SAMPLES = 1024
_ORDINARY = (0, 1, -1, 2, 3, -5, 7, 12)


class Laws(NamedTuple):
    commutes: bool
    associates: bool


def laws_of(body: Graph, position: int | None = None) -> Laws:
    """The operand at `position`, if any, is the element's place in its array, which no two share."""
    random = np.random.default_rng(0)
    types = [x.dtype for x in body.results]
    a, b, c = ([_samples(body, dtype, random) for dtype in types] for _ in range(3))
    if position is not None:
        places = random.permuted(np.tile(np.arange(3, dtype=types[position].numpy)[:, None], _SAMPLES), axis=0)
        a[position], b[position], c[position] = places

    def join(x: Arrays, y: Arrays) -> Arrays:
        return evaluate(body, [*x, *y])

    return Laws(_agree(join(a, b), join(b, a)), _agree(join(join(a, b), c), join(a, join(b, c))))


def _samples(body: Graph, dtype: DType, random: np.random.Generator) -> Array:
    own = (constant_scalar(node.outputs[0]) for node in body.nodes if node.outputs[0].dtype is dtype)
    pool = [np.array(_ORDINARY).astype(dtype.numpy), np.array([x for x in own if x is not None], dtype.numpy)]
    if dtype.is_float:
        pool.append(np.array([0.5, -0.0, np.inf, -np.inf, np.nan], dtype.numpy))
    return random.choice(np.concatenate(pool), _SAMPLES)


def _agree(first: Arrays, second: Arrays) -> bool:
    """Floats may round differently, and an infinity may become NaN in one order only."""

    def agree(x: Array, y: Array) -> bool:
        if x.dtype.kind != "f":
            return np.array_equal(x, y)
        return bool(np.all(np.isclose(x, y, 1e-3, 1e-4) | (~np.isfinite(x) & ~np.isfinite(y) & (x != -y))))

    return all(map(agree, first, second))


def flipped(body: Graph) -> Graph:
    count = len(body.results)
    return Graph((*body.parameters[count:], *body.parameters[:count]), body.nodes, body.results)


def in_order_of(body: Graph, position: int) -> Graph:
    """`body`, given first the operands that come first by their member at `position`."""

    def ordered(g: GraphBuilder, *values: Value) -> Values:
        pairs = list(zip(values[: len(values) // 2], values[len(values) // 2 :], strict=True))
        in_order = g.apply(Fn.LE, *pairs[position])
        return apply_region(
            g, body, [g.apply(Fn.SELECT, in_order, *pair[::step]) for step in (1, -1) for pair in pairs]
        )

    return trace(ordered, [x.type for x in body.parameters])

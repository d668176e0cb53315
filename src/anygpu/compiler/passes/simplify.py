"""This module folds constants, drops operations that change nothing, and tidies views and loops.

It holds for any costs.
"""

import math

import numpy as np

from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.passes import loops, views
from anygpu.compiler.passes.rewriting import Rewriter, Rule, Types
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import ops
from anygpu.ir.graph.builder import Values, identity_of
from anygpu.ir.graph.evaluate import evaluate_node
from anygpu.ir.graph.nodes import Graph, Node, Value
from anygpu.ir.graph.patterns import constant_scalar

# NumPy folds a constant of so many elements in no time, and a Plan stores it in little space.
_MOST_FOLDED_ELEMENTS = 1024
_COMMUTATIVE = frozenset({Fn.ADD, Fn.MUL, Fn.AND, Fn.OR, Fn.XOR, Fn.MAX, Fn.MIN})


def simplify(graph: Graph, costs: CostModel) -> Graph:
    return Rewriter(graph, RULES).rewritten()


def _fold(g: Rewriter, op: ops.Op, inputs: Values, types: Types) -> Values | None:
    """Fold constants, but never into a larger one, since a broadcast costs nothing as it is."""
    broadcasts = [x for x in inputs if not isinstance(x.op, ops.Constant)]
    if any(constant_scalar(x) is None for x in broadcasts):
        return None
    if not math.prod(types[0].shape) <= max(x.size for x in inputs) <= _MOST_FOLDED_ELEMENTS:
        return None
    # With a broadcast, an operation is cheaper than loading one more table, so it folds only if it leaves none.
    may_add_a_table = bool(broadcasts) and not isinstance(op, ops.Update)
    if may_add_a_table and all(x in broadcasts for x in inputs if x.size > 1):
        return None
    arrays = [
        x.op.array().reshape(x.shape) if isinstance(x.op, ops.Constant) else np.full(x.shape, constant_scalar(x))
        for x in inputs
    ]
    with np.errstate(all="ignore"):
        results = evaluate_node(Node(op, tuple(inputs), types, g.source), arrays)
    if may_add_a_table and any(each.tobytes() != np.roll(each, 1).tobytes() for each in results):
        return None
    return [g.constant(result) for result in results]


def _is_identity(fn: Fn, x: Value) -> bool:
    known = constant_scalar(x)
    if known is None:
        return False
    if x.dtype.is_float and fn in (Fn.ADD, Fn.SUB):
        # -0.0 + 0.0 is 0.0, so only one of the zeros leaves every number as it is.
        return bool(known == 0 and np.signbit(known) == (fn is Fn.ADD))
    return bool(known == identity_of(Fn.MUL if fn is Fn.DIV else fn, x.dtype))


def _drop_identities(g: Rewriter, op: ops.Elementwise, inputs: Values, types: Types) -> Values | None:
    fn, first = op.fn, inputs[0]
    if (fn in _COMMUTATIVE or fn in (Fn.SUB, Fn.DIV)) and _is_identity(fn, inputs[1]):
        return [first]
    if fn in _COMMUTATIVE and _is_identity(fn, first):
        return [inputs[1]]
    if fn in (Fn.AND, Fn.OR) and first.dtype is DType.BOOL:  # a constant that is no identity settles the result
        return next(([x] for x in inputs if constant_scalar(x) is not None), None)
    if fn is Fn.SELECT and ((known := constant_scalar(first)) is not None or inputs[1] is inputs[2]):
        return [inputs[1] if known else inputs[2]]
    if fn is Fn.BITCAST and first.op == op:
        return [g.bitcast(first.inputs[0], types[0].dtype)]
    return None


def _divide_by_multiplying(g: Rewriter, op: ops.Elementwise, inputs: Values, types: Types) -> Values | None:
    """Replace a division by a power of two with a product, since that reciprocal is exact."""
    if op.fn is not Fn.DIV or not types[0].dtype.is_float or (divisor := constant_scalar(inputs[1])) is None:
        return None
    mantissa, exponent = math.frexp(divisor)
    return [g.apply(Fn.MUL, inputs[0], 1 / float(divisor))] if abs(mantissa) == 0.5 and abs(exponent) < 100 else None


def _keep_operands_narrow(g: Rewriter, op: ops.Dot, inputs: Values, types: Types) -> Values | None:
    """Multiply narrow operands in place of their widenings, which gives the same and is less to load."""
    if op.precision is ops.Precision.HIGHEST or any(x.op != ops.Elementwise(Fn.CONVERT) for x in inputs):
        return None
    (a,), (b,), total = inputs[0].inputs, inputs[1].inputs, types[0].dtype
    is_exact = (a.dtype.is_float and total is DType.F32) or (a.dtype.is_integer and total is DType.I32)
    is_widened = is_exact and a.dtype is b.dtype and a.dtype.bits < 32 and inputs[0].dtype is total
    return g.keep(op, [a, b], types) if is_widened else None


def _take_known_branch(g: Rewriter, op: ops.Case, inputs: Values, types: Types) -> Values | None:
    if (index := constant_scalar(inputs[0])) is None:
        return None
    return g.inline(op.branches[index if 0 <= index < len(op.branches) else -1], inputs[1:])


def rewrite_regions(g: Rewriter, op: ops.Op, inputs: Values, types: Types) -> Values:
    return g.keep(op.map_regions(g.rewrite), inputs, types)


RULES: dict[type[ops.Op], tuple[Rule, ...]] = {
    ops.Elementwise: (_fold, _drop_identities, views.compute_before_broadcast, _divide_by_multiplying),
    ops.Map: (_fold, views.compute_before_broadcast),
    ops.View: (views.join_views, views.view_one_part, _fold),
    ops.Reshape: (views.join_reshapes, _fold),
    ops.Concatenate: (views.rejoin,),
    ops.Gather: (views.settle_starts,),
    ops.Reduce: (_fold,),
    ops.Update: (_fold,),
    ops.Dot: (_keep_operands_narrow,),
    ops.While: (loops.tidy_while,),
    ops.Repeat: (loops.tidy_repeat,),
    ops.Case: (_take_known_branch, rewrite_regions),
    ops.Grid: (rewrite_regions,),
}

"""The Hypothesis strategy. Any list of steps is a valid program, so Hypothesis shrinks one by dropping steps."""

import inspect
import math
from collections import deque

from hypothesis import strategies as st

from fuzz import arithmetic, control, inexact, views
from fuzz.writer import MOST_ELEMENTS, Writer

# Each with its weight.
_FOR_ANY_VALUE = {
    arithmetic.unary: 2,
    arithmetic.add: 9,
    arithmetic.multiply: 4,
    arithmetic.extreme: 2,
    arithmetic.convert: 3,
    arithmetic.compare: 1,
    arithmetic.select: 2,
    arithmetic.costly: 3,
    arithmetic.integer_operation: 2,
    arithmetic.split_into_bytes: 1,
    arithmetic.einsum: 5,
    views.reshape: 7,
    views.broadcast: 4,
    views.keep_in_memory: 1,
    control.counted_loop: 2,
    control.open_loop: 1,
    control.scan: 1,
    control.branch: 2,
}
_FOR_ARRAYS = {
    views.transpose: 6,
    views.cut: 4,
    views.reverse: 3,
    views.pad: 4,
    views.concatenate: 4,
    views.roll: 1,
    views.iota: 1,
    views.reshard: 3,
    views.dynamic_slice: 3,
    views.update: 5,
    arithmetic.reduce: 7,
    arithmetic.centre: 4,
}
_FOR_FILLED_ARRAYS = {
    views.take: 3,
    views.take_along: 1,
    views.assign_to_slice: 1,
    arithmetic.position_of_extreme: 1,
    arithmetic.pool: 2,
    arithmetic.running: 1,
    arithmetic.sort: 1,
    arithmetic.convolve: 2,
    arithmetic.scatter: 2,
    arithmetic.largest: 1,
    control.vectorise: 1,
    inexact.normalise: 1,
    inexact.smooth: 2,
    inexact.transform: 1,
    inexact.factorise: 1,
    inexact.attend: 1,
    inexact.gradient: 4,
}
_RULES = [
    rule for table in (_FOR_ANY_VALUE, _FOR_ARRAYS, _FOR_FILLED_ARRAYS) for rule, n in table.items() for _ in range(n)
]
_DEEPEST = 3
_NESTING_RULES = [control.open_loop, control.open_loop, control.counted_loop, control.scan, control.branch]
# Few enough for one work-group.
_MOST_ELEMENTS_OF_A_NEST = 600

_LENGTHS = st.sampled_from([*views.LENGTHS, *views.LENGTHS[1:18], 0])
_SHAPES = st.sampled_from([1, 2, 2, 2, 2, 3, 3, 3, 4, 0]).flatmap(lambda rank: st.tuples(*[_LENGTHS] * rank))
# The first argument's shape, and a number for each step, which seeds all of that step's choices.
RECIPES = st.tuples(_SHAPES, st.lists(st.integers(0, 127), min_size=3, max_size=20))


def write(recipe, salt, x64, nests=False):
    """The program's source. Hypothesis draws recipes in families of near copies, and `salt` sets those apart.

    With `nests`, it starts with a loop of unknown length inside another loop, on a small array.
    """
    shape, numbers = recipe
    while math.prod(shape) > (_MOST_ELEMENTS_OF_A_NEST if nests else MOST_ELEMENTS // 2):
        shape = shape[1:]
    w, steps = Writer(x64), deque(f"{salt} {number}" for number in numbers)
    w.random.seed(salt)
    w.pool.append(w.argument(shape, w.pick(*w.dtypes)))
    if nests:
        chains = [control.vectorise] * (bool(shape) and all(shape) and w.chance(0.4))
        w.next_rules += [*chains, w.pick(*_NESTING_RULES[:-1]), *w.random.sample(_NESTING_RULES, w.pick(0, 0, 1))]
        w.next_rules += [control.open_loop]
        steps.extendleft(f"{salt} nest {number}" for number in range(len(w.next_rules)))
    while steps:
        _take_step(w, steps)
        if w.chance(0.1):
            w.results.append(w.pick(*w.pool))
    return w.source()


def _take_step(w, steps):
    w.random.seed(steps.popleft())
    rule, x = w.pick(*_RULES), w.recent(w.pick(*[0] * 8, 1, 1, 2, 3))
    if is_forced := bool(w.next_rules):
        rule = w.next_rules.pop(0)
    if (rule not in _FOR_ANY_VALUE and not x.rank) or (rule in _FOR_FILLED_ARRAYS and not x.size):
        rule = views.broadcast

    def body():
        for _ in range(w.pick(1, 2, 3, 5)):
            if steps:
                _take_step(w, steps)

    result = None
    has_region = "body" in inspect.signature(rule).parameters
    if is_forced or w.depth < (1 if rule.__module__ == inexact.__name__ else _DEEPEST if has_region else math.inf):
        result = rule(w, x, body) if has_region else rule(w, x)
    if result and result.size > 20 * MOST_ELEMENTS:
        result = None  # an empty array can have long axes, and a sum over its empty one is then huge
    w.pool.append(result or x._replace(name=f"({x})"))

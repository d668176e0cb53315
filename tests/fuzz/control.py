"""Steps with regions. Each takes the writer, a value, and `body()`, which writes further steps inside."""

import math

from fuzz.arrays import FLOATS, SMALL
from fuzz.views import replaced, some_axis
from fuzz.writer import MOST_ELEMENTS, Value


def _tuple(values):
    return f"({''.join(f'{x}, ' for x in values)})"


def _state(w, x):
    """Initial values, and what is known of them on every step."""
    initial = [x, *(w.partner(w.pick(x.shape, w.pick(*w.pool).shape), x.dtype) for _ in range(w.pick(0, 1, 1, 2)))]
    w.random.shuffle(initial)
    known = []
    for each in initial:
        is_float = each.dtype in FLOATS
        known.append(each._replace(bound=max(each.bound, SMALL) if is_float else math.inf, may_be_nan=is_float))
    return initial, known


def _named(w, values):
    return [x._replace(name=w.name()) for x in values]


def _next_state(w, state):
    """From what the body made; or the old state itself, in any order; or the old state with a part changed."""
    made = w.pool[w.pool.index(state[-1]) + 1 :]
    unread = [x for x in made if x in w.unread()] or made
    following = []
    for old in state:
        twins = [x for x in state if x.shape == old.shape]
        x = w.read(unread.pop() if unread else w.pick(*made, *twins, *twins))
        x = w.convert(x, old.dtype)
        x = w.within(x, old.bound)
        if x.shape != old.shape and x.rank == old.rank and all(map(int.__le__, x.shape, old.shape)):
            starts = ", ".join(str(w.indices((), n)) for n in old.shape)
            x = w.let(f"lax.dynamic_update_slice({old}, {x}, [{starts}])", old)
        following.append(w.within(w.fit(x, old.shape, old.dtype), old.bound))
    return _tuple(following)


def _finish(w, text, known):
    results = _named(w, known)
    w.line(f"{_tuple(results)} = {text}")
    w.pool += results[:-1]
    return results[-1]


def _counter(w):
    return Value(w.name("i"), (), "int32", 64)


def counted_loop(w, x, body):
    (initial, known), step, name = _state(w, x), _counter(w), w.name("body")
    state = _named(w, known)
    with w.function(name, f"{step}, state", [step, *state]):
        w.line(f"{step}, {_tuple(state)} = jnp.int32({step}), state")
        body()
        w.line(f"return {_next_state(w, state)}")
    stop = w.pick("np.int32(2)", "np.int32(3)", "np.int32(5)", "np.int32(1)", None)
    stop = stop or ("np.int32(4)" if w.is_differentiated else w.argument((), "int32", range(5)))
    return _finish(w, f"lax.fori_loop(np.int32(0), {stop}, {name}, {_tuple(initial)})", known)


def open_loop(w, x, body):
    if w.is_differentiated:
        return None
    (initial, known), step, name, test = _state(w, x), _counter(w), w.name("body"), w.name("test")
    state = _named(w, known)
    with w.function(name, "state", [step, *state]):
        w.line(f"{step}, {_tuple(state)} = state")
        body()
        w.line(f"return {step} + 1, {_next_state(w, state)}")
    with w.function(test, "state", state):
        w.line(f"{step}, {_tuple(state)} = state")
        w.line(f"return ({step} < 2) | ({step} < 5) & (({w.number(state[0])} > 0).sum() % 3 > 0)")
    return _finish(w, f"lax.while_loop({test}, {name}, (np.int32(0), {_tuple(initial)}))[1]", known)


def scan(w, x, body):
    (initial, known), name = _state(w, x), w.name("body")
    rows = [each for each in w.pool if each.rank and each.shape[0] <= 17]
    rows = w.read(w.pick(*rows)) if rows and w.chance(0.7) else w.argument((w.pick(2, 3), *x.shape), x.dtype)
    state, row = _named(w, known), rows._replace(name=w.name(), shape=rows.shape[1:])
    with w.function(name, f"state, {row}", [row, *state]):
        w.line(f"{_tuple(state)} = state")
        body()
        output = w.pick(
            *(each for each in (row, *w.pool[-3:]) if each is row or each.size * rows.shape[0] <= MOST_ELEMENTS)
        )
        w.line(f"return {_next_state(w, state)}, {output}")
    both = w.name()
    w.line(f"{both} = lax.scan({name}, {_tuple(initial)}, {rows}, reverse={w.chance(0.3)})")
    w.pool.append(w.let(f"{both}[1]", output, shape=(rows.shape[0], *output.shape)))
    return _finish(w, f"{both}[0]", known)


def branch(w, x, body):
    (initial, known), names = _state(w, x), [w.name("branch") for _ in range(w.pick(2, 2, 3))]
    for name in names:
        state = _named(w, known)
        with w.function(name, ", ".join(map(str, state)), state):
            if w.chance(0.7):
                body()
            w.line(f"return {_next_state(w, state)}")
    return _finish(w, f"lax.switch({w.indices((), 1)}, {_tuple(names)}, *{_tuple(initial)})", known)


def vectorise(w, x, body):
    """Under vmap, dynamic slices become gathers, updates become scatters and branches become selections."""
    axis, name = some_axis(w, x), w.name("each")
    if x.shape[axis] > 17:
        return None
    part = x._replace(name=w.name(), shape=replaced(x.shape, axis))
    step, place = _counter(w), w.argument((x.shape[axis],), "int32", range(9))
    with w.function(name, f"{step}, {part}", [step, part]):
        body()
        result = w.pool[-1] if w.pool[-1].size * x.shape[axis] <= MOST_ELEMENTS else part
        w.line(f"return {result}")
    return w.let(f"jax.vmap({name}, (0, {axis}))({place}, {x})", result, shape=(x.shape[axis], *result.shape))

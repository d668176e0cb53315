"""Steps whose results are compared with a tolerance. Nothing reads those, and they stand outside every region."""

import math

from fuzz.arithmetic import some_axes
from fuzz.arrays import SMALL
from fuzz.views import some_axis

# Of `m`, whose diagonal dominates, and `b`.
_LINEAR_ALGEBRA = (
    "jnp.linalg.solve({m}, {b})",
    "jnp.linalg.cholesky({m})",
    "abs(jnp.linalg.qr({m})[1])",  # a rounding error can turn a row's sign
    "jnp.linalg.slogdet({m})[1]",
    "jax.scipy.linalg.solve_triangular({m}, {b}, trans=1)",
)
# Each keeps numbers between -1 and 1, and has a small slope there.
_SMOOTH = (
    *(f"jnp.{name}({{x}})" for name in ("sin", "cos", "tanh", "arctan", "arcsinh")),
    *(f"jnp.{name}({{x}} / 2)" for name in ("tan", "arcsin", "arctanh", "sinh", "expm1", "log1p")),
    *(f"jnp.{name}({{x}} + 2) / 2" for name in ("log", "log2", "sqrt", "cbrt")),
    *(f"lax.{name}({{x}} + 2)" for name in ("rsqrt", "lgamma", "digamma", "erfc")),
    *("lax.erf({x})", "jnp.exp({x} - 1)", "jnp.exp2({x} - 1)", "jax.nn.sigmoid({x})", "jnp.exp(1j * {x}).real"),
    *("{x} * {y}", "({x} - {y}) / 2", "{x} / ({y} + 2)", "jnp.arctan2({x}, {y} + 2)", "({x} + 2) ** {y} / 3"),
)


def _plain(w, x, shape=None):
    x = w.within(w.finite(w.convert(x, "float32")), SMALL)
    return w.within(w.finite(w.fit(x, shape or x.shape, "float32")), SMALL)


def normalise(w, x):
    name = w.pick("softmax", "log_softmax", "standardize")
    w.inexact_results.append(f"jax.nn.{name}({_plain(w, x)}, {some_axes(w, x)})")


def smooth(w, x):
    """Library functions of one another, and their derivatives."""
    x, name = _plain(w, x), w.name("curve")
    values = [x._replace(name=w.name())]
    with w.function(name, values[0], []):
        formulas = [w.pick(*_SMOOTH) for _ in range(w.pick(2, 4))]
        for _ in range(w.pick(2, 3, 6)):
            values.append(w.let(w.pick(*formulas).format(x=values[-1], y=w.pick(*values)), x))
        w.line(f"return {values[-1]}")
    w.inexact_results.append(f"*jax.jvp({name}, [{x} / {SMALL}], [jnp.ones_like({x})])")


def transform(w, x):
    axis = some_axis(w, x)
    name, length = w.pick("fft", "ifft", "rfft", "irfft"), x.shape[axis] + w.pick(0, 0, 1, 3)
    w.inexact_results.append(f"jnp.fft.{name}({_plain(w, x)}, {length}, {axis}) / {SMALL * math.isqrt(length)}")


def factorise(w, x):
    batch, n = w.pick((), (), (3,), (2, 9)), w.pick(1, 2, 3, 8, 17, 33, 70)
    m = w.let(f"{_plain(w, x, (*batch, n, n))} / {2 * SMALL * n} + np.eye({n}, dtype='float32')", x)
    b = _plain(w, w.partner((*batch, n, w.pick(1, 5, 32)), "float32"))
    w.inexact_results.append(w.pick(*_LINEAR_ALGEBRA).format(m=m, b=b))


def attend(w, x):
    """Large enough to be fused."""
    heads, rows, columns = w.pick((1, 1031, 1024), (2, 515, 1031), (3, 264, 1536), (31, 33, 1100))
    width = w.pick(3, 8, 17)
    q = _plain(w, x, (heads, rows, width))
    k, v = (_plain(w, w.partner((heads, columns, width), "float32")) for _ in range(2))
    scores = f"jnp.einsum('hqd,hkd->hqk', {q}, {k}) / 64"
    if w.chance(0.5):
        scores = f"jnp.where(jnp.tri({rows}, {columns}, {w.pick(0, 7)}, bool), {scores}, {w.pick('-1e9', '-np.inf')})"
    w.inexact_results.append(f"jnp.einsum('hqk,hkd->{w.pick('hqd', 'qhd', 'hdq')}', jax.nn.softmax({scores}), {v}) / 7")


def gradient(w, x, body):
    """Scaled by its largest element, as nothing bounds a gradient, and so its sums may round."""
    x, name = _plain(w, x), w.name("loss")
    parameter = x._replace(name=w.name())
    with w.function(name, parameter, [parameter]), w.differentiable(parameter):
        body()
        body()
        y = w.convert(w.pool[-1], "float32")
        w.line(f"return ({y} * {w.argument(y.shape, 'float32')}).sum()")
    slope = w.let(f"jax.grad({w.pick(name, f'jax.checkpoint({name})')})({x})", x)
    w.inexact_results.append(f"{slope} / jnp.maximum(abs({slope}).max(), 64)")

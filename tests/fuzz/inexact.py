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
    "jnp.linalg.eigvalsh({m})",
    "jnp.linalg.svdvals({m})",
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
_ROUNDING = {"float32": 2**-24, "float16": 2**-11, "bfloat16": 2**-8}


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
    dtype = w.pick("float32", "float32", "float16", "bfloat16")
    q = _plain(w, x, (heads, rows, width))
    k, v = (_plain(w, w.partner((heads, columns, width), "float32")) for _ in range(2))
    scores = "jnp.einsum('hqd,hkd->hqk', q, k, preferred_element_type='float32') / 64"
    scores = w.pick(scores, scores, f"jnp.tanh({scores}) * 3")
    if w.chance(0.6):
        mask = f"jnp.tri({rows}, {columns}, {w.pick(0, 7)}, bool)"
        mask += w.pick("", f" & ~jnp.tri({rows}, {columns}, -99, bool)")
        scores = f"jnp.where({mask}, {scores}, {w.pick('-1e9', '-np.inf')})"
    weights, name = f"jax.nn.softmax({scores}).astype(v.dtype)", w.name("attend")
    with w.function(name, "q, k, v", []):
        w.line(f"return jnp.einsum('hqk,hkd->{w.pick('hqd', 'qhd', 'hdq')}', {weights}, v).astype('float32') / 7")
    operands = ", ".join(f"{each}.astype({dtype!r})" for each in (q, k, v))
    result = f"{name}({operands})"
    if w.chance(0.3):
        slopes = f"jax.grad(lambda *xs: jnp.sin({name}(*xs)).sum(), (0, 1, 2))({operands})"
        result = w.let(f"{slopes}[{w.pick(0, 1, 2)}].astype('float32')", x)
        result = f"{result} / jnp.maximum(abs({result}).max(), 1)"
    # Two compilers may round narrow weights at different places. This lets them differ by four roundings.
    w.inexact_results.append(f"{result} * {min(1e-5 / (4 * _ROUNDING[dtype]), 1):.3g}")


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

"""Programs of the kinds that jax.scipy, Optax, Diffrax and NumPyro show in their manuals, for comparing costs."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jax import lax
from jax.scipy import fft, interpolate, linalg, ndimage, optimize, signal, sparse, special, stats
from jax.scipy.spatial.transform import Rotation
from numpyro import infer

_RANDOM = np.random.default_rng(0)


def _normal(*shape):
    return _RANDOM.standard_normal(shape, np.float32)


def _positive(order):
    root = _normal(order, order)
    return root @ root.T / order + np.eye(order, dtype=np.float32)


def _rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def _laplacian(u):
    return 4.1 * u - sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))


def _gaussian_process(x, y):
    factor = linalg.cho_factor(jnp.exp(-((x[:, None] - x) ** 2)) + jnp.eye(len(x)))
    return y @ linalg.cho_solve(factor, y) + 2 * jnp.log(jnp.diag(factor[0])).sum()


def _scipy():
    image, series, many = _normal(512, 512), _normal(200_000), _normal(500_000)
    yield "convolve2d", lambda x, k: signal.convolve2d(x, k, "same"), (image, _normal(7, 7))
    yield "fftconvolve", signal.fftconvolve, (image, _normal(31, 31))
    yield "correlate", lambda x, k: signal.correlate(x, k, method="direct"), (series, _normal(101))
    yield "stft", lambda x: signal.stft(x)[2], (series,)
    yield "welch", lambda x: signal.welch(x)[1], (series,)
    yield "dctn", fft.dctn, (image,)
    yield (
        "map_coordinates",
        lambda x, at: ndimage.map_coordinates(x, list(at * 99 + 256), 1),
        (image, _normal(2, 10**5)),
    )
    grid = [np.linspace(-5, 5, 512, dtype=np.float32)] * 2
    yield (
        "grid interpolation",
        lambda x, at: interpolate.RegularGridInterpolator(grid, x)(at),
        (image, _normal(50_000, 2)),
    )
    yield "expm", linalg.expm, (_normal(200, 200) / 9,)
    yield "expm, batched", linalg.expm, (_normal(1000, 4, 4),)
    yield "polar", lambda x: linalg.polar(x)[0], (_normal(128, 128),)
    yield "lstsq", lambda a, b: jnp.linalg.lstsq(a, b)[0], (_normal(2000, 50), _normal(2000))
    yield "Gaussian process", jax.grad(_gaussian_process), (_normal(400), _normal(400))
    yield "cg", lambda b: sparse.linalg.cg(_laplacian, b, maxiter=50)[0], (_normal(256, 256),)
    yield "gmres", lambda a, b: sparse.linalg.gmres(a, b, maxiter=3)[0], (_positive(500), _normal(500))
    yield "BFGS", lambda x: optimize.minimize(_rosenbrock, x, method="BFGS", options={"maxiter": 50}).x, (_normal(50),)
    yield "gammainc", lambda x: special.gammainc(abs(x) + 1, x * x), (many[:50_000],)
    yield "betainc", lambda x: special.betainc(abs(x) + 1, 2.0, jax.nn.sigmoid(x)), (many[:50_000],)
    yield "gammaln and digamma", lambda x: special.gammaln(x) + special.digamma(x), (many,)
    yield "ndtri and i0e", lambda x: special.ndtri(special.i0e(x)), (many,)
    yield "kde", lambda x, at: stats.gaussian_kde(x).logpdf(at), (_normal(2, 2000), _normal(2, 1000))
    yield "multivariate normal", stats.multivariate_normal.logpdf, (_normal(20_000, 16), _normal(16), _positive(16))
    yield "rankdata", stats.rankdata, (series,)
    yield "rotations", lambda q, v: Rotation.from_quat(q).apply(v), (_normal(10**5, 4), _normal(10**5, 3))


def _optax():
    def train(optimiser, weights, x, y):
        def loss(weights):
            return optax.softmax_cross_entropy_with_integer_labels(jnp.tanh(x @ weights[0]) @ weights[1], y).mean()

        def step(state, _):
            value, slopes = jax.value_and_grad(loss)(state[0])
            extra = {"value": value, "grad": slopes, "value_fn": loss}
            updates, inner = optax.with_extra_args_support(optimiser).update(slopes, state[1], state[0], **extra)
            return (optax.apply_updates(state[0], updates), inner), value

        return lax.scan(step, (weights, optimiser.init(weights)), length=10)[1]

    arguments = [_normal(256, 128) / 16, _normal(128, 10) / 11], _normal(128, 256), np.arange(128) % 10
    for name in ("adamw", "lamb", "adafactor", "lion", "lbfgs"):
        yield name, lambda *xs, name=name: train(getattr(optax, name)(1e-2), *xs), arguments
    yield "muon", lambda *xs: train(optax.contrib.muon(1e-2), *xs), arguments
    labels = _RANDOM.integers(1, 30, (8, 20))

    def ctc(logits):
        return optax.ctc_loss(logits, jnp.zeros((8, 200)), labels, jnp.zeros((8, 20))).sum()

    yield "CTC", jax.grad(ctc), (_normal(8, 200, 30),)
    yield "assignment", optax.assignment.hungarian_algorithm, (_normal(100, 100),)
    yield "simplex", jax.vmap(optax.projections.projection_simplex), (_normal(500, 200),)


def _diffrax():
    def solve(term, solver, start, weights=None, **how):
        return diffrax.diffeqsolve(term, solver, 0, 5.0, 0.02, start, weights, **how).ys

    adaptive = {"stepsize_controller": diffrax.PIDController(1e-5, 1e-5)}
    field = diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w) - y)
    lorenz = diffrax.ODETerm(
        lambda t, y, _: jnp.stack([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])
    )
    yield "Lorenz ensemble", jax.vmap(lambda y: solve(lorenz, diffrax.Tsit5(), y, **adaptive)), (_normal(256, 3),)
    neural = jax.grad(lambda w, y: solve(field, diffrax.Tsit5(), y, w, max_steps=256, **adaptive).sum())
    yield "neural ODE", neural, (_normal(32, 32) / 5, _normal(64, 32))
    heat = diffrax.ODETerm(lambda t, u, _: -_laplacian(u))
    yield "heat equation", lambda u: solve(heat, diffrax.Heun(), u), (_normal(128, 128),)

    def noisy(y):
        noise = diffrax.VirtualBrownianTree(0, 5.0, 1e-3, (), jax.random.key(0))
        terms = diffrax.ODETerm(lambda t, y, _: -y), diffrax.ControlTerm(lambda t, y, _: 0.1 * y, noise)
        return solve(diffrax.MultiTerm(*terms), diffrax.Euler(), y)

    yield "SDE", noisy, (_normal(100),)


def _numpyro():
    def regression(x, y):
        weights = numpyro.sample("w", dist.Normal(0, numpyro.sample("scale", dist.HalfNormal())).expand([len(x.T)]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y > 0)

    def fit(guide, *data):
        svi = infer.SVI(regression, guide(regression), numpyro.optim.Adam(0.01), infer.Trace_ELBO())
        return lax.scan(lambda state, _: svi.update(state, *data), svi.init(jax.random.key(0), *data), length=200)[1]

    def sample(*data):
        chain = infer.MCMC(infer.NUTS(regression), num_warmup=50, num_samples=50, progress_bar=False)
        chain.run(jax.random.key(0), *data)
        return chain.get_samples()

    data = _normal(500, 20), _normal(500)
    yield "SVI", lambda *xs: fit(infer.autoguide.AutoNormal, *xs), data
    yield "SVI, full rank", lambda *xs: fit(infer.autoguide.AutoMultivariateNormal, *xs), data
    yield "NUTS", sample, data
    for family in (dist.Gamma, dist.Poisson, dist.Dirichlet, dist.StudentT):
        draw = lambda x, family=family: family(abs(x) * 9 + 0.1).sample(jax.random.key(0))  # noqa: E731
        yield f"{family.__name__} draws", draw, (_normal(2000, 10),)


def programs():
    """Names, functions and arguments."""
    for library in (_scipy, _optax, _diffrax, _numpyro):
        yield from library()

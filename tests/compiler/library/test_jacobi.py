"""`eigh` and `svd` on the device, against LAPACK in double precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import counting

SPECTRA = {
    "random": lambda n: np.random.default_rng(n).standard_normal(n),
    "repeated": lambda n: np.arange(n) // 3 + 1.0,
    "zero": lambda n: np.zeros(n),
    "half zero": lambda n: np.arange(n) % 2 * 1.0,
    "widely spread": lambda n: np.logspace(-15, 15, n),
    "tiny": lambda n: np.arange(n) * 1e-30,
    "huge": lambda n: np.arange(n) * 1e30,
}


@pytest.fixture(autouse=True)
def on_the_device(configure):
    configure(host_ops="forbid")


def unitary(order, dtype, seed):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, order, order))
    return np.linalg.qr(real + 1j * imaginary if dtype is np.complex64 else real)[0]


def assert_near(got, expected, order):
    """Each matrix by its own size."""
    size = np.abs(expected).max(tuple(range(1, expected.ndim)), keepdims=True)
    assert (np.abs(got - expected) <= 8 * order * np.finfo(np.float32).eps * size).all()


def assert_orthonormal(x):
    assert_near(x.conj().mT @ x, np.eye(x.shape[-1])[None], x.shape[-2])


def run(function, a):
    with counting() as counted:
        results = jax.device_get(jax.jit(lambda a: function(a))(a))
    assert counted.host_steps == 0
    return [x.astype(np.result_type(x, np.float64)) for x in results]


@pytest.mark.parametrize(("order", "dtype"), [(1, np.float32), (3, np.float32), (6, np.complex64), (64, np.float32)])
def test_eigh(order, dtype, schedule):
    q = unitary(order, dtype, 0)
    a = np.stack([q * spectrum(order) @ q.conj().T for spectrum in SPECTRA.values()]).astype(dtype)
    values, vectors = run(jnp.linalg.eigh, a)
    assert_near(values, np.linalg.eigvalsh(a.astype(complex)), order)
    assert_near(vectors * values[:, None] @ vectors.conj().mT, a, order)
    assert_orthonormal(vectors)


@pytest.mark.parametrize(("rows", "columns", "dtype"), [(3, 3, np.float32), (4, 7, np.complex64), (64, 33, np.float32)])
def test_svd(rows, columns, dtype, schedule):
    order = min(rows, columns)
    left, right = unitary(rows, dtype, 0)[:, :order], unitary(columns, dtype, 1)[:order]
    a = np.stack([left * spectrum(order) @ right for spectrum in SPECTRA.values()]).astype(dtype)
    u, values, vt = run(jnp.linalg.svd, a)
    assert_near(values, np.linalg.svdvals(a.astype(complex)), rows)
    assert_near(u[..., :order] * values[:, None] @ vt[:, :order], a, rows)
    assert_orthonormal(u)
    assert_orthonormal(vt)


@pytest.mark.parametrize("function", [jnp.linalg.eigh, jnp.linalg.svd])
def test_a_matrix_that_is_not_finite_ends_and_spoils_no_other(function, schedule):
    a = np.stack([np.diag(np.float32([3, 3, 3, 3]))] * 3)
    a[0, 2, 1], a[2, 0, 0] = np.nan, np.inf
    for result in run(function, a):
        assert np.isnan(result[::2]).all()
        np.testing.assert_array_equal(abs(result[1]), np.eye(4) if result.ndim == 3 else [3] * 4)


@pytest.mark.parametrize("shape", [(70, 0), (2, 0, 3), (0, 4, 4), (0, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_an_empty_matrix_has_identities_for_bases(shape, dtype):
    a = np.zeros(shape, dtype)
    for got, expected in zip(run(jnp.linalg.svd, a), np.linalg.svd(a), strict=True):
        np.testing.assert_array_equal(got, expected)

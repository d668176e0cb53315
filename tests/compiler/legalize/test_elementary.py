import jax.numpy as jnp
import numpy as np
import pytest

EDGES = [0, 1e-30, 8.7, 8.700001, 87.33654, 88.72283, 88.72284, 1e4, 3e38, np.inf, np.nan]
# A prime step through all bit patterns, which has NaNs of many payloads too.
FLOATS = np.concatenate([np.arange(0, 2**32, 2039, np.uint32).view(np.float32), EDGES, np.negative(EDGES)], dtype="f4")


@pytest.mark.parametrize(("name", "epsilons"), [("exp", 1), ("tanh", 2.5)])
def test_accuracy(name, epsilons, configure):
    configure(schedule="cpu")
    info, got = np.finfo(np.float32), np.asarray(getattr(jnp, name)(FLOATS))
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(FLOATS.astype(np.float64))
    exact[exact > info.max] = np.inf
    np.testing.assert_allclose(got, exact, epsilons * info.eps, info.tiny)


def test_tanh_keeps_the_sign_of_zero_and_saturates(schedule):
    assert np.signbit(jnp.tanh(np.float32([0, -0.0]))).tolist() == [False, True]
    assert jnp.tanh(np.float32([10, -1e9])).tolist() == [1, -1]
    assert jnp.tanh(np.linspace(7, 10, 100_000, dtype=np.float32)).max() == 1

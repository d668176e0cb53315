import jax
import kernel_cases
import pytest


@pytest.mark.parametrize("name", kernel_cases.CASES | kernel_cases.LARGE_CASES)
def test_matches_the_cpu(schedule, name):
    kernel_cases.check(name)


def test_top_k_does_not_sort_whole_rows(schedule):
    """Through PJRT it arrives in another form than in lowered text."""
    x = jax.ShapeDtypeStruct((8, 50_257), "float32")
    compiled = jax.jit(lambda x: jax.lax.top_k(x, 50)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * 4 * x.size

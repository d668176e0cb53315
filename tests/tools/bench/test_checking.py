import numpy as np
import pytest

from anygpu.tools.bench.checking import Tolerance, compare

REFERENCE = np.float32([4, -2, 1, 0])


@pytest.mark.parametrize(
    ("result", "max_error", "fail_ratio"),
    [
        ([4, -2, 1, 0], 0, 0),
        ([4, -2, 1, 2**-12], 2**-14, 0),
        ([4, -2, 2, 0], 0.25, 0.25),
        ([4, np.nan, np.inf, 0], np.inf, 0.5),
        ([4, -2, 1], np.inf, 1),
    ],
)
def test_errors_are_relative_to_the_largest_magnitude(result, max_error, fail_ratio):
    verdict = compare(np.float32(result), REFERENCE)
    assert (verdict.max_error, verdict.fail_ratio) == (max_error, fail_ratio)
    assert verdict.correctness == ("FAIL" if fail_ratio else "PASS")


def test_a_large_array_does_not_excuse_a_small_one():
    assert compare([1e9 * REFERENCE, REFERENCE + 1], [1e9 * REFERENCE, REFERENCE]).fail_ratio == 0.5


def test_integers_must_be_equal():
    assert compare(np.int32([1_000_001]), np.int32([1_000_000])).correctness == "FAIL"


def test_by_norm():
    verdict = compare(np.float32([3, 4.5]), np.float32([3, 4]), Tolerance(0.11, by_norm=True))
    assert (verdict.max_error, verdict.max_abs_error, verdict.correctness) == (0.1, 0.5, "PASS")

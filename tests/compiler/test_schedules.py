import kernel_cases
import pytest


@pytest.mark.parametrize("name", kernel_cases.CASES | kernel_cases.LARGE_CASES)
def test_matches_the_cpu(schedule, name):
    kernel_cases.check(name)

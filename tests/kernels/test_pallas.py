"""Pallas calls: what they compute, how they are launched, and what is refused."""

import pytest
from frontend_support import run_function
from pallas_cases import CASES, check


@pytest.mark.parametrize("name", CASES)
def test_case_on_the_numpy_twin(name):
    check(name, run_function)


@pytest.mark.parametrize("name", CASES)
def test_case(name, schedule):
    check(name)

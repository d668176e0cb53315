"""The cases that run on the default device, on a second driver."""

import pytest
from support import run_script


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("module", ["kernel_cases", "example_cases"])
def test_on_pocl(module, family):
    run_script(f"import {module} as cases\nfor name in cases.CASES: cases.check(name)", "pocl", ANYGPU_SCHEDULE=family)

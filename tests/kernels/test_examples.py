import re
from pathlib import Path

import example_cases
import pytest
from support import run_script


@pytest.mark.parametrize("name", example_cases.CASES)
def test_example(name, schedule):
    example_cases.check(name)


def test_the_code_in_the_manual(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert sum("assert " in block for block in blocks) >= 3
    run_script("\n".join(blocks))

"""The instrument for whole programs, on programs whose launches and bytes are known."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = """
import jax, jax.numpy as jnp
shape = lambda *sizes: jax.ShapeDtypeStruct(sizes, "float32")
PROGRAMS = {
    "add": lambda: (jnp.add, [shape(1 << 24)] * 2),
    "add again": lambda: (lambda x, y: x + y, [shape(1 << 24)] * 2),
    "matmul": lambda: (jnp.matmul, [shape(2048, 2048)] * 2),
}
"""


@pytest.mark.parametrize("card", ["rtx4090", "irisxe", "m2"])
def test_it_counts_launches_and_bytes_and_the_model_agrees(card, tmp_path):
    (tmp_path / "programs.py").write_text(PROGRAMS)
    script = Path(__file__).parents[1] / "scripts" / "estimate_programs.py"
    command = [sys.executable, script, "--card", card, "--programs", tmp_path / "programs.py", "--json", "all"]
    figures = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (figures["add"]["launches"], figures["add"]["moved_gb"]) == (1, pytest.approx(12 * 2**24 / 1e9))
    assert figures["add again"]["moved_gb"] == figures["add"]["moved_gb"]
    assert all(close == total for close, total in (each["model_launches"] for each in figures.values()))

"""Each vendor's subgroup and matrix instructions, on a double of them."""

import os
from pathlib import Path

import pytest
from support import run_script

HERE = Path(__file__).parent
SPELLINGS = {
    **dict.fromkeys(("sm_75", "sm_89"), ("mma.sync", "shfl.sync")),
    **dict.fromkeys(("gfx1100", "gfx1201"), ("amdgcn_wmma", "ds_swizzle")),
    **dict.fromkeys(("dg2", "bmg"), ("matrix_mad", "shuffle_xor")),
}


def run(card, names, tmp_path, attention=(), **variables):
    source = f"import tile_cases\nfor name in {names}: tile_cases.check(name)"
    source += f"\nimport attention_cases\nfor name in {attention}: attention_cases.check(name)"
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, (HERE / "double", HERE.parent))), "ANYGPU_SCHEDULE": None}
    process = run_script(
        source, "intel", OPENCL_DOUBLE=card, ANYGPU_CACHE_DIR=tmp_path, ANYGPU_DUMP=tmp_path, **variables
    )
    return process.stderr, "".join(path.read_text() for path in tmp_path.glob("*/*.cl"))


@pytest.mark.parametrize("card", SPELLINGS)
def test_results_are_right(card, tmp_path):
    names = ["aligned float16", "fused bfloat16", "aligned int8", "odd convolution float16", "wide rows", "wide scans"]
    complaints, kernels = run(
        card, names, tmp_path, ["window f16"] + ["masked rows bf16"] * (card in ("sm_89", "gfx1100"))
    )
    assert complaints == ""
    assert all(spelling in kernels for spelling in SPELLINGS[card])


def test_a_wrong_layout_fails_the_self_test_and_leaves_results_right(tmp_path):
    variables = {"OPENCL_DOUBLE_WRONG_LAYOUT": 1, "OPENCL_DOUBLE_KIND": "discrete"}
    complaints, kernels = run("sm_75", ["aligned float16", "wide rows"], tmp_path, **variables)
    (warning,) = complaints.splitlines()
    assert "runs without 16x8x8 f16 matrices, which did not pass a self-test" in warning
    assert "mma.sync" not in kernels and "shfl.sync" in kernels


@pytest.mark.parametrize(("factor", "is_used"), [("1", True), ("1.00001f", False)])
def test_the_hardwares_exponential_is_used_only_if_it_is_close(factor, is_used, tmp_path):
    variables = {"OPENCL_DOUBLE_EXP_FACTOR": factor, "OPENCL_DOUBLE_KIND": "discrete"}
    complaints, kernels = run("sm_75", [], tmp_path, ["logarithms"], **variables)
    assert complaints == ""
    assert ("ex2.approx" in kernels) == is_used

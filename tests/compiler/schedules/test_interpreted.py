"""The GPU family under the Kernel interpreter, at widths of subgroup that no driver here has."""

import jax
import kernel_cases
import pytest
from kernel_support import run_interpreted
from support import on_cpu

from anygpu.ir.target import Target

NAMES = ["transpose", "row sums", "whole sum", "argmax", "softmax", "matmul", "convolution", "top k", "counted loop"]


@pytest.mark.parametrize("width", [0, 16, 64])
@pytest.mark.parametrize("name", NAMES)
def test_case(name, width):
    function, *shapes = kernel_cases.CASES[name]
    arguments = kernel_cases.arguments_of(shapes)
    got = run_interpreted(function, *arguments, target=Target(dialect="metal", subgroup_size=width))
    kernel_cases.assert_close(got, jax.tree.leaves(on_cpu(function, *arguments)))

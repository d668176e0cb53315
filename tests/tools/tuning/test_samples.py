import ml_dtypes
import numpy as np
import pytest

from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.tools.tuning import samples


@pytest.mark.parametrize(
    ("dtype", "held"), [(DType.U16, np.float16), (DType.U16, ml_dtypes.bfloat16), (DType.U8, ml_dtypes.float8_e4m3fn)]
)
def test_bits_that_hold_narrow_floats_are_ordinary_numbers(dtype, held):
    (sample,) = samples.sample_sets([Value(dtype, (100,))])[-1]
    assert set(sample.view(held).astype(np.float32)) == {-2, 0, 2}


@pytest.mark.parametrize(
    ("result", "agrees"),
    [([1, 2.00001, 1e9, np.nan], True), ([1, 2.01, 1e9, np.nan], False), ([1, 2, 1e9, 0], False)],
)
def test_one_large_element_does_not_excuse_the_others(result, agrees):
    assert samples.agree(np.float32(result), np.float32([1, 2, 1e9, np.nan])) == agrees


def test_flat_results_can_show_no_fault():
    assert not samples.are_telling([np.float32([0, np.nan]), np.float32([0, 0])])
    assert samples.are_telling([np.float32([0, np.nan]), np.float32([0, 1])])

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import driver_library, needs, run_script

HERE = Path(__file__).parent
SWITCHES = """
import ctypes, os
def switch(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(os.environ["OCL_ICD_FILENAMES"]), name)
"""


@pytest.fixture(scope="session")
def on_stand_in(tmp_path_factory):
    """`run_script` on stand_in_driver.c, whose variables `switch(name)` reaches."""
    if sys.platform != "linux":
        pytest.skip("the stand-in wraps an OpenCL driver of Linux")
    needs("cc", "pocl")
    library, core = tmp_path_factory.mktemp("driver") / "libstand_in.so", HERE.parents[1] / "core"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{core}", HERE / "stand_in_driver.c", "-o", library, "-ldl"], check=True
    )
    drivers = {"OCL_ICD_VENDORS": os.devnull, "OCL_ICD_FILENAMES": library, "REAL_DRIVER": driver_library("pocl")}
    return lambda source, **answers: run_script(
        SWITCHES + textwrap.dedent(source), ANYGPU_DEVICE="opencl:0", **drivers | answers
    )

"""Switches off a pass of Intel's CPU driver that gives wrong results, and that no pragma reaches."""

import contextlib
import mmap
import os

_VARIABLE = "CL_CONFIG_LLVM_OPTIONS"
# It moves scalar integer arithmetic to vector registers, and has computed `min(x, ~x)` wrongly.
_OPTION = "-disable-x86-scalar-to-vector"


def prepare(library: str) -> None:
    """Call before a driver is loaded. Other drivers are left alone."""
    options = os.environ.get(_VARIABLE, "").split()
    if "intelocl" not in os.path.basename(library).lower() or _OPTION in options:
        return
    # An option that this version does not know would end the process.
    with contextlib.suppress(OSError, ValueError), open(library, "rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            is_known = contents.find(_OPTION[1:].encode()) >= 0
        if is_known:
            os.environ[_VARIABLE] = " ".join([*options, _OPTION])

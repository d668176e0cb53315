"""Switches off parts of Intel's CPU driver that give wrong results, and that no pragma reaches."""

import contextlib
import mmap
import os

_VARIABLE = "CL_CONFIG_LLVM_OPTIONS"
_OPTIONS = (
    # A pass that moves scalar integer arithmetic to vector registers has computed `min(x, ~x)` wrongly.
    "-disable-x86-scalar-to-vector",
    # Type-based alias analysis has missed stores to a private array, and moved its loads out of a loop.
    "-enable-tbaa=false",
)


def prepare(library: str) -> None:
    """Call before a driver is loaded. Other drivers are left alone."""
    present = os.environ.get(_VARIABLE, "").split()
    missing = [option for option in _OPTIONS if option not in present]
    if "intelocl" not in os.path.basename(library).lower() or not missing:
        return
    # An option that this version does not know would end the process.
    with contextlib.suppress(OSError, ValueError), open(library, "rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            known = [option for option in missing if contents.find(option[1:].partition("=")[0].encode()) >= 0]
        os.environ[_VARIABLE] = " ".join([*present, *known])

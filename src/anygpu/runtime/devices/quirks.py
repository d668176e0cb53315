"""What we know of particular drivers, and cannot ask them."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from anygpu.ir.target import Fault
from anygpu.runtime.devices import intel_runtime

# These were seen on Intel's runtime, which may stand behind a loader unnamed, and on lavapipe.
# Every driver of the same API for a CPU is taken to have them.
CPU_FAULTS = {
    "opencl": (
        Fault.VECTORISES_WRONGLY,
        Fault.MOVES_LOADS_PAST_BARRIERS,
        Fault.SHARES_NEGATIONS_ACROSS_BARRIERS,
        Fault.HOISTS_UNIFORM_LOADS,
        Fault.JOINS_SINE_AND_COSINE,
        Fault.UNROLLS_SLOWLY,
    ),
    "vulkan": (Fault.LOADS_FOR_IDLE_LANES, Fault.UNROLLS_SLOWLY),
}


@dataclass(frozen=True, slots=True)
class Quirks:
    """The defaults are those of a driver that we know nothing about."""

    # It offers no GPU. Such drivers take longest to load.
    is_cpu_only: bool = False
    # It only interprets kernels, to check them.
    is_simulator: bool = False
    faults: tuple[Fault, ...] = ()
    # Whether it may optimise a source that has barriers, and still get it right.
    optimises_barriers: bool = True
    # Whether it is known to be free of CPU_FAULTS, from which nothing shields a user's own source.
    optimises_raw_kernels: bool = False
    # Whether it takes clang's vectors of 32 lanes and more, and the names of LLVM's intrinsics for x86.
    multiplies_words: bool = False
    # Whether two builds at once take less time than one after the other.
    builds_in_parallel: bool = True
    # Whether its binaries are worth asking for and storing.
    has_binaries: bool = True
    # Given the library's path before it is loaded: switches off faulty parts that no pragma reaches.
    # Returns the path to load.
    prepare: Callable[[str], str] = lambda library: library


def _relax_apples_watchdog(library: str) -> str:
    """macOS ends a long launch as "Impacting Interactivity", unless its driver finds this when it is loaded."""
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
    return library


# By words in the name of the library, or of the platform where a loader stands between it and us.
_KNOWN = {
    ("intelocl",): Quirks(
        is_cpu_only=True,
        faults=(*CPU_FAULTS["opencl"], Fault.BUILDS_CALLS_SLOWLY),
        multiplies_words=True,
        builds_in_parallel=False,
        prepare=intel_runtime.prepare,
    ),
    # It turns barriers into loops over work-items rightly only while the branches stand as we wrote them.
    # It compiles every kernel once more to make a binary, and has a cache of its own.
    ("pocl", "portable computing language"): Quirks(
        is_cpu_only=True, optimises_barriers=False, optimises_raw_kernels=True, has_binaries=False
    ),
    ("metal",): Quirks(prepare=_relax_apples_watchdog),
    ("oclgrind",): Quirks(
        is_cpu_only=True,
        is_simulator=True,
        optimises_raw_kernels=True,
        builds_in_parallel=False,
        has_binaries=False,
        faults=(Fault.CANNOT_CHECK_QUOTIENTS, Fault.CANNOT_CHECK_WIDE_STORES, Fault.LACKS_ROTATIONS),
    ),
}


def quirks_of(library: str, platform: str = "") -> Quirks:
    names = f"{os.path.basename(library)} {platform}".lower()
    return next((quirks for words, quirks in _KNOWN.items() if any(word in names for word in words)), Quirks())


def cause_of_failed_build(log: str) -> str:
    """Return sentences on a cause that we know and the log does not name, or nothing."""
    if "nir_shader not fully linked" not in log:
        return ""
    return (
        "Rusticl cannot link this system's libclc, its library of functions such as `sin`. "
        "Install libclc 19 or Mesa's own, or use the card through Vulkan. "
    )

"""Start the back end: choose the devices, teach JAX about us, and stop cleanly."""

import atexit
import contextlib
import ctypes
import functools
from typing import Any

import jax
from jaxlib.mlir.dialects import stablehlo

from anygpu import compat, settings
from anygpu.plugin import PLATFORM, callbacks, dlpack, linalg, metal_guard, pallas
from anygpu.plugin.backend import Backend
from anygpu.runtime.devices import list_devices
from anygpu.runtime.library import core

_CAPSULE_NAME = b"pjrt_c_api"  # the capsule points to this, so it has to last


def start(gpus_only: bool) -> Any:
    """JAX's client for our devices."""
    core()  # if it cannot be loaded, say so rather than that no driver can
    backend = Backend(metal_guard.choose(list_devices(gpus_only=gpus_only), settings.load()).devices)
    _extend_jax()
    core().anygpu_set_stablehlo_version(*map(int, stablehlo.get_current_version().split(".")))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))(core().GetPjrtApi(), _CAPSULE_NAME, None)
    return compat.pjrt_client(PLATFORM, capsule, {"anygpu_client": backend.client.handle})


@functools.cache
def _extend_jax() -> None:
    compat.allow_donation(PLATFORM)
    compat.allow_persistent_cache(PLATFORM)
    compat.assume_row_major_results()
    compat.lower_callbacks_with(PLATFORM, callbacks.emit_callback)
    compat.lower_pallas_with(PLATFORM, pallas.lower)
    dlpack.export_by_copy()
    linalg.register(PLATFORM)
    atexit.register(_stop)


def _stop() -> None:
    """Prints and other effects still happen. Work that nobody can see any more is cancelled."""
    try:
        with contextlib.suppress(Exception):  # JAX has logged a callback's exception
            jax.effects_barrier()
    finally:
        core().anygpu_cancel_and_drain()

"""A physical device, opened: it builds kernel sources and is shown to JAX as one device or several."""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from anygpu.runtime.cache.disk import DiskCache, cache_key
from anygpu.runtime.core.library import CoreError, core, create, library_path
from anygpu.runtime.devices.quirks import quirks_of
from anygpu.runtime.devices.survey import DeviceInfo

# Small programs share sources, so these many stay built after their executables are gone.
_RECENT_MODULES = 64


class Module:
    """One built source."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        # At exit the driver may be gone first.
        weakref.finalize(self, core().anygpu_module_release, handle).atexit = False

    def binary(self) -> bytes:
        address, size = ctypes.c_void_p(), ctypes.c_size_t()
        core().anygpu_module_binary(self.handle, ctypes.byref(address), ctypes.byref(size))
        binary = ctypes.string_at(address, size.value) if address else b""
        core().anygpu_free(address)
        return binary


class Card:
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._quirks = quirks_of(info.library, info.platform)
        self._handles = (core().anygpu_driver(info.api.encode()), info.handle)
        core().anygpu_open_card(*self._handles)
        # The core holds the build options.
        self._key = cache_key(
            library_path().read_bytes(), info.name, info.target.driver_version, info.target.vector_lanes
        )
        self._lock = threading.Lock()
        self._modules: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._recent: deque[Module] = deque(maxlen=_RECENT_MODULES)

    def new_device(self, memory_limit: int) -> int:
        """The address of a device of the core, with a queue and a pool of its own."""
        info = self.info
        rounds_sizes_up = not info.target.is_simulator
        limits = min(memory_limit, info.memory_bytes), info.target.max_buffer_bytes
        return create(core().anygpu_device_new, *self._handles, info.name.encode(), *limits, rounds_sizes_up)

    def build(self, sources: Sequence[str], cache: DiskCache) -> list[Module]:
        if len(sources) < 2 or self.info.target.is_simulator:
            return [self._module(source, cache) for source in sources]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return list(threads.map(lambda source: self._module(source, cache), sources))

    def _module(self, source: str, cache: DiskCache) -> Module:
        key = cache_key("binary", self._key, source.encode())
        with self._lock:
            module = self._modules.get(key)
        module = module or self._load_or_build(source, key, cache)
        with self._lock:
            self._modules[key] = module
            self._recent.append(module)
        return module

    def _load_or_build(self, source: str, key: str, cache: DiskCache) -> Module:
        if not self._quirks.has_binaries:
            return self._new_module(source, None)
        if binary := cache.get(key):
            with contextlib.suppress(CoreError):  # the driver may have changed under the same version
                return self._new_module(source, binary)
        module = self._new_module(source, None)
        with contextlib.suppress(CoreError):
            if binary := module.binary():
                cache.put(key, binary)
        return module

    def _new_module(self, source: str, binary: bytes | None) -> Module:
        optimises = self._quirks.optimises_barriers or "barrier(" not in source
        arguments = source.encode(), optimises, binary, len(binary or b"")
        return Module(create(core().anygpu_module_new, *self._handles, *arguments))


@functools.cache
def open_card(info: DeviceInfo) -> Card:
    return Card(info)

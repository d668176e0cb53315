"""A physical device, opened: it builds kernels and is shown to JAX as one device or several."""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import functools
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from anygpu.errors import AnygpuError
from anygpu.ir.plan.steps import Code, joined_source
from anygpu.ir.target import Fault, Target
from anygpu.runtime.cache.disk import DiskCache, cache_key
from anygpu.runtime.core.bridge import core
from anygpu.runtime.core.library import CoreError, create, library_path
from anygpu.runtime.devices.backlog import Backlog
from anygpu.runtime.devices.quirks import quirks_of
from anygpu.runtime.devices.survey import DeviceInfo

# Small programs share kernels, so these many stay built after their executables are gone.
_RECENT_MODULES = 64
# About as much source as takes a driver as long to build as an empty one does.
_CHARACTERS_PER_BATCH = 6000
# The longest line of a notebook, such as a sort or a solve, has about so much source.
_SMALL_PROGRAM = 8 * _CHARACTERS_PER_BATCH

Batch = dict[str, Code]  # by the kernels' keys
T = TypeVar("T")
R = TypeVar("R")


class Module:
    """One built source."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        # At exit the driver may be gone first.
        weakref.finalize(self, core().anygpu_module_release, handle).atexit = False

    def largest_group(self, kernel: str, wanted: int) -> int:
        size = ctypes.c_size_t(wanted)
        core().anygpu_module_largest_group(self.handle, kernel.encode(), ctypes.byref(size))
        return size.value

    def binary(self) -> bytes:
        address, size = ctypes.c_void_p(), ctypes.c_size_t()
        core().anygpu_module_binary(self.handle, ctypes.byref(address), ctypes.byref(size))
        binary = ctypes.string_at(address, size.value) if address else b""
        core().anygpu_free(address)
        return binary


class GroupTooLargeError(AnygpuError):
    """A built kernel needs so many registers that its work-group does not fit."""

    def __init__(self, card: str, kernel: str, size: int, allowed: int) -> None:
        super().__init__(f"{kernel} has work-groups of {size}, and {card} allows this kernel {allowed}.")
        self.allowed = allowed


def within_group_limit(target: Target, load: Callable[[Target], T]) -> T:
    """Return `load(target)`, which is tried again with smaller work-groups while the driver refuses a kernel's."""
    while True:
        try:
            return load(target)
        except GroupTooLargeError as error:
            if not 0 < error.allowed < target.max_group_size:
                raise
            target = dataclasses.replace(target, max_group_size=1 << (error.allowed.bit_length() - 1))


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
        self._threads = os.cpu_count() or 1 if self._quirks.builds_in_parallel else 1
        self._lock = threading.Lock()
        self._modules: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._binaries: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._backlog = functools.cache(lambda cache: Backlog(functools.partial(self.build, cache=cache)))
        self._recent: deque[Module] = deque(maxlen=_RECENT_MODULES)

    def new_device(self, memory_limit: int) -> int:
        """The address of a device of the core, with a queue and a pool of its own."""
        info = self.info
        # Where the memory is the host's, OpenCL reports nearly all of it, and has no budget to tell.
        is_overstated = info.api == "opencl" and info.kind != "discrete"
        most_idle = info.memory_bytes // 8 if is_overstated else info.memory_bytes
        limits = min(memory_limit, info.memory_bytes), info.target.max_buffer_bytes, most_idle
        return create(core().anygpu_device_new, *self._handles, info.name.encode(), *limits, self._quirks.is_simulator)

    def build(self, kernels: Sequence[Code], cache: DiskCache) -> list[Module]:
        """Each kernel's module. Only those are built that neither this process nor the disk has seen."""
        keys = list(map(self._key_of, kernels))
        with self._lock:
            found = {key: module for key in keys if (module := self._modules.get(key))}
        missing = {key: kernel for key, kernel in zip(keys, kernels, strict=True) if key not in found}
        found |= self._from_disk(missing, cache) if self._quirks.has_binaries else {}
        batches = self._batches({key: kernel for key, kernel in missing.items() if key not in found})
        for batch, module in zip(
            batches, self._in_threads(lambda each: self._build(each, cache), batches), strict=True
        ):
            found |= dict.fromkeys(batch, module)
        with self._lock:
            self._modules.update(found)
            self._recent.extend(set(found.values()))
        return [found[key] for key in keys]

    def build_meanwhile(self, kernels: Sequence[Code], cache: DiskCache) -> Future[list[Module]] | None:
        """Starts on a small program, which is then not worth waiting for. None if it is any other, or is built.

        A script of many such goes on while they are built, and those that it makes in that time share the next build.
        """
        is_small = sum(len(kernel.words) + sum(map(len, kernel.parts)) for kernel in kernels) <= _SMALL_PROGRAM
        if not is_small or self._quirks.is_simulator or any(kernel.builds_alone for kernel in kernels):
            return None
        with self._lock:
            is_built = all(self._key_of(kernel) in self._modules for kernel in kernels)
        return None if is_built else self._backlog(cache).add(kernels)

    def may_refuse(self, group_size: int) -> bool:
        """The compilers of NVIDIA, AMD and Intel fit a kernel to the group that it asks for, whatever they then say."""
        return self.info.api == "opencl" and not self.info.target.vendor and group_size > 1

    def check_group(self, kernel: Code, module: Module, size: int) -> None:
        if (allowed := module.largest_group(kernel.name, size)) < size:
            raise GroupTooLargeError(self.info.name, kernel.name, size, allowed)

    def _key_of(self, kernel: Code) -> str:
        return cache_key("kernel", self._key, kernel.words, *map(str.encode, kernel.parts))

    def _from_disk(self, kernels: Batch, cache: DiskCache) -> dict[str, Module]:
        """A kernel's entry names the binary of the batch that it was built in."""
        by_binary: dict[str, Batch] = defaultdict(dict)
        for key, kernel in kernels.items():
            if name := cache.get(key):
                by_binary[name.decode()][key] = kernel

        def load(name: str) -> Module | None:
            if not (module := self._binaries.get(name)) and (binary := cache.get(name)):
                with contextlib.suppress(CoreError):  # the driver may have changed under the same version
                    module = self._binaries[name] = self._new_module(by_binary[name], binary)
            return module

        modules = zip(by_binary.values(), self._in_threads(load, list(by_binary)), strict=True)
        return {key: module for batch, module in modules if module for key in batch}

    def _batches(self, kernels: Batch) -> list[Batch]:
        """Every build has a fixed cost, so text is joined into as few sources as keep the cores busy."""
        alone = [{key: kernel} for key, kernel in kernels.items() if kernel.builds_alone or kernel.words]
        joinable = [(key, kernel) for key, kernel in kernels.items() if not (kernel.builds_alone or kernel.words)]
        batches: list[Batch] = []
        for optimises in (True, False):
            alike = [(key, kernel) for key, kernel in joinable if self._optimises(kernel) == optimises]
            size = sum(len(kernel.parts[-1]) for _, kernel in alike)
            count = min(len(alike), self._threads, 1 + size // _CHARACTERS_PER_BATCH)
            alike.sort(key=lambda each: len(each[1].parts[-1]))
            batches += [dict(alike[number::count]) for number in range(count)]
        return batches + alone

    def _in_threads(self, work: Callable[[T], R], jobs: Sequence[T]) -> list[R]:
        # Python starts no pool once its main thread has ended.
        if len(jobs) < 2 or self._threads == 1 or not threading.main_thread().is_alive():
            return list(map(work, jobs))
        with concurrent.futures.ThreadPoolExecutor(self._threads) as threads:
            return list(threads.map(work, jobs))

    def _build(self, batch: Batch, cache: DiskCache) -> Module:
        module = self._new_module(batch, None)
        with contextlib.suppress(CoreError):
            if self._quirks.has_binaries and (binary := module.binary()):
                cache.put(name := cache_key("binary", *batch), binary)
                for key in batch:
                    cache.put(key, name.encode())
        return module

    def _optimises(self, kernel: Code) -> bool:
        is_exposed = kernel.builds_alone and Fault.VECTORISES_WRONGLY in self.info.target.faults
        if is_exposed and not self._quirks.optimises_raw_kernels:
            return False
        return self._quirks.optimises_barriers or not any("barrier(" in part for part in kernel.parts)

    def _new_module(self, batch: Batch, binary: bytes | None) -> Module:
        first, *_ = kernels = list(batch.values())
        source = first.words or joined_source(kernels).encode()
        arguments = source, len(source), len(kernels), self._optimises(first), binary, len(binary or b"")
        return Module(create(core().anygpu_module_new, *self._handles, *arguments))


@functools.cache
def open_card(info: DeviceInfo) -> Card:
    return Card(info)

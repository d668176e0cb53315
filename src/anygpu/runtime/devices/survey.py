"""The devices that the drivers on this machine offer."""

import collections
import ctypes
import dataclasses
import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from anygpu.ir.target import Dialect, Family, Target
from anygpu.runtime.core.bridge import core
from anygpu.runtime.core.library import Code, CoreError, DeviceFacts
from anygpu.runtime.devices.compute_units import true_compute_units
from anygpu.runtime.devices.corrections import Kind, is_layer, lacking, true_features, true_kind
from anygpu.runtime.devices.driver_libraries import DriverLibrary, driver_libraries
from anygpu.runtime.devices.quirks import CPU_FAULTS, quirks_of
from anygpu.runtime.devices.targets import with_dot_products, with_features

_KINDS: tuple[Kind, ...] = ("discrete", "integrated", "cpu")
_MAX_DEVICES = 64
_VENDOR_NAMES = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel", 0x10005: "Mesa"}


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    id: str  # `opencl:0`: the API and the place in its list
    api: Dialect
    name: str
    vendor: str
    kind: Kind
    memory_bytes: int
    driver_version: str
    has_f64: bool
    has_f16: bool
    identity: str  # the same for one card across reboots, driver updates and changes to the list
    target: Target  # with the family that suits the device; see `target_for`
    platform: str = ""  # the driver's own name
    location: str = ""  # the PCI address, where the driver gives one
    library: str = ""  # the shared library that offers the device
    lacks: tuple[str, ...] = ()  # what we need and it has not, by the API's own names
    is_preferred: bool = False  # among drivers for the CPU
    handle: int = field(default=0, compare=False, repr=False)  # the core's, in this process

    @property
    def is_layer(self) -> bool:
        return is_layer(self.platform, self.name)

    @property
    def is_second_choice(self) -> bool:
        """Rusticl gives a GPU no subgroups, matrices or f64, which Mesa's own Vulkan driver has."""
        return self.platform == "rusticl" and self.kind != "cpu"


@dataclass(frozen=True, slots=True)
class DriverProblem:
    """A driver that is registered on this machine and could not be used."""

    api: Dialect
    library: str
    message: str


@dataclass(frozen=True, slots=True)
class Survey:
    devices: tuple[DeviceInfo, ...]
    problems: tuple[DriverProblem, ...]


def list_devices(*, gpus_only: bool = False) -> tuple[DeviceInfo, ...]:
    return survey(gpus_only=gpus_only).devices


def survey(*, gpus_only: bool = False) -> Survey:
    """With `gpus_only`, drivers that are known to have no GPU are not loaded."""
    return survey_libraries(driver_libraries(gpus_only=gpus_only))


def survey_libraries(libraries: Iterable[DriverLibrary]) -> Survey:
    devices, problems = [], []
    counts: collections.Counter[str] = collections.Counter()
    for library in libraries:
        for driver in library.behind:
            quirks_of(driver).prepare(driver)
        try:
            found = _ask_driver(library.api, library.path)
        except CoreError as error:
            if not (library.may_be_absent and error.code == Code.NOT_FOUND):
                problems.append(DriverProblem(library.api, library.path, str(error)))
            continue
        for facts in found:
            devices.append(_describe(facts, library, counts[library.api]))
            counts[library.api] += 1
    return Survey(tuple(devices), tuple(problems))


def target_for(device: DeviceInfo, family: Family | None) -> Target:
    """A CPU that runs the GPU family gets the limits of the smallest GPU, and so the kernels that a GPU would."""
    target, gpu = device.target, Target()
    if family == "gpu" and target.family == "cpu":
        return dataclasses.replace(
            target,
            family="gpu",
            compute_units=max(target.compute_units, gpu.compute_units),
            max_group_size=min(target.max_group_size, gpu.max_group_size),
            local_memory_bytes=min(target.local_memory_bytes, gpu.local_memory_bytes),
            max_kernel_arguments=min(target.max_kernel_arguments, gpu.max_kernel_arguments),
            vector_lanes=1,
            multiplies_pairs=False,
            multiplies_bytes=False,
            multiplies_bfloats=False,
        )
    if family == "cpu" and target.family == "gpu":
        return dataclasses.replace(target, family="cpu", vector_lanes=4 if target.dialect == "opencl" else 1)
    return target


@functools.cache
def _ask_driver(api: Dialect, path: str) -> tuple[DeviceFacts, ...]:
    path = quirks_of(path, api).prepare(path)
    facts, count = (DeviceFacts * _MAX_DEVICES)(), ctypes.c_size_t()
    driver = core().anygpu_driver(api.encode())
    core().anygpu_list_devices(driver, os.fsencode(path), facts, _MAX_DEVICES, ctypes.byref(count))
    return tuple(facts[: count.value])


def _text(raw: bytes) -> str:
    return " ".join(raw.decode(errors="replace").split())


def _describe(facts: DeviceFacts, library: DriverLibrary, number: int) -> DeviceInfo:
    name, platform, location = _text(facts.name), _text(facts.platform), _text(facts.location)
    kind = true_kind(_KINDS[facts.kind], name)
    quirks = quirks_of(library.path, platform)
    features = true_features(_text(facts.features or b""), _text(facts.driver_version))
    target = Target(
        name=name,
        driver_version=f"{platform} {_text(facts.driver_version)}",
        dialect=library.api,
        family="cpu" if kind == "cpu" else "gpu",
        faults=quirks.faults or (CPU_FAULTS.get(library.api, ()) if kind == "cpu" else ()),
        compute_units=true_compute_units(facts.compute_units, platform, name, features),
        max_group_size=facts.max_group_size,
        local_memory_bytes=facts.local_memory_bytes,
        memory_bytes=facts.memory_bytes,
        max_buffer_bytes=facts.max_buffer_bytes,
        max_kernel_arguments=facts.max_kernel_arguments,
        vector_lanes=min(max(facts.vector_lanes, 4), 16) if kind == "cpu" else 1,
        has_f64=bool(facts.has_f64),
        has_f16=bool(facts.has_f16),
        # A CPU's own instructions round correctly, though its driver need not promise it.
        exact_divide_sqrt=bool(facts.exact_divide_sqrt) or kind == "cpu",
    )
    target = with_features(target, features)
    target = with_dot_products(target) if quirks.multiplies_words else target
    return DeviceInfo(
        id=f"{library.api}:{number}",
        api=library.api,
        name=_text(facts.board) or name,
        vendor=_text(facts.vendor) or _VENDOR_NAMES.get(features.number("vendor"), platform),
        kind=kind,
        memory_bytes=facts.memory_bytes,
        driver_version=_text(facts.driver_version),
        has_f64=target.has_f64,
        has_f16=target.has_f16,
        identity=f"{name} {location}".strip(),
        target=target,
        platform=platform,
        location=location,
        library=library.path,
        lacks=lacking(features),
        is_preferred=library.is_preferred,
        handle=facts.device,
    )

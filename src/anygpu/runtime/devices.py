"""The devices that the drivers on this machine offer."""

from dataclasses import dataclass
from typing import Literal

from anygpu.ir.target import Dialect, Target

Kind = Literal["discrete", "integrated", "cpu"]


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
    target: Target
    platform: str = ""  # the driver's own name
    library: str = ""  # the shared library that offers the device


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


def survey(*, gpus_only: bool = False) -> Survey:
    raise NotImplementedError


def list_devices(*, gpus_only: bool = False) -> tuple[DeviceInfo, ...]:
    return survey(gpus_only=gpus_only).devices

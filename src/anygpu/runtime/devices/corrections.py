"""What some drivers say of a device, put in the terms that all the others use."""

import re
from typing import Literal

from anygpu.runtime.devices.targets import Features

Kind = Literal["discrete", "integrated", "cpu"]

_LAYERS = r"openclon12|clvk|zink|microsoft direct3d12"
_SOFTWARE = r"llvmpipe|swiftshader|microsoft basic render"
# AMD's chips that share a package, and memory, with a CPU. ROCm tells that only of those that have no memory set aside.
_AMD_INTEGRATED = r"gfx(902|909|90c|1013|103[3567]|1103|115\d)\b"
# For a driver that answers 1 because the API beneath it does not tell: a small discrete card's.
_UNKNOWN_COMPUTE_UNITS = 16


def is_layer(platform: str, name: str) -> bool:
    """Whether the driver only translates to another API."""
    return bool(re.search(_LAYERS, f"{platform} {name}".lower()))


def true_kind(reported: Kind, name: str) -> Kind:
    if re.search(_SOFTWARE, name.lower()):
        return "cpu"
    return "integrated" if re.match(_AMD_INTEGRATED, name) else reported


def true_compute_units(reported: int, platform: str, name: str, features: Features) -> int:
    """One runs a work-group. Intel's own driver counts execution units, of which a work-group has 8 or 16."""
    if re.fullmatch(r"Intel\(R\) OpenCL (HD )?Graphics", platform):
        return max(reported // (features.number("units_per_core") or 8), 1)
    return _UNKNOWN_COMPUTE_UNITS if reported == 1 and is_layer(platform, name) else reported


def lacking(features: Features) -> tuple[str, ...]:
    """Mesa's Clover stops at OpenCL C 1.1."""
    return (*features.values("lacks"), *["OpenCL C 1.2"] * (features.number("language", 12) < 12))

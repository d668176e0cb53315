"""The optional features of a Target, by the names that users are shown."""

from collections.abc import Collection
from dataclasses import replace

from anygpu.ir.target import Target
from anygpu.runtime.devices.survey import DeviceInfo

SUBGROUPS, WIDE_LOADS, F16, FMA = "subgroups", "wide loads", "f16 conversions", "fused multiply-add"
ROUGH_EXP, F64 = "fast exponentials", "f64"
BYTE_DOTS, BF16_DOTS = "int8 dot products", "bf16 dot products"
# These differ from one CPU to the next.
OF_CPUS = frozenset({FMA, BYTE_DOTS, BF16_DOTS})


def features_of(target: Target) -> list[str]:
    has = {
        WIDE_LOADS: target.widest_access_bytes,
        SUBGROUPS: target.exchange_width,
        F16: target.converts_f16,
        **dict.fromkeys(map(str, target.matrix_units), True),
        FMA: target.fuses_multiply_add,
        ROUGH_EXP: target.has_rough_exp,
        F64: target.has_f64,
        BYTE_DOTS: target.multiplies_bytes,
        BF16_DOTS: target.multiplies_bfloats,
    }
    return [name for name, is_there in has.items() if is_there]


def without(target: Target, features: Collection[str]) -> Target:
    return replace(
        target,
        widest_access_bytes=0 if WIDE_LOADS in features else target.widest_access_bytes,
        has_exchanges=target.has_exchanges and SUBGROUPS not in features,
        converts_f16=target.converts_f16 and F16 not in features,
        fuses_multiply_add=target.fuses_multiply_add and FMA not in features,
        has_rough_exp=target.has_rough_exp and ROUGH_EXP not in features,
        has_f64=target.has_f64 and F64 not in features,
        multiplies_bytes=target.multiplies_bytes and BYTE_DOTS not in features,
        multiplies_bfloats=target.multiplies_bfloats and BF16_DOTS not in features,
        matrix_units=tuple(unit for unit in target.matrix_units if str(unit) not in features),
    )


def is_promised(feature: str, device: DeviceInfo) -> bool:
    """The self-test only finds out what is left to the device, such as whether `fma` rounds once on Vulkan."""
    is_left_open = device.target.dialect == "vulkan" or device.kind == "cpu"
    return feature != ROUGH_EXP and not (feature in OF_CPUS and is_left_open)
